"""Messages as bytes and back, without loss. See docs/storage-format.md."""

import json
from functools import cache
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from langchain_tokenwindow.messages import whole
from langchain_tokenwindow.stores.base import StoreError
from langchain_tokenwindow.stores.values import TAG, pack, unpack

MAX_MESSAGE_BYTES = 256 * 2**20

_CLASSES: dict[str, type[BaseMessage]] = {
    "human": HumanMessage,
    "ai": AIMessage,
    "system": SystemMessage,
    "tool": ToolMessage,
    "function": FunctionMessage,
    "chat": ChatMessage,
}
# Providers put their own objects here (structured output leaves its pydantic result under
# "parsed"). The user cannot prevent that, so it must not fail the turn.
_FROM_PROVIDER = ("additional_kwargs", "response_metadata")
_REQUIRED = object()

_write = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_read_plain = json.JSONDecoder().decode
_read_tagged = json.JSONDecoder(object_hook=unpack).decode
_TAGGED = f'{{"{TAG}":'


def to_bytes(text: str) -> bytes:
    """UTF-8 that lets surrogates through. JSON's escapes would fuse two adjacent ones."""
    return text.encode("utf-8", "surrogatepass")


def to_text(data: bytes) -> str:
    return str(data, "utf-8", "surrogatepass")


def encode(given: BaseMessage) -> bytes:
    """A JSON object of the message's type and of the fields that are not at their defaults."""
    message = whole(given)
    if not isinstance(message, _CLASSES.get(message.type, ())):
        raise TypeError(
            f"Cannot store a {type(message).__name__} of type {message.type!r}. "
            f"A transcript holds these types: {', '.join(_CLASSES)}."
        )
    defaults = _defaults(message.type)
    record = {"type": message.type}
    for name, value in (vars(message) | (given.model_extra or {})).items():
        default = defaults.get(name, _REQUIRED)
        if type(value) is type(default) and value == default:
            continue
        try:
            if name == TAG:
                raise ValueError("that name is reserved")
            record[name] = pack(value, objects_as_data=name in _FROM_PROVIDER)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"Cannot store {type(message).__name__}.{name}: {error}.") from None
    body = to_bytes(_write(record))
    if len(body) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"Cannot store a message of {len(body):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}."
        )
    return body


def decode(body: bytes) -> BaseMessage:
    """Rebuild a message as it was: its validators would rewrite tool calls and content."""
    try:
        text = to_text(body)
        record = _read_tagged(text) if _TAGGED in text else _read_plain(text)
        kind = _CLASSES[record["type"]]
        given = set(record)
        fields = {}
        for name, default in _defaults(record["type"]).items():
            if name in record or default is _REQUIRED:
                fields[name] = record.pop(name)
            else:
                fields[name] = default.copy() if type(default) in (dict, list) else default
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise StoreError(f"A stored message is damaged ({type(error).__name__}).") from error
    message = kind.__new__(kind)
    message.__setstate__(
        {
            "__dict__": fields,
            "__pydantic_extra__": record,
            "__pydantic_fields_set__": given,
            "__pydantic_private__": None,
        }
    )
    return message


@cache
def _defaults(kind: str) -> dict[str, Any]:
    return {
        name: _REQUIRED if field.is_required() else field.get_default(call_default_factory=True)
        for name, field in _CLASSES[kind].model_fields.items()
    }
