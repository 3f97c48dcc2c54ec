"""A cache that is bounded by bytes."""

from collections.abc import Callable, Hashable
from operator import itemgetter
from sys import getsizeof
from threading import RLock
from typing import Any, Generic, TypeVar

from cachetools import LRUCache
from pydantic import BaseModel

V = TypeVar("V")

_MODEL_BYTES = 500  # A pydantic object's dict of fields, and its set of the names that were given.
_MAX_DEPTH = 12  # Stops at data that contains itself.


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

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def put(self, key: Hashable, value: V, size: int) -> None:
        """Add a value, or replace one."""
        with self._lock:
            self._entries[key] = (value, min(size, self._max_bytes))

    def resize(self, key: Hashable, value: V, size: int) -> None:
        """Say that a value has changed size. One that has been removed is not put back."""
        with self._lock:
            if self.get(key) is value:
                self.put(key, value, size)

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


def size_of(value: Any, depth: int = 0) -> int:
    """The bytes that a value holds, with all that it contains. Shared parts count each time."""
    size = getsizeof(value)
    if type(value) is str or depth > _MAX_DEPTH:
        return size
    if isinstance(value, BaseModel):
        value, size = vars(value), size + _MODEL_BYTES
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple | set | frozenset):
        return size
    for part in value:
        if type(part) is str:
            size += part.__sizeof__()
        elif part is not None:
            size += size_of(part, depth + 1)
    return size


class cached_property(Generic[V]):
    """An attribute that is worked out when it is first read.

    Python 3.11's own takes one lock for all objects of a class, so one user's fit would wait for
    another's.
    """

    def __init__(self, compute: Callable[[Any], V]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> V:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value
