"""Remembering counts by their content, without keeping the content."""

import marshal
from collections.abc import Hashable
from itertools import islice
from threading import RLock
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class Memo(Generic[V]):
    """Small values by hash. Reading is a bare `dict.get`, which an LRU's lock would dwarf."""

    def __init__(self, max_bytes: int, entry_bytes: int) -> None:
        self._entries: dict[int, V] = {}
        self._capacity = max_bytes // entry_bytes
        self._lock = RLock()  # The garbage collector may close a stream, and so re-enter.
        self.get = self._entries.get

    def put(self, key: int, value: V) -> V:
        with self._lock:
            if len(self._entries) >= self._capacity:
                for oldest in list(islice(self._entries, self._capacity // 4 + 1)):
                    del self._entries[oldest]
            self._entries[key] = value
        return value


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
