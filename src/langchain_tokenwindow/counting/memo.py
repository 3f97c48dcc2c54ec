"""Remembering counts by their content, without keeping the content."""

import marshal
from collections.abc import Callable, Hashable
from itertools import islice
from threading import RLock
from typing import Any, Generic, TypeVar

V = TypeVar("V")

_ENTRY_BYTES = 180
"""A key, a small value and their place in a dict that has just grown."""
_GUESS_BYTES = 400


class Memo(Generic[V]):
    """Small values by hash. Reading is a bare `dict.get`, which an LRU's lock would dwarf.

    Args:
        max_bytes: The oldest quarter of the entries goes when they reach this size.
        size_of: The bytes of a value that is more than one number.
    """

    def __init__(self, max_bytes: int, size_of: Callable[[V], int] = lambda value: 0) -> None:
        self._entries: dict[int, V] = {}
        self._max_bytes, self._size_of, self._bytes = max_bytes, size_of, 0
        self._lock = RLock()  # The garbage collector may close a stream, and so re-enter.
        self.get = self._entries.get

    def put(self, key: int, value: V) -> V:
        """Remember a value, and return it."""
        with self._lock:
            if key not in self._entries:
                if self._bytes >= self._max_bytes:
                    for oldest in list(islice(self._entries, len(self._entries) // 4 + 1)):
                        self._bytes -= _ENTRY_BYTES + self._size_of(self._entries.pop(oldest))
                self._entries[key] = value
                self._bytes += _ENTRY_BYTES + self._size_of(value)
        return value


def counts_size(counts: tuple[int, ...]) -> int:
    """The bytes of a tuple of counts. A `Guess` carries a dict."""
    return 40 + sum(40 if type(count) is int else _GUESS_BYTES for count in counts)


def snapshot(value: Any) -> Hashable:
    """A hashable picture of JSON-like data that changes whenever the data does."""
    try:
        # Version 2 writes equal data alike, whichever objects happen to be shared.
        return marshal.dumps(value, 2)
    except ValueError:
        try:
            return repr(value)
        except RecursionError:
            raise ValueError("A message or a tool is nested too deeply to be sent.") from None


def outline(value: Any, depth: int = 3) -> Hashable:
    """Like `snapshot`, for data around huge strings: it leans on the hash that they cache."""
    if type(value) is str:
        return value
    if type(value) is dict and depth:
        return (*value, *[outline(inner, depth - 1) for inner in value.values()])
    return snapshot(value)
