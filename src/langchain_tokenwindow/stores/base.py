"""The contract that every store keeps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from numbers import Integral
from typing import Any, Self
from uuid import UUID

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.bridge import offload

SessionId = str | int | UUID

MAX_SESSION_ID = 65_536


class StoreError(RuntimeError):
    """A store could not be reached, read or written."""


@dataclass(frozen=True, slots=True)
class Page:
    """A run of messages, and the state of their conversation at the same instant."""

    epoch: str
    """Random, and new after a clear. Within one epoch messages are only ever added."""
    length: int
    """How many messages the whole conversation has."""
    start: int
    """The position of `messages[0]`."""
    messages: list[BaseMessage]


@dataclass(frozen=True, slots=True)
class Listing:
    """One entry in a store's listing."""

    session_id: str
    length: int
    updated_at: datetime


def session_key(session_id: object) -> str:
    """The one spelling of a session id: `7` and `"7"` agree, as do a UUID and its string."""
    if isinstance(session_id, str):
        key = str.__str__(session_id)  # The text itself, even for a member of an enum.
    elif isinstance(session_id, UUID):
        key = str(session_id)
    elif isinstance(session_id, Integral) and not isinstance(session_id, bool):
        key = str(int(session_id))
    elif session_id is None:
        key = ""
    else:
        raise TypeError(
            f"A session_id must be a string, an integer or a UUID, got {type(session_id).__name__}."
        )
    if not key:
        raise ValueError(f"The session_id is {session_id!r}. Give each conversation its own id.")
    if len(key) > MAX_SESSION_ID:
        raise ValueError(f"A session_id has at most {MAX_SESSION_ID:,} characters: {len(key):,}.")
    return key


class Store(ABC):
    """Append-only conversations, each with notes that are derived from it.

    Methods block, and must be safe to call from many threads. The async twins run them on a
    worker thread, so a subclass writes each one once.
    """

    @abstractmethod
    def read(self, session_id: SessionId, start: int = 0, stop: int | None = None) -> Page:
        """Read `transcript[start:stop]` as new objects, from one consistent snapshot.

        A conversation that does not exist has the epoch `""` and the length 0.
        """

    @abstractmethod
    def append(self, session_id: SessionId, messages: Any) -> str:
        """Add all of the messages or none of them, and return the conversation's epoch."""

    @abstractmethod
    def clear(self, session_id: SessionId) -> None:
        """Remove a conversation's messages and notes."""

    @abstractmethod
    def get_notes(
        self, session_id: SessionId, epoch: str, keys: Iterable[str]
    ) -> list[bytes | None]:
        """Fetch derived data, such as summaries and embeddings, with `None` for what is absent."""

    @abstractmethod
    def put_notes(
        self, session_id: SessionId, epoch: str, values: Mapping[str, bytes], *, rank: int = 0
    ) -> None:
        """Keep derived data, unless the conversation has left that epoch.

        A note that exists is replaced only by one of a strictly higher rank.
        """

    def conversations(self, *, limit: int | None = None, offset: int = 0) -> list[Listing]:
        """List conversations, the most recently written first."""
        raise NotImplementedError(f"{type(self).__name__} cannot list its conversations.")

    def expire(self, idle: timedelta | float) -> int:
        """Clear the conversations with no new message for this long (or this many seconds).

        Returns how many were cleared. Nothing expires unless this is called.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot expire its conversations.")

    def close(self) -> None:  # noqa: B027 (not every store has something to release)
        """Release connections. Others may share the store, so using it again reconnects."""

    async def aread(self, session_id: SessionId, start: int = 0, stop: int | None = None) -> Page:
        return await offload(self.read, session_id, start, stop)

    async def aappend(self, session_id: SessionId, messages: Any) -> str:
        return await offload(self.append, session_id, messages)

    async def aclear(self, session_id: SessionId) -> None:
        await offload(self.clear, session_id)

    async def aconversations(self, *, limit: int | None = None, offset: int = 0) -> list[Listing]:
        return await offload(partial(self.conversations, limit=limit, offset=offset))

    async def aexpire(self, idle: timedelta | float) -> int:
        return await offload(self.expire, idle)

    async def aclose(self) -> None:
        await offload(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
