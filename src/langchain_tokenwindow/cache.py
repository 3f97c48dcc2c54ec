"""The one cache of derived data, which is bounded by bytes."""

from collections.abc import Callable, Hashable
from operator import attrgetter
from sys import getsizeof
from threading import RLock
from typing import Any, Generic, NamedTuple, TypeVar, cast

from cachetools import LRUCache
from pydantic import BaseModel

V = TypeVar("V")

_MODEL_BYTES = 500  # A pydantic object's dict of fields, and its set of the names that were given.
_MAX_DEPTH = 12  # Stops at data that contains itself.


class _Cached(NamedTuple):
    value: Any
    size: int
    group: Hashable


class SizedCache(Generic[V]):
    """Thread-safe, and drops the least recently used. A value over the limit is kept alone."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: LRUCache[Hashable, _Cached] = LRUCache(max_bytes, attrgetter("size"))
        self._groups: dict[Hashable, set[Hashable]] = {}
        self._lock = RLock()  # The garbage collector may close a stream, and so re-enter.

    def get(self, key: Hashable) -> V | None:
        """The value under a key, if there is one."""
        with self._lock:
            entry = self._entries.get(key)
        return None if entry is None else cast(V, entry.value)

    def put(self, key: Hashable, value: V, size: int, group: Hashable = None) -> None:
        """Add or replace a value of `size` bytes. A key keeps one `group`, for `forget`."""
        entry = _Cached(value, min(size, self.max_bytes), group)
        with self._lock:
            self._entries.pop(key, None)
            while self._entries.currsize + entry.size > self.max_bytes:
                self._leave_group(*self._entries.popitem())
            self._entries[key] = entry
            if group is not None:
                self._groups.setdefault(group, set()).add(key)

    def setdefault(self, key: Hashable, value: V, size: int) -> V:
        """The value under a key. If there is none, this one is put there, in the group `key`."""
        with self._lock:
            if (known := self.get(key)) is None:
                self.put(key, known := value, size, key)
        return known

    def resize(self, key: Hashable, value: V, size: int) -> None:
        """Say that a value has changed size. One that has been removed is not put back."""
        with self._lock:
            if self.get(key) is value:
                self.put(key, value, size, self._entries[key].group)

    def pop(self, key: Hashable) -> V | None:
        """Remove the value under a key, and give it."""
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return None
            self._leave_group(key, entry)
        return cast(V, entry.value)

    def forget(self, group: Hashable) -> None:
        """Remove all the values of a group."""
        with self._lock:
            for key in self._groups.pop(group, ()):
                self._entries.pop(key, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return SizedCache, (self.max_bytes,)  # A copy or a pickle starts empty.

    def _leave_group(self, key: Hashable, entry: _Cached) -> None:
        keys = self._groups.get(entry.group, set())
        keys.discard(key)
        if not keys:
            self._groups.pop(entry.group, None)


derived: SizedCache[Any] = SizedCache(512 * 2**20)
"""All that this process has read or worked out from conversations, grouped by conversation."""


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
