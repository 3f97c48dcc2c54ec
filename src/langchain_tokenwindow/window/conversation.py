"""A conversation as the window reads it, and the scratch space that strategies keep for it."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from threading import Lock, RLock
from typing import Any, overload

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.counting.memo import snapshot
from langchain_tokenwindow.messages import plain_text
from langchain_tokenwindow.strategies.base import Notes

SCRATCH_BYTES = 256 * 2**20


class Joined(Sequence[BaseMessage]):
    """`first[:length] + rest`, without reading `first` until it is asked for."""

    def __init__(
        self, first: Sequence[BaseMessage], length: int, rest: Sequence[BaseMessage] = ()
    ) -> None:
        self._first, self._length, self._rest = first, length, rest

    def __len__(self) -> int:
        return self._length + len(self._rest)

    @overload
    def __getitem__(self, index: int) -> BaseMessage: ...
    @overload
    def __getitem__(self, index: slice) -> list[BaseMessage]: ...
    def __getitem__(self, index: int | slice) -> BaseMessage | list[BaseMessage]:
        span, split = range(len(self))[index], self._length
        if isinstance(span, int):
            return self._first[span] if span < split else self._rest[span - split]
        if span.step != 1:
            return [self[position] for position in span]
        return [
            *self._first[span.start : min(span.stop, split)],
            *self._rest[max(span.start - split, 0) : max(span.stop - split, 0)],
        ]

    def __iter__(self) -> Iterator[BaseMessage]:
        return chain.from_iterable(self[at : at + 1024] for at in range(0, len(self), 1024))


def longest_reply(messages: Sequence[Any], count: Callable[[str], int]) -> int:
    """The most output tokens of any reply: as reported, or else counted for the longest few."""
    replies = [m for m in messages if m.type in ("ai", "AIMessageChunk")]
    reported = [usage.get("output_tokens", 0) for m in replies if (usage := m.usage_metadata)]
    texts = [
        m.content if type(m.content) is str and not m.tool_calls else plain_text(m)
        for m in replies
        if not (usage := m.usage_metadata) or not usage.get("output_tokens")
    ]
    return max(chain(reported, map(count, heapq.nlargest(8, texts, key=len))), default=0)


@dataclass
class Conversation:
    """Messages that the caller holds. A store's conversations extend this."""

    messages: Sequence[BaseMessage]
    state: MutableMapping[str, Any] | None = None
    notes: Notes | None = None
    name: str = ""
    """Stands for the first `saved` messages, which can never change under this name."""
    saved: int = 0

    def longest_reply(self, count: Callable[[str], int]) -> int:
        return longest_reply(self.messages, count)


@dataclass
class Scratch:
    key: Hashable
    lock: RLock = field(default_factory=RLock)
    memos: defaultdict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))


class Scratches:
    """Finds a conversation's scratch space: by its name, or else by its evicted messages."""

    def __init__(self) -> None:
        self._cache: SizedCache[Scratch] = SizedCache(SCRATCH_BYTES)
        self._lock = Lock()

    def find(self, name: str, evicted: Sequence[BaseMessage]) -> Scratch:
        keys: Sequence[Hashable] = [name] if name else _prefix_keys(evicted)
        with self._lock:
            # Taking it from under its old key keeps a fork from extending it differently.
            scratch = next(filter(None, map(self._cache.pop, reversed(keys))), None) or Scratch(0)
            scratch.key = keys[-1]
            self._cache.put(scratch.key, scratch, 1024)
        return scratch

    def resize(self, scratch: Scratch) -> None:
        values = (value for memo in scratch.memos.values() for value in memo.values())
        size = 1024 + sum(getattr(value, "nbytes", 256) for value in values)
        with self._lock:
            self._cache.put(scratch.key, scratch, size)

    def forget(self, name: str) -> None:
        self._cache.pop(name)


def _prefix_keys(messages: Sequence[Any]) -> list[int]:
    """A key for each prefix, made of all that a strategy reads in it."""
    hashes = [
        hash(
            (
                position,
                fields["type"],
                fields["name"],
                fields.get("role"),
                content if type(content := fields["content"]) is str else plain_text(message),
                snapshot(calls) if (calls := fields.get("tool_calls")) else None,
            )
        )
        for position, message in enumerate(messages[:])
        if (fields := message.__dict__)  # Twice as quick as a pydantic model's attributes.
    ]
    return list(accumulate(hashes))
