"""Where a cut falls, given the room.

A cut falls on a grid of blocks that is measured from the start of a segment. So it holds still
while the conversation grows, which keeps the provider's prompt cache, and it needs no state:
every worker finds the same one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from langchain_tokenwindow.transcript.segments import SEGMENT
from langchain_tokenwindow.window.sizes import Run, Sizes

_CUT_TO = 0.7
_DEEPEST = 0.7  # The most of the room for turns that a strategy can have a cut free.
# The share of a turn's room that a cut inside it frees. It is deep because all that a cut keeps
# is paid for again, and an agent reaches the next cut within a few calls. What is left holds
# the newest rounds.
_DEEP_CUT = 0.9


def block_cut(offsets: Sequence[int], room: int, block: int, phase: int = 0) -> int:
    """How many leading units to drop so that the rest fit, given each unit's starting offset.

    The last offset is the total. The cut falls at the first unit past the first grid line that is
    enough; the lines are `block` apart and one is at `phase`. Where a unit is itself near a block
    in size, no more goes than has to.
    """
    excess, units = offsets[-1] - room, len(offsets) - 1
    first = min(bisect_left(offsets, excess), units)
    if not first or offsets[first] - offsets[first - 1] >= block:
        return first
    cut = min(bisect_left(offsets, excess + (phase - excess) % block), units)
    return cut - (cut > first and offsets[cut] - offsets[cut - 1] >= block // 2)


@dataclass(frozen=True, kw_only=True)
class Grid:
    """The places where cuts may fall.

    Attributes:
        budget: The steady budget that blocks are shares of.
        cut_to: The window's option.
        held: The tokens that the strategies hold back. They start to at the first cut, so a grid
            line at this offset makes that cut as deep as the later ones.
        fixed: The tokens of the system prompt, the tools and the schema.
        notice: The tokens of the line that says that rounds are left out.
        least: The tokens that a strategy wants each cut between turns to free.
    """

    budget: int
    cut_to: float | None
    held: int
    fixed: int
    notice: int
    least: int = 0

    @property
    def block(self) -> int:
        """What a cut between turns frees: a share of the budget, or of what strategies leave."""
        whole = min(self.budget, 1.5 * (self.budget - self.held))
        least = 0 if self.cut_to else min(self.least, int(_DEEPEST * (self.budget - self.held)))
        return max(1, least, int((1 - (self.cut_to or _CUT_TO)) * whole))

    def among_turns(self, history: Sizes, room: int) -> int:
        """The cut in earlier turns. Only a long one with tool rounds is cut inside."""
        run, left = _overflowing_run(history, room)
        if run is None:
            return history.span.start
        first_out = run.starts[max(block_cut(run.text, left, 1) - 1, 0)]
        turn = history.turn_at(first_out)
        if self._is_long(history, turn):
            question = history.count(history.transcript[turn.start : turn.start + 1])
            return min(self.among_rounds(history, turn.start, question, room - question), turn.stop)
        starts, offsets = history.whole_turns(run)
        cut = starts[block_cut(offsets, left, self.block, self.held)]
        if cut == starts[-1] < history.span.stop:  # A run may end in the middle of a turn.
            turn = history.turn_at(cut)
            return turn.start if turn.start > first_out else turn.stop
        return cut

    def among_rounds(self, sizes: Sizes, asked_at: int, question: int, room: int) -> int:
        """The cut in the rounds of one turn, given its question's position and tokens."""
        run, left = _overflowing_run(sizes, room - self.notice)
        if run is None:
            return sizes.span.start
        first = min(bisect_left(run.starts, asked_at + 1), len(run.starts) - 1)
        offsets = [offset - run.text[first] for offset in run.text[first:]]
        step = max(self.budget // 16, 1)  # Rounded, so that a changing prompt seldom moves it.
        usual = self.budget - self.held - round((self.fixed + question) / step) * step
        block = max(1, int(usual * (_DEEP_CUT if self.cut_to is None else 1 - self.cut_to)))
        reach = min(usual - step // 2 - self.notice, usual * 31 // 32)
        return run.starts[first + _deep_cut(offsets, left, block, reach, self.held + self.notice)]

    def _is_long(self, history: Sizes, turn: range) -> bool:
        if not history.has_rounds(turn):
            return False
        if len(turn) > SEGMENT:
            return True
        tokens = history.tokens_from(turn.start) - history.tokens_from(turn.stop)
        return tokens > max(self.block, self.budget // 4)


def _deep_cut(offsets: Sequence[int], room: int, block: int, reach: int, phase: int) -> int:
    """Like `block_cut`, for a block that is nearly all of the room.

    Each cut is at the first unit that starts a block after the last cut. But only units that start
    within `reach` of it are sure to exist when the next cut is needed, so it goes no further.
    """
    excess, units = offsets[-1] - room, len(offsets) - 1
    cut = max(bisect_right(offsets, phase % block) - 1, 0) if excess > 0 else 0
    while cut < units and offsets[cut] < excess:
        wanted = bisect_left(offsets, offsets[cut] + block)
        cut = max(min(wanted, bisect_right(offsets, offsets[cut] + reach) - 1), cut + 1)
    return cut


def _overflowing_run(sizes: Sizes, room: int) -> tuple[Run | None, int]:
    """The newest run that does not fit after the newer ones, and the room that they leave it."""
    for run in sizes.runs():
        if run.text[-1] > room:
            return run, room
        room -= run.text[-1]
    return None, room
