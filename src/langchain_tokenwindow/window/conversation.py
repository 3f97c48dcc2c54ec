"""A conversation as the window reads it."""

import heapq
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, overload

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.strategies.base import Notes
from langchain_tokenwindow.transcript.messages import plain_text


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
