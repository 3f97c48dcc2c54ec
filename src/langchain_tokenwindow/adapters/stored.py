"""This process's copy of stored conversations, which lets a turn read only what is new."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Lock, RLock
from typing import Any, overload
from weakref import WeakKeyDictionary

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.stores import Page, Store, StoreError
from langchain_tokenwindow.window.conversation import Conversation, longest_reply

CACHE_BYTES = 128 * 2**20
"""For each store."""

_LONGEST = "longest-reply"
_SHORT_REPLY = 256  # Up to here, the reserve's floor covers a reply.
_OPENING_READ = 64
_serials = itertools.count()


class _Copy:
    """The messages of one epoch that have been read so far. The others are None."""

    def __init__(self, epoch: str, scanned: int) -> None:
        self.epoch = epoch
        self.name = f"{epoch}-{next(_serials)}"
        self.lock = RLock()
        self.messages: list[Any] = []
        self.loaded = bytearray()
        self.held = 0
        self.longest: int | None = None
        self.scanned = scanned  # How far `longest` has looked.

    @property
    def nbytes(self) -> int:
        return 1024 + 9 * len(self.messages) + self.held

    def take(self, page: Page) -> None:
        with self.lock:
            missing = page.length - len(self.messages)
            self.messages += [None] * missing
            self.loaded += bytes(max(missing, 0))
            for position, message in enumerate(page.messages, page.start):
                if not self.loaded[position]:
                    self.messages[position], self.loaded[position] = message, 1
                    self.held += _size(message)

    def shed(self) -> None:
        """Forget the messages. Those that are still needed get read again."""
        with self.lock:
            self.messages, self.held = [None] * len(self.messages), 0
            self.loaded = bytearray(len(self.messages))


_copies: WeakKeyDictionary[Store, SizedCache[_Copy]] = WeakKeyDictionary()
_copies_lock = Lock()


class StoredSession:
    def __init__(self, store: Store, key: str) -> None:
        self.store, self.key = store, key
        with _copies_lock:
            if store not in _copies:
                _copies[store] = SizedCache(CACHE_BYTES)
            self._cache = _copies[store]

    def load(self) -> Conversation:
        copy = self._cache.get(self.key)
        start = len(copy.messages) if copy else -_OPENING_READ
        page = self.store.read(self.key, start)
        # A conversation gets shorter when its database is restored from a backup.
        if copy is None or copy.epoch != page.epoch or page.length < start:
            copy = _Copy(page.epoch, page.start)
        elif copy.held > CACHE_BYTES // 2:
            copy.shed()
        self._take(copy, page)
        notes = _Notes(self, page.epoch) if page.epoch else None
        messages = _Messages(self, copy, page.length)
        return _StoredConversation(messages, None, notes, copy.name, page.length)

    def transcript(self) -> list[BaseMessage]:
        return self.store.read(self.key).messages

    def append(self, messages: Sequence[BaseMessage], count: Callable[[str], int]) -> None:
        longest = longest_reply(messages, count)
        epoch = self.store.append(self.key, messages)
        copy = self._cache.get(self.key)
        known = copy.longest if copy and copy.epoch == epoch else None
        if longest > max(known or 0, _SHORT_REPLY):
            # Kept beside the transcript, so that opening it needs no pass over all of it.
            _Notes(self, epoch).put({_LONGEST: b"%d" % longest}, rank=longest)
            if copy and known is not None:
                copy.longest = longest

    def clear(self) -> str:
        self.store.clear(self.key)
        copy = self._cache.pop(self.key)
        return copy.name if copy else ""

    def slice(self, copy: _Copy, start: int, stop: int) -> list[BaseMessage]:
        with copy.lock:
            if (first := copy.loaded.find(0, start, stop)) >= 0:
                page = self.store.read(self.key, first, copy.loaded.rfind(0, start, stop) + 1)
                if page.epoch != copy.epoch:
                    raise StoreError(f"Conversation {self.key!r} was cleared during this turn.")
                self._take(copy, page)
            return copy.messages[start:stop]

    def _take(self, copy: _Copy, page: Page) -> None:
        copy.take(page)
        self._cache.put(self.key, copy, copy.nbytes)


@dataclass
class _Notes:
    session: StoredSession
    epoch: str

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self.session.store.get_notes(self.session.key, self.epoch, keys)

    def put(self, values: Mapping[str, bytes], *, rank: int = 0) -> None:
        self.session.store.put_notes(self.session.key, self.epoch, values, rank=rank)


class _Messages(Sequence[BaseMessage]):
    """The conversation as it stood when it was loaded, read from the store on demand."""

    def __init__(self, session: StoredSession, copy: _Copy, length: int) -> None:
        self.session, self.copy, self._positions = session, copy, range(length)

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> BaseMessage: ...
    @overload
    def __getitem__(self, index: slice) -> list[BaseMessage]: ...
    def __getitem__(self, index: int | slice) -> BaseMessage | list[BaseMessage]:
        span = self._positions[index]
        if isinstance(span, int):
            return self.copy.messages[span] or self.session.slice(self.copy, span, span + 1)[0]
        return self.session.slice(self.copy, span.start, span.stop)


class _StoredConversation(Conversation):
    def __init__(self, messages: _Messages, *rest: Any) -> None:
        super().__init__(messages, *rest)
        self._copy = messages.copy

    def longest_reply(self, count: Callable[[str], int]) -> int:
        copy = self._copy
        with copy.lock:
            if copy.longest is None:
                copy.longest = int((self.notes and self.notes.get([_LONGEST])[0]) or 0)
            unseen = self.messages[copy.scanned : self.saved]
            copy.longest = max(copy.longest, longest_reply(unseen, count))
            copy.scanned = max(copy.scanned, self.saved)
            return copy.longest


def _size(message: BaseMessage) -> int:
    """Roughly the bytes that a message holds, on the high side."""
    extras = (getattr(message, name, None) for name in ("artifact", "tool_calls"))
    parts = (message.content, message.additional_kwargs, *extras)
    return 2048 + 2 * sum(len(str(part)) for part in parts if part)
