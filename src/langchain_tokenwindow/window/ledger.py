"""What the newest turns cost, and where to cut them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.counting import Meter
from langchain_tokenwindow.window.turns import opens_turn, repair, without_thinking

STRIDE = 512
"""Blocks are measured from every multiple of this many messages, not from the first message, so
that a fit never reads much further back than the window reaches."""


def block_cut(offsets: Sequence[int], room: int, block: int) -> int:
    """How many leading units to drop so that the rest fit, given each unit's starting offset.

    The last offset is the total. The cut falls on the first unit that fits and has a multiple of
    `block` inside it. So it holds still while the end grows, gives up less than a block, and
    needs no state: every worker finds the same one.
    """
    first = bisect_left(offsets, offsets[-1] - room)
    if first >= len(offsets) - 1:
        return len(offsets) - 1
    if first and offsets[first] - offsets[first - 1] >= block:
        return first  # The unit that did not fit was a block by itself.
    return bisect_right(offsets, -(-offsets[first] // block) * block) - 1


@dataclass
class _Segment:
    """The turns that begin within one stride. Each list has an extra entry for the end."""

    view: list[BaseMessage]
    positions: list[int]  # of each turn in the history
    indexes: list[int]  # of each turn in the view
    offsets: list[int]  # of each turn in tokens


class Ledger:
    """`history[low:high]`, repaired and counted from the end, only as far back as is asked."""

    def __init__(self, history: Sequence[BaseMessage], low: int, high: int, meter: Meter) -> None:
        self.history, self.low, self.high, self.meter = history, low, high, meter
        self.repaired = False
        self.stripped = False
        self._loaded: list[_Segment] = []

    def fits_whole(self, room: int) -> bool:
        for segment in self._segments():
            room -= segment.offsets[-1]
            if room < 0:
                break
        return room >= 0

    def cut(self, room: int, block: int) -> int:
        """The position from which turns are kept."""
        for segment in self._segments():
            if segment.offsets[-1] > room:
                return segment.positions[block_cut(segment.offsets, room, block)]
            room -= segment.offsets[-1]
        return self.low

    def previous_turn(self) -> int:
        return next((segment.positions[-2] for segment in self._segments()), self.high)

    def cost(self, start: int) -> int:
        """The tokens from the turn at `start` to the end."""
        return sum(s.offsets[-1] - s.offsets[turn] for s, turn in self._since(start))

    def view(self, start: int) -> list[BaseMessage]:
        messages: list[BaseMessage] = []
        for segment, turn in self._since(start):
            messages[:0] = segment.view[segment.indexes[turn] :]
        return messages

    def _since(self, start: int) -> Iterator[tuple[_Segment, int]]:
        for segment in self._segments():
            yield segment, bisect_left(segment.positions, start)
            if segment.positions[0] <= start:
                return

    def _segments(self) -> Iterator[_Segment]:
        yield from self._loaded
        end = self._loaded[-1].positions[0] if self._loaded else self.high
        while end > self.low:
            self._loaded.append(segment := self._load(end))
            end = segment.positions[0]
            yield segment

    def _load(self, end: int) -> _Segment:
        start = end
        messages: list[Any] = []
        starts: list[int] = []
        while not starts and start > self.low:
            anchor = max((start - 1) // STRIDE * STRIDE, self.low)
            page: Sequence[Any] = self.history[anchor:start]
            starts = [
                index
                for index, m in enumerate(page)
                if (kind := m.type) != "ai"
                and ((kind == "human" and type(m.content) is str) or opens_turn(m))
            ]
            messages[:0] = page
            start = anchor
        if start == self.low and starts[:1] != [0]:
            starts.insert(0, 0)  # A greeting, say, before the first user message.
        bounds = [*starts, len(messages)]
        view, indexes = self._valid(messages, bounds)
        totals = [0, *accumulate(self.meter.costs(view))]
        return _Segment(view, [start + i for i in bounds], indexes, [totals[i] for i in indexes])

    def _valid(self, messages: list[Any], bounds: list[int]) -> tuple[list[BaseMessage], list[int]]:
        if all(
            type(m.content) is str
            and ((kind := m.type) == "human" or (kind == "ai" and not m.tool_calls))
            and (kind == "human" or not m.invalid_tool_calls)
            for m in messages
        ):
            return messages[bounds[0] :], [bound - bounds[0] for bound in bounds]
        view: list[BaseMessage] = []
        indexes = [0]
        for begin, end in pairwise(bounds):
            turn = messages[begin:end]
            view += (repaired := repair(turn))
            self.repaired |= repaired is not turn
            indexes.append(len(view))
        stripped = without_thinking(view)
        self.stripped |= stripped is not view
        return stripped, indexes
