"""Messages as bytes and back, without loss. See docs/storage-format.md."""

import json

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.stores.records import from_record, to_record
from langchain_tokenwindow.stores.types import StoreError
from langchain_tokenwindow.stores.values import TAG, pack, unpack

MAX_MESSAGE_BYTES = 256 * 2**20

# Providers put their own objects here (structured output leaves its pydantic result under
# "parsed"). The user cannot prevent that, so it must not fail the turn.
_FROM_PROVIDER = ("additional_kwargs", "response_metadata")

_write = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_read_plain = json.JSONDecoder().decode
_read_tagged = json.JSONDecoder(object_hook=unpack).decode
_TAGGED = f'"{TAG}":'
_UNREADABLE = (ArithmeticError, LookupError, RecursionError, TypeError, ValueError)


def to_bytes(text: str) -> bytes:
    """UTF-8 that lets surrogates through. JSON's escapes would fuse two adjacent ones."""
    return text.encode("utf-8", "surrogatepass")


def to_text(data: bytes) -> str:
    """The reverse of `to_bytes`."""
    return str(data, "utf-8", "surrogatepass")


def encode(message: BaseMessage) -> bytes:
    """The stored form, or a `TypeError` or `ValueError` that names the field at fault."""
    record, class_name = to_record(message), type(message).__name__
    for name, value in record.items():
        try:
            record[name] = pack(value, objects_as_data=name in _FROM_PROVIDER)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"Cannot store {class_name}.{name}: {error}.") from None
    text = _write(record)
    if _TAGGED in text:
        # A subclass can write what its base cannot read (pandas' NaT is a datetime), and one such
        # message would make its whole conversation unreadable.
        try:
            _read_tagged(text)
        except _UNREADABLE as error:
            raise ValueError(f"Cannot store a {class_name} that would not load: {error}") from None
    body = to_bytes(text)
    if len(body) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"Cannot store a message of {len(body):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}."
        )
    return body


def decode(body: bytes) -> BaseMessage:
    """The message that `encode` was given, or a `StoreError` if the bytes are damaged."""
    try:
        text = to_text(body)
        return from_record(_read_tagged(text) if _TAGGED in text else _read_plain(text))
    except _UNREADABLE as error:
        raise StoreError(f"A stored message is damaged ({type(error).__name__}).") from error
