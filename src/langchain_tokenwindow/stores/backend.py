"""What a database must do for a built-in store. A backend only moves bytes, atomically.

Terms, as in docs/storage-format.md: a *slot* is the `label` of a session id, and a *token* is a
random name for one write. Each message carries the token of the write that put it where it is.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from hashlib import sha256
from heapq import nsmallest
from typing import NamedTuple, Protocol, TypeVar

from langchain_tokenwindow.stores.codec import to_bytes
from langchain_tokenwindow.stores.types import StoreError

FORMAT_VERSION = 2

FAR = 2**53
"""Beyond any real position, rank or time, and exact in the floats that Redis scripts use."""

_is_plain = re.compile(r"[\w.:@-]{1,128}", re.ASCII).fullmatch


class Row(NamedTuple):
    """A stored message."""

    token: str
    created: int | None
    """Microseconds since 1970."""
    body: bytes


class Rows(NamedTuple):
    """A run of stored messages. The defaults describe a conversation that does not exist."""

    epoch: str = ""
    length: int = 0
    owner: str | None = None
    token_before: str = ""
    """The token of the message just before the run."""
    rows: tuple[Row, ...] = ()


class Header(NamedTuple):
    """A conversation without its messages and notes."""

    session_id: str
    epoch: str
    length: int
    updated: float
    owner: str | None
    title: str | None
    last_token: str


class Prefix(NamedTuple):
    """A condition: the conversation is in this epoch, and its first `length` messages are as read.

    They are if the last of them still has this token.
    """

    epoch: str
    length: int = 0
    token: str = ""


class Write(NamedTuple):
    """What every write needs to know."""

    session_id: str
    token: str
    """Also the epoch, if this write creates the conversation."""
    now: float

    @property
    def slot(self) -> str:
        return label(self.session_id)


class _Dated(Protocol):
    @property
    def session_id(self) -> str: ...
    @property
    def updated(self) -> float: ...


_Listed = TypeVar("_Listed", bound=_Dated)


class Backend(ABC):
    """A database of encoded messages. Each method is atomic and safe to call from any thread."""

    @abstractmethod
    def read(self, slot: str, start: int, stop: int) -> Rows:
        """Read `rows[start:stop]`."""

    @abstractmethod
    def search(self, slot: str, text: bytes, start: int, stop: int) -> list[int]:
        """The positions from `start` up to `stop` of the messages whose bodies hold the text."""

    @abstractmethod
    def write(
        self, write: Write, rows: list[Row], expected: Prefix | None, remove: range | None
    ) -> Header | None:
        """Remove the messages at some positions, then append others.

        Messages after the removed ones move up and take the write's token. Notes that cover a
        removed or moved message are deleted.

        Args:
            write: The write.
            rows: What to append.
            expected: A condition. Without one, nothing is removed, and a conversation that does
                not exist is created.
            remove: The positions. They may run past the end.

        Returns:
            The new header, or `None` if the condition failed.
        """

    @abstractmethod
    def update(self, write: Write, owner: str | None, title: str | None, *, claim: bool) -> Header:
        """Create the conversation if need be, and set the fields that are not `None`.

        With `claim`, an owner that is already set stays.
        """

    @abstractmethod
    def copy(self, slot: str, expected: Prefix, length: int, write: Write) -> bool:
        """Create a conversation from another's owner, title, first messages and their notes.

        Returns False if the source is not as expected, or if the new conversation exists.
        """

    @abstractmethod
    def find(self, before: float, owner: str | None) -> Iterable[str]:
        """The slots of the conversations last written before a time, of one owner or of any."""

    @abstractmethod
    def remove(self, slots: list[str], before: float, owner: str | None) -> list[Header]:
        """Remove those of the conversations that `find` would still give, and return them."""

    @abstractmethod
    def headers(self, owner: str | None, limit: int, offset: int) -> list[Header]:
        """List the conversations that have messages, of one owner or of any, newest first."""

    @abstractmethod
    def get_notes(self, slot: str, epoch: str, names: list[str]) -> list[bytes | None]:
        """Fetch the notes with these labels."""

    @abstractmethod
    def put_notes(
        self, slot: str, expected: Prefix, notes: dict[str, bytes], rank: int, covers: int
    ) -> None:
        """Keep the notes that outrank those there. `covers` is capped at the length."""

    @abstractmethod
    def delete_notes(self, slot: str, epoch: str, names: list[str]) -> None:
        """Delete the notes with these labels."""

    def pick(self, slot: str, epoch: str, positions: list[int]) -> dict[int, Row]:
        """The messages at scattered positions, where one call for all saves round trips."""
        return {}

    def scrub(self) -> None:  # noqa: B027 (only SQLite's files are ours to rewrite)
        """Take removed text out of the database's files."""

    def close(self) -> None:  # noqa: B027 (memory has nothing to release)
        """Release connections."""


def label(name: str) -> str:
    """A name that is short and harmless in any index or key. Ordinary names stay readable."""
    return name if _is_plain(name) else "#" + sha256(to_bytes(name)).hexdigest()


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


def newest_first(conversations: Iterable[_Listed], limit: int, offset: int) -> list[_Listed]:
    """One page of a listing."""
    order = nsmallest(offset + limit, conversations, lambda each: (-each.updated, each.session_id))
    return order[offset:]
