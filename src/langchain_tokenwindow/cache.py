"""A cache that is bounded by bytes."""

from collections.abc import Hashable
from operator import itemgetter
from threading import RLock
from typing import Generic, TypeVar

from cachetools import LRUCache

V = TypeVar("V")


class SizedCache(Generic[V]):
    """Thread-safe, and drops the least recently used. A value over the limit is kept alone."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: LRUCache[Hashable, tuple[V, int]] = LRUCache(max_bytes, itemgetter(1))
        self._lock = RLock()  # The garbage collector may close a stream, and so re-enter.

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def put(self, key: Hashable, value: V, size: int) -> None:
        """Add a value, or say that one has changed size."""
        with self._lock:
            self._entries[key] = (value, min(size, self._max_bytes))

    def setdefault(self, key: Hashable, value: V, size: int) -> V:
        with self._lock:
            return self._entries.setdefault(key, (value, size))[0]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def pop(self, key: Hashable) -> V | None:
        with self._lock:
            entry = self._entries.pop(key, None)
        return None if entry is None else entry[0]
