"""What the newest turns cost, and where to cut them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.counting import RequestCounter
from langchain_tokenwindow.window.segments import Segment, Segments, load_segment


def block_cut(offsets: Sequence[int], room: int, block: int) -> int:
    """How many leading units to drop so that the rest fit, given each unit's starting offset.

    The last offset is the total. The cut falls at the first unit past the smallest multiple of
    `block` that is enough. So it holds still while the end grows, and needs no state: every worker
    finds the same one. Where a unit is itself near a block in size, no more goes than has to.
    """
    excess, units = offsets[-1] - room, len(offsets) - 1
    first = min(bisect_left(offsets, excess), units)
    if not first or offsets[first] - offsets[first - 1] >= block:
        return first
    cut = min(bisect_left(offsets, -(-excess // block) * block), units)
    return cut - (cut > first and offsets[cut] - offsets[cut - 1] >= block // 2)


class Ledger:
    """`history[low:high]`, repaired and counted from the end, only as far back as is asked."""

    def __init__(
        self,
        history: Sequence[BaseMessage],
        low: int,
        high: int,
        meter: RequestCounter,
        cache: Segments | None = None,
    ) -> None:
        self.history, self.low, self.high, self.meter = history, low, high, meter
        self._cache = cache
        self._loaded: list[Segment] = []

    @property
    def repaired(self) -> bool:
        return any(segment.repaired for segment in self._loaded)

    @property
    def stripped(self) -> bool:
        return any(segment.stripped for segment in self._loaded)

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

    def turn_after(self, position: int) -> int:
        """Where the next turn begins, for a position that is within the window's reach."""
        segment = next(s for s in self._segments() if s.positions[0] <= position)
        return segment.positions[bisect_right(segment.positions, position)]

    def cost(self, start: int) -> int:
        """The tokens from the turn at `start` to the end."""
        return sum(s.offsets[-1] - s.offsets[turn] for s, turn in self._since(start))

    def view(self, start: int) -> list[BaseMessage]:
        messages: list[BaseMessage] = []
        for segment, turn in self._since(start):
            messages[:0] = segment.view[segment.indexes[turn] :]
        return messages

    def _since(self, start: int) -> Iterator[tuple[Segment, int]]:
        for segment in self._segments():
            yield segment, bisect_left(segment.positions, start)
            if segment.positions[0] <= start:
                return

    def _segments(self) -> Iterator[Segment]:
        yield from self._loaded
        end = self._loaded[-1].positions[0] if self._loaded else self.high
        while end > self.low:
            segment = load_segment(self.history, self.low, end, self.meter, self._cache)
            self._loaded.append(segment)
            end = segment.positions[0]
            yield segment
