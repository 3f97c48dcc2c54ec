"""What makes a message the message that it is.

Everything that is derived from messages is kept under their identities, so this is the only place
that decides whether a message has changed.
"""

import marshal
from collections.abc import Hashable, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.cache import derived, size_of
from langchain_tokenwindow.transcript.messages import copy_data

PAGE = 64
"""How many messages of a list are identified at a time."""


def identity(message: BaseMessage) -> bytes:
    """A hash of all of a message's fields but its id, which clients often make anew."""
    return fingerprint(_as_bytes({**vars(message), "id": None}))


def fingerprint(*parts: bytes) -> bytes:
    """A short hash that is the same in every process."""
    return blake2b(b"".join(parts), digest_size=16).digest()


def identities(page: Sequence[BaseMessage], conversation: Hashable) -> list[bytes]:
    """The identity of each of up to `PAGE` messages.

    A caller that holds a list sends all of it on every turn. So a copy of each full page is kept,
    because comparing with that is several times quicker than hashing again.
    """
    if len(page) < PAGE:
        return list(map(identity, page))
    fields = list(map(vars, page))
    # To Python 1, 1.0 and True are equal, which they are not in a call's arguments.
    calls = _as_bytes([call["args"] for each in fields for call in each.get("tool_calls") or ()])
    key = "identities", conversation, identity(page[-1]), hash(calls)
    known: tuple[list[dict[str, Any]], list[bytes]] | None = derived.get(key)
    with suppress(Exception):  # An artifact may be anything, such as an array that has no `==`.
        if known and known[0] == fields:
            return known[1]
    known = copy_data(fields), list(map(identity, page))
    derived.put(key, known, sum(map(size_of, page)), conversation)
    return known[1]


def _as_bytes(value: Any) -> bytes:
    try:
        return marshal.dumps(value, 2)  # Version 2 writes equal data alike, shared or not.
    except ValueError:  # It holds more than plain data.
        return ascii(value).encode()
