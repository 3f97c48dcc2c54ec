"""This process's copy of what it has read of a stored conversation.

The copy is checked against the store by one key at the start of each turn, so a turn reads only
the messages that are new, and never uses one that has been removed.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import zip_longest
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.cache import derived, size_of
from langchain_tokenwindow.stores.base import Store, cache_name
from langchain_tokenwindow.stores.builtin import BuiltInStore
from langchain_tokenwindow.stores.codec import decode
from langchain_tokenwindow.stores.types import HistoryChangedError, Page
from langchain_tokenwindow.transcript.receipt import as_given, as_sent

_OPENING_READ = 64
_IDLE_BYTES = 32 * 2**20  # Up to here, a copy keeps messages that are out of the window.
_ENTRY_BYTES = 400  # A message's key and time.


class MessageRecord(NamedTuple):
    """A message as it was given, which no model may see, as it was sent, and its time if known."""

    given: BaseMessage
    sent: BaseMessage
    time: datetime | None = None


@dataclass
class _Copy:
    """The parts of one conversation that have been read, by position.

    Turns in flight share it, so it is only ever added to. A removal makes a new one.
    """

    epoch: str
    length: int = 0
    messages: dict[int, MessageRecord] = field(default_factory=dict)
    keys: dict[int, str] = field(default_factory=lambda: {0: ""})
    nbytes: int = 2048
    first_turn_bytes: int = 0

    def add(self, start: int, messages: list[BaseMessage], times: list[datetime | None]) -> None:
        dated = zip_longest(messages, times[: len(messages)])
        for position, (message, time) in enumerate(dated, start):
            if position not in self.messages:
                self.messages[position] = MessageRecord(as_given(message), as_sent(message), time)
                self.nbytes += size_of(message) + _ENTRY_BYTES

    def still_true_of(self, page: Page) -> "_Copy":
        """The part of this copy that a removal has left, given the conversation's last page."""
        same = [n for n, key in enumerate(page.keys, page.start) if self.keys.get(n) == key]
        if page.epoch != self.epoch or not same:
            return _Copy(page.epoch)
        messages = {at: each for at, each in self.messages.copy().items() if at < same[-1]}
        keys = {length: key for length, key in self.keys.copy().items() if length <= same[-1]}
        return replace(self, messages=messages, keys=keys)


@dataclass
class StoredMessages:
    """The first `length` messages of a conversation, read from the store as they are needed.

    Get them from `open_stored`. `Transcript` and `Notes` describe the methods.
    """

    store: Store
    session_id: str
    epoch: str
    owner: str | None
    length: int
    _copy: _Copy

    def records(self, start: int, stop: int) -> list[MessageRecord]:
        """The messages from one position up to another, in both of their forms."""
        messages = self._copy.messages
        if missing := [position for position in range(start, stop) if position not in messages]:
            self._fetch(missing[0], missing[-1] + 1)
        return [messages[position] for position in range(start, stop)]

    def read(self, start: int, stop: int) -> list[BaseMessage]:
        return [record.sent for record in self.records(start, stop)]

    def key(self, length: int) -> str:
        if length not in self._copy.keys:
            self._fetch(length, length)
        return self._copy.keys[length]

    def time(self, position: int) -> datetime | None:
        return self.records(position, position + 1)[0].time

    def load(self, positions: Iterable[int]) -> None:
        known = self._copy.messages
        missing = [at for at in positions if 0 <= at < self.length and at not in known]
        if missing and isinstance(self.store, BuiltInStore):
            found = self.store.pick(self.session_id, self.epoch, missing)
            with self._growing() as copy:
                for position, row in found.items():
                    copy.add(position, [decode(row.body)], [row.time])

    def check(self) -> None:
        page = self.store.read(self.session_id, 0, 0)
        if self.epoch and page.epoch != self.epoch:
            raise HistoryChangedError(f"{self.session_id!r:.80} was removed during this turn.")
        if self.epoch and page.owner != self.owner:
            raise PermissionError(f"{self.session_id!r:.80} changed hands during this turn.")

    def reloaded(self) -> "StoredMessages | None":
        now = open_stored(self.store, self.session_id)
        if now.epoch != self.epoch:
            return None  # Whatever has this id now is another conversation.
        return replace(now, owner=self.owner, length=min(self.length, now.length))

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self.store.get_notes(self.session_id, self.epoch, keys)

    def put(self, values: Mapping[str, bytes], *, rank: int = 0, covers: int | None = None) -> None:
        covers = self.length if covers is None else covers
        if covers <= self.length:
            self.store.put_derived(
                self.session_id, self.epoch, values, covers=covers, key=self.key(covers), rank=rank
            )

    def delete(self, keys: Sequence[str]) -> None:
        self.store.delete_notes(self.session_id, self.epoch, keys)

    def _fetch(self, start: int, stop: int) -> None:
        page = self.store.read(self.session_id, start, stop)
        with self._growing() as copy:
            copy.keys.update(enumerate(page.keys, page.start))
            copy.add(page.start, page.messages, page.times)

    @contextmanager
    def _growing(self) -> Iterator[_Copy]:
        """Give the copy to add to, having made sure that what was just read belongs with it."""
        copy, length = self._copy, self._copy.length
        end = self.store.read(self.session_id, length, length)
        if (end.epoch, end.start, end.keys[0]) != (self.epoch, length, copy.keys[length]):
            name = f"{self.session_id!r:.80}"
            raise HistoryChangedError(f"Messages of {name} were removed during this turn.")
        yield copy
        derived.resize(cache_name(self.store, self.session_id), copy, copy.nbytes)


def open_stored(store: Store, session_id: str) -> StoredMessages:
    """Bring this process's copy of a conversation up to date, usually with one read."""
    name = cache_name(store, session_id)
    copy: _Copy | None = derived.get(name)
    if copy:
        copy.first_turn_bytes = copy.first_turn_bytes or copy.nbytes
        if copy.nbytes > max(_IDLE_BYTES, 2 * copy.first_turn_bytes):
            copy = None  # Most of it is out of the window by now.
    known = copy.length if copy else -_OPENING_READ
    page = store.read(session_id, known)
    if not copy:
        copy = _Copy(page.epoch)
    elif (copy.epoch, known, copy.keys[known]) != (page.epoch, page.start, page.keys[0]):
        page = store.read(session_id, -_OPENING_READ)
        if page.epoch != copy.epoch:
            derived.forget(name)  # Another worker has cleared it.
        copy = replace(copy.still_true_of(page), length=0)
    copy.keys.update(enumerate(page.keys, page.start))
    copy.add(page.start, page.messages, page.times)
    copy.length = max(copy.length, page.length)
    derived.put(name, copy, copy.nbytes, name)
    return StoredMessages(store, session_id, page.epoch, page.owner, page.length, copy)
