"""What a database must do for a built-in store. A backend only moves bytes, atomically.

Terms, as in docs/storage-format.md: a *slot* is the `label` of a session id, and a *token* is a
random name for one write. Each message carries the token of the write that put it where it is.
"""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from heapq import nsmallest
from secrets import token_hex
from types import EllipsisType
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.stores.codec import encode, to_bytes
from langchain_tokenwindow.stores.types import SessionId, Settings, StoreError, session_key
from langchain_tokenwindow.transcript.times import EARLIEST, LATEST

FORMAT_VERSION = 2

FAR = 2**53
"""Beyond any real position, rank or time, and exact in the floats that Redis scripts use."""

MARK_SECONDS = 3600
"""How long a removed conversation refuses a late title: longer than a model call can take."""

_1970, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_is_plain = re.compile(r"[\w.:@-]{1,128}", re.ASCII).fullmatch


class Row(NamedTuple):
    """A stored message."""

    token: str
    created: int | None
    """Microseconds since 1970."""
    body: bytes

    @classmethod
    def of(cls, message: BaseMessage, time: datetime | None, token: str) -> "Row":
        return cls(token, (time - _1970) // _MICROSECOND if time else None, encode(message))

    @property
    def time(self) -> datetime | None:
        """`created` in UTC. Year 1 or 9999 is no time, as in `created_at`."""
        time = None if self.created is None else _1970 + self.created * _MICROSECOND
        return time if time and EARLIEST <= time < LATEST else None


class Header(NamedTuple):
    """A conversation without its messages and notes. By default, one that does not exist."""

    session_id: str = ""
    epoch: str = ""
    length: int = 0
    updated: float = 0
    owner: str | None = None
    title: str | None = None
    last_token: str = ""
    private: bool = False

    @property
    def slot(self) -> str:
        return label(self.session_id) if self.session_id else owner_slot(self.owner or "")


class Rows(NamedTuple):
    """A run of stored messages, and their conversation at the same instant."""

    header: Header = Header()
    token_before: str = ""
    """The token of the message just before the run."""
    rows: Sequence[Row] = ()


class Expected(NamedTuple):
    """The condition on which a write is made."""

    epoch: str
    """The conversation is in this epoch. `""` means that it does not exist."""
    length: int = 0
    token: str = ""
    """Its first `length` messages are as they were read: the last of them still has this token."""
    owner: str | EllipsisType | None = ...
    """It has this owner. `...` allows any."""
    empty: bool = False
    """If true, it has no messages."""

    def allows(self, header: Header, token: str | None) -> bool:
        """Whether a conversation meets it, given the token of its message before `length`."""
        return (
            (self.epoch, self.token) == (header.epoch, token)
            and self.owner in (..., header.owner)
            and not (self.empty and header.length)
        )


class Write(NamedTuple):
    """One atomic change to a conversation."""

    session_id: str
    slot: str
    token: str
    """Also the epoch, if this write creates the conversation."""
    time: float
    """When the conversation counts as written, in Unix seconds."""
    remove: range | None = None
    """The positions to remove first. They may run past the end."""
    rows: Sequence[Row] = ()
    """What to append."""
    settings: Settings = {}  # noqa: RUF012 (never changed)

    @classmethod
    def to(cls, session_id: SessionId) -> "Write":
        """A write to a conversation, as of now, that changes nothing yet."""
        name = session_key(session_id)
        return cls(name, label(name), token_hex(12), time.time())

    def dated(self, time: datetime) -> "Write":
        """The write as of an earlier time. A time in the future would never expire."""
        # Redis sorts by minus the time, and keeps 0 for a conversation with no messages.
        return self._replace(time=min(max(time.timestamp(), 1), self.time))

    def updated(self, old: Header) -> float:
        """The conversation's time after this write. Old messages do not age a newer one."""
        if not self.rows and self.remove is None:
            return old.updated
        return max(old.updated, self.time) if old.length else self.time


class Backend(ABC):
    """A database of encoded messages. Each method is atomic and safe to call from any thread."""

    @abstractmethod
    def read(self, slot: str, start: int = 0, stop: int = 0) -> Rows:
        """Read `rows[start:stop]`, by default only the header. A gap raises `missing_messages`."""

    @abstractmethod
    def write(self, write: Write, expected: Expected | None) -> str:
        """Make a change, creating the conversation if need be.

        Messages after removed ones move up and take the write's token. Notes that cover a removed
        or moved message are deleted.

        Returns:
            The epoch, or `""` if the conversation is not as expected and nothing was changed.
        """

    @abstractmethod
    def copy(self, slot: str, expected: Expected, length: int, write: Write) -> bool:
        """Create a conversation from another's settings, first messages and their notes.

        Returns False if the source is not as expected, or if the new conversation exists.
        """

    @abstractmethod
    def find(self, before: float, owner: str | None) -> list[Header]:
        """The conversations last written before a time, of one owner or of any."""

    @abstractmethod
    def remove(self, slots: list[str], before: float, owner: str | None) -> list[Header]:
        """Remove those of the conversations that `find` would still give, and return them."""

    @abstractmethod
    def mark(self, names: list[str]) -> None:
        """Remember names for `MARK_SECONDS`, outside any conversation."""

    @abstractmethod
    def is_marked(self, name: str) -> bool:
        """Whether `mark` was given this name in the last `MARK_SECONDS`."""

    @abstractmethod
    def get_notes(self, slot: str, epoch: str, names: list[str]) -> list[bytes | None]:
        """Fetch the notes with these labels."""

    @abstractmethod
    def put_notes(
        self, slot: str, expected: Expected, notes: dict[str, bytes], rank: int, covers: int
    ) -> None:
        """Keep the notes that outrank those there. `covers` is capped at the length."""

    @abstractmethod
    def delete_notes(self, slot: str, epoch: str, names: list[str]) -> None:
        """Delete the notes with these labels."""

    def headers(self, owner: str | None, limit: int, offset: int) -> list[Header]:
        """List the conversations that have messages, of one owner or of any, newest first.

        A database that keeps them in order should override this, to read only the one page.
        """
        return newest_first(self.find(FAR, owner), limit, offset)

    def pick(self, slot: str, epoch: str, positions: list[int]) -> dict[int, Row]:
        """The messages at scattered positions, where one call for all saves round trips."""
        return {}

    def scrub(self, *, insist: bool = False, rebuild: bool = False) -> None:  # noqa: B027
        """Take removed text out of the database's files, where those are ours: see `sqlite.py`."""

    def close(self) -> None:  # noqa: B027 (memory has nothing to release)
        """Release connections."""


def missing_messages(backend: Backend) -> StoreError:
    """The error for a conversation with a gap, which only an edit from outside can make."""
    return StoreError(
        f"Some of this conversation is missing from {backend!r}. Restore or clear it."
    )


def label(name: str) -> str:
    """A name that is short and harmless in any index or key. Ordinary names stay readable."""
    return name if _is_plain(name) else "#" + sha256(to_bytes(name)).hexdigest()


def owner_slot(owner: str) -> str:
    """The slot of the empty conversation that holds an owner's notes. No session id gives it."""
    return "!" + label(owner)


def check_version(found: object, where: str) -> int:
    """Return a database's format version, or raise `StoreError` if this release cannot open it."""
    if str(found) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise StoreError(
            f"{where} holds conversations in format {found}, and this release reads formats up to "
            f"{FORMAT_VERSION}. Nothing was changed. Upgrade langchain-tokenwindow."
        )
    return int(str(found))


def matches(header: Header, before: float, owner: str | None) -> bool:
    """Whether `Backend.find` gives this conversation."""
    return header.updated < before and owner in (None, header.owner)


def newest_first(conversations: Iterable[Header], limit: int, offset: int) -> list[Header]:
    """One page of a listing, which leaves out the conversations that have no messages."""
    listed = (each for each in conversations if each.length)
    order = nsmallest(offset + limit, listed, lambda each: (-each.updated, each.session_id))
    return order[offset:]
