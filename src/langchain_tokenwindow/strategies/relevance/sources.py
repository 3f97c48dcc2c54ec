"""One way to read a conversation: the evicted part of this one, or another in the store."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.stores.types import Listing, Page
from langchain_tokenwindow.stores.withheld import ANY_WITHHELD, note_name
from langchain_tokenwindow.strategies.base import Past
from langchain_tokenwindow.transcript.messages import plain_text, role
from langchain_tokenwindow.transcript.quoting import HISTORY_TOOLS
from langchain_tokenwindow.transcript.receipt import as_sent
from langchain_tokenwindow.transcript.transcript import Notes


class Entry(NamedTuple):
    """A message, and when it was written if that is known."""

    message: BaseMessage
    time: datetime | None

    @property
    def text(self) -> str:
        """The message's text, or nothing if it must not or need not be quoted."""
        speaker = role(self.message)
        # A history tool's result is a copy, whose original may since have been deleted or withheld.
        is_copy = speaker == "tool" and self.message.name in HISTORY_TOOLS
        text = "" if speaker == "system" or is_copy else plain_text(self.message)
        return "" if text.isspace() else text


class ListingChangedError(Exception):
    """Another conversation lost messages, changed hands or became private during this turn."""


@dataclass(frozen=True)
class Evicted:
    """The evicted part of the current conversation, and the notes that are saved with it."""

    past: Past

    @property
    def size(self) -> int:
        """How many messages may be quoted, from the first on."""
        # Until a turn loses rounds of its own, its quotes stay as they were for the question.
        past = self.past
        return len(past.evicted) if len(past.evicted) > past.asked_at else past.settled

    @property
    def stored(self) -> int:
        """How many leading messages are sure to be as a store has them. It is 0 outside one."""
        return self.past.asked_at if self.notes else 0

    @property
    def notes(self) -> Notes | None:
        """Where derived data is saved, if the conversation is in a store."""
        return self.past.notes

    def read(self, start: int, stop: int) -> list[Entry]:
        """The messages at these positions."""
        messages = enumerate(self.past.evicted[start:stop], start)
        return [Entry(message, self.past.time(position)) for position, message in messages]


@dataclass(frozen=True)
class Stored:
    """Another conversation of the same owner, as it was listed on this turn.

    It is read as `Evicted` is, but raises `ListingChangedError` if it is no longer as listed.
    """

    store: Store
    listing: Listing

    @property
    def size(self) -> int:
        return self.listing.length

    stored = size

    @property
    def notes(self) -> Self:
        """It has the `get` and `put` of `Notes` itself."""
        return self

    def read(self, start: int, stop: int) -> list[Entry]:
        page = self._page(start, stop)
        return list(map(Entry, map(as_sent, page.messages), page.times))

    def entry(self, position: int) -> Entry | None:
        """One message, or `None` if it has gone or has no text to quote."""
        with suppress(ListingChangedError):
            (entry,) = self.read(position, position + 1)
            return entry if entry.text else None
        return None

    def check(self) -> None:
        """Raise if the messages are no longer as they were. Call it before sending any away."""
        if self.listing.key not in ("", self._page(self.size, self.size).keys[0]):
            raise ListingChangedError

    def withholds(self, entry: Entry) -> bool:
        """Whether the owner asked to have one of its messages forgotten."""
        return self.withholds_any and self.get([note_name(*entry)]) != [None]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self.store.get_notes(self.listing.session_id, self.listing.epoch, keys)

    def put(self, values: Mapping[str, bytes], *, covers: int, rank: int = 0) -> None:
        key = self._page(covers, covers).keys[0]
        self.check()  # If all is still as listed, the key stands for the values' own source.
        session_id, epoch = self.listing.session_id, self.listing.epoch
        self.store.put_derived(session_id, epoch, values, covers=covers, key=key, rank=rank)

    @cached_property
    def withholds_any(self) -> bool:
        """Whether the owner asked to have any of its messages forgotten."""
        return self.get([ANY_WITHHELD]) != [None]

    def _page(self, start: int, stop: int) -> Page:
        page = self.store.read(self.listing.session_id, start, stop)
        # This is checked on the very snapshot that the text comes from. A user's own store may
        # leave the page's owner and the listing's epoch out.
        same = page.owner in (self.listing.owner, None) and self.listing.epoch in (page.epoch, "")
        if not same or page.private or page.length < stop:
            raise ListingChangedError
        return page


Source = Evicted | Stored
