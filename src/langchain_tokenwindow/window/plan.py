"""Where to cut a conversation. This is a function of numbers alone.

A cut falls on a grid of blocks, and the grid is measured from the start of a segment of messages.
So the cut holds still while the conversation grows, which keeps the provider's prompt cache. It
also needs no state: every worker finds the same one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from langchain_tokenwindow.providers.caching import LEAST_TOKENS

SEGMENT = 512
"""The messages in a segment. A fit reads at most this many beyond those that it keeps."""

# The share of the room that a cut leaves. Each cut pays again for a log, so cuts are then rarer.
_CUT_TO, _CUT_TO_WITH_LOG = 0.7, 0.55
_DEEPEST = 0.7  # The most of the room for turns that a strategy can have a cut free.
# The share of a turn's room that a cut inside it frees. It is deep because all that a cut keeps
# is paid for again, and an agent reaches the next cut within a few calls.
_DEEP_CUT = 0.9
_SMALLEST_PASTE = 1024

_start, _tokens, _pictures = map(attrgetter, ("start", "tokens", "pictures"))


class Unit(NamedTuple):
    """Messages that stay or go as one: a question with its plain reply, or a tool round."""

    start: int
    stop: int
    tokens: int
    """Its size as it would be sent, without `pictures`."""
    pictures: int = 0
    """The tokens of the pictures in its tool results."""
    question: int = 0
    """The tokens of the question that it opens with. It is 0 unless a turn begins here."""
    has_results: bool = False
    guessed: int = 0
    """How many of its tokens are a guess at files that no bill has covered."""
    corrected: int = 0
    """How far a bill has moved `tokens` from the offline count."""
    is_valid: bool = True
    """False if it needs repair before the provider would take it."""
    is_clipped: bool = False
    is_on_trial: bool = False
    """True if only a guess says that it could never fit, and `tokens` is less than that guess."""


@dataclass(frozen=True, kw_only=True)
class Room:
    """The limits that a plan must keep. All but the positions are in tokens.

    Attributes:
        tokens: For the history, the rounds and the strategies: the limit, less what is intact.
        budget: The steady budget that blocks and allowances are shares of.
        asked_at: The position at which the current turn begins.
        fixed: The system prompt, the tools and the schema.
        question: The current turn's opening.
        notice: The line that says that rounds are left out.
        allowances: What each strategy holds back once anything is evicted.
        early: What each holds back before that.
        for_log: How much of `allowances` is for a log, which gives way to the previous turn.
        cut_to: The window's option.
        least_cut: What a strategy wants each cut between turns to free.
        floor: A position that the cut must not be before.
        compact: True to cut as deeply as is safe.
    """

    tokens: int
    budget: int
    asked_at: int
    fixed: int = 0
    question: int = 0
    notice: int = 0
    allowances: Sequence[int] = ()
    early: Sequence[int] = ()
    for_log: int = 0
    cut_to: float | None = None
    least_cut: int = 0
    floor: int = 0
    compact: bool = False

    @property
    def block(self) -> int:
        """What a cut between turns frees: a share of the budget, or less if turns get little."""
        for_turns = self.rounded_room(self.fixed)
        least = 0 if self.cut_to else min(self.least_cut, int(_DEEPEST * for_turns))
        cut_to = self.cut_to or (_CUT_TO_WITH_LOG if self.for_log else _CUT_TO)
        return max(1, least, int((1 - cut_to) * min(self.budget, 1.5 * for_turns)))

    def rounded_room(self, intact: int) -> int:
        """The room for messages, rounded so that a prompt which varies seldom moves the grid."""
        step = max(self.budget // 16, 1)
        return self.budget - sum(self.allowances) - round(intact / step) * step


@dataclass(frozen=True)
class Plan:
    """What to send.

    Attributes:
        cut: The position from which messages are kept, or 0 if all are. The question of the turn
            that it falls in is kept too.
        settled: Where the cut was when the current question was asked.
        allowances: The tokens for each strategy. One with none is not asked.
        pictures_from: Tool results before this position lose their pictures.
    """

    cut: int
    settled: int
    allowances: Sequence[int]
    pictures_from: int = 0


def plan(history: Sequence[Unit], rounds: Sequence[Unit], room: Room) -> Plan:
    """Keep everything if it fits, or else all but old pictures, or else cut.

    Args:
        history: The units of the earlier turns, oldest first. They need only go back to the start
            of a segment from which they are too many to fit, and to the question of that turn.
        rounds: The same for the current turn's tool rounds.
        room: The limits.
    """
    units = [*history, *rounds]
    pictures = sum(map(_pictures, units))
    picture_room = pictures and _picture_room(units, bool(rounds), room.tokens)
    spare = room.tokens - sum(room.early) - sum(map(_tokens, units))
    if spare >= min(picture_room, pictures) and not (room.floor or room.compact):
        pictures_from = pictures and _pictures_from(units, 0, spare, room)
        return Plan(cut=0, settled=0, allowances=room.early, pictures_from=pictures_from)

    # First as if there were no tool rounds, so that the allowances hold still through them.
    for_text, held = room.tokens - picture_room, sum(room.allowances)
    cut = room.asked_at if room.compact else _among_turns(history, for_text - held, room)
    settled, allowances = _sparing(history, cut, for_text, room)

    cut, for_history = settled, for_text - sum(allowances) - sum(map(_tokens, rounds))
    if rounds and (for_history < 0 or room.compact or room.floor > rounds[0].start):
        cut = _among_rounds(rounds, room.question, for_text - held, room)
        # The newest round always stays. `measure` has clipped it if it could never fit.
        cut = rounds[-1].start if room.compact else min(max(cut, room.floor), rounds[-1].start)
        cut, allowances = (cut if cut > rounds[0].start else room.asked_at), list(room.allowances)
    elif _kept(history, cut, room) > for_history:
        cut = max(_among_turns(history, for_history, room), settled)

    if cut != room.asked_at:
        cut = next((unit.start for unit in units if unit.start >= cut), cut)
    left = for_text - _kept(history, cut, room) - _kept(rounds, cut, room)
    allowances = share_out(allowances, left)
    for_pictures = picture_room + left - sum(allowances)
    pictures_from = pictures and _pictures_from(units, cut, for_pictures, room)
    return Plan(cut, min(settled, cut), allowances, pictures_from)


def widened(
    history: Sequence[Unit], rounds: Sequence[Unit], room: Room, old: Plan, spent: int, quoted: int
) -> Plan:
    """Give recent turns what the strategies left unspent, in a budget too small to be cached.

    Args:
        history: As for `plan`. So are `rounds` and `room`.
        old: The plan that the strategies answered.
        spent: The tokens that they took.
        quoted: The newest position that they quote, which must stay evicted.
    """
    if room.budget - sum(room.allowances) >= min(LEAST_TOKENS, room.budget // 2):
        return old
    free = replace(room, tokens=room.tokens - spent, allowances=(), for_log=0, least_cut=0)
    cut = max(plan(history, rounds, free).cut, quoted + 1)
    turns = (unit.start for unit in history if unit.question and cut <= unit.start < old.cut)
    return replace(old, cut=next(turns, old.cut)) if old.cut <= room.asked_at else old


def upcoming_cut(
    history: Sequence[Unit], rounds: Sequence[Unit], room: Room, cut: int, reply: int
) -> int | None:
    """The cut that is to follow `cut`, if that is near, given the tokens of the latest reply.

    The next requests are taken to grow as this one did. It errs towards a deeper cut, since work
    that covers too much still serves.
    """

    def cut_after(growth: int) -> int:
        return plan(history, rounds, replace(room, tokens=room.tokens - growth)).cut

    step = max(rounds[-1].tokens, reply) if rounds else room.question + reply
    cuts = map(cut_after, (2 * step, step + max(step, room.block // 2)))
    later = next((later for later in cuts if later > cut), None)
    if later is None or later < (rounds[-1].start if rounds else room.asked_at):
        return later
    # The cut may fall in what is not yet written, so wait for the last reply before it.
    if cut_after(step) <= cut:
        return None
    return rounds[-1].stop if rounds else later


def share_out(wanted: Sequence[int], total: int) -> list[int]:
    """Meet the smallest claims in full, and split what is left among the rest."""
    shares = [0] * len(wanted)
    for served, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[index] = max(0, min(wanted[index], total // (len(wanted) - served)))
        total -= shares[index]
    return shares


def _sparing(history: Sequence[Unit], cut: int, tokens: int, room: Room) -> tuple[int, list[int]]:
    """Move a cut back to keep the previous turn and a long paste, at the strategies' expense.

    Gives the new cut, and the allowances that still fit in `tokens` beside what it keeps.
    """
    previous = _turn_at(history, room.asked_at - 1)
    if previous and cut > previous[0].start:
        # A follow-up means nothing without the turn before it, or at least that turn's end.
        most = min(tokens, max(room.budget // 2, tokens - sum(room.allowances) + room.for_log))
        unanswered = previous[-1].has_results
        if _kept(history, previous[0].start, room) <= most and not (room.compact and previous[1:]):
            cut = previous[0].start
        elif _kept(history, previous[-1].start, room) <= (tokens if unanswered else most):
            cut = min(cut, previous[-1].start)
    cut = min(max(cut, room.floor), room.asked_at)
    left = tokens - _kept(history, cut, room)

    # A long paste or a file stays for the questions about it, for as long as it fits at all.
    smallest = max(room.budget // 4, _SMALLEST_PASTE)
    paste = next((unit.start for unit in reversed(history) if unit.question >= smallest), cut)
    if room.floor <= paste < cut and not room.compact and _kept(history, paste, room) <= tokens:
        cut, left = paste, tokens - _kept(history, paste, room)
        left -= left % max(room.budget // 8, 1)  # In steps, so that the prefix seldom changes.
    return cut, share_out(room.allowances, left)


def _among_turns(history: Sequence[Unit], tokens: int, room: Room) -> int:
    """The cut in earlier turns. Only a long one with tool rounds is cut inside."""
    segment, left = _overflowing_segment(history, tokens)
    if not segment:
        return 0
    offsets = [0, *accumulate(map(_tokens, segment))]
    last_out = segment[max(_block_cut(offsets, left, 1) - 1, 0)].start
    turn = _turn_at(history, last_out)
    is_long = sum(map(_tokens, turn)) > max(room.block, room.budget // 4)
    if is_long and any(unit.has_results for unit in turn):
        # It is cut where it was while it ran, so that a follow-up keeps the same prefix.
        asked, rest = turn[0].question, history[history.index(turn[0]) + 1 :]
        cut = _among_rounds(rest, asked, tokens - asked, room) if turn[1:] else turn[0].stop
        return min(max(cut, turn[0].stop), turn[-1].stop)
    turn_starts = [at for at, unit in enumerate(segment) if unit.question or not at]
    # The strategies start to hold back at the first cut. A grid line there makes it a whole block.
    starts = [*map(offsets.__getitem__, turn_starts), offsets[-1]]
    turns = _block_cut(starts, left, room.block, phase=sum(room.allowances))
    if turns < len(turn_starts):
        return segment[turn_starts[turns]].start
    last = _turn_at(history, segment[-1].stop)  # A segment may end in the middle of a turn.
    return last[0].start if last[0].start > last_out else last[-1].stop


def _among_rounds(units: Sequence[Unit], question: int, tokens: int, room: Room) -> int:
    """The cut in the rounds of one turn, given the tokens of its question.

    No state says where earlier calls cut, so their cuts are made again from the start of the
    segment, until the rest fits. Each cut drops a block. It never drops more than `reach`, which is
    about all that the window held when the cut was first made.
    """
    segment, left = _overflowing_segment(units, tokens - room.notice)
    if not segment:
        return units[0].start
    offsets = [0, *accumulate(map(_tokens, segment))]
    for_rounds = room.rounded_room(room.fixed + question)
    block = max(1, int(for_rounds * (_DEEP_CUT if room.cut_to is None else 1 - room.cut_to)))
    # A thirty-second less than the room, as the real room moves a little with each bill.
    reach = min(for_rounds - room.budget // 32 - room.notice, for_rounds * 31 // 32)
    # The first cut also frees what the strategies and the notice then begin to take.
    cut = max(bisect_right(offsets, (sum(room.allowances) + room.notice) % block) - 1, 0)
    while cut < len(segment) and offsets[-1] - offsets[cut] > left:
        wanted = bisect_left(offsets, offsets[cut] + block)
        cut = max(min(wanted, bisect_right(offsets, offsets[cut] + reach) - 1), cut + 1)
    return segment[cut].start if cut < len(segment) else segment[-1].stop


def _block_cut(offsets: Sequence[int], room: int, block: int, phase: int = 0) -> int:
    """How many leading items to drop so that the rest fit, given each item's starting offset.

    The last offset is the total. The cut falls at the first item past the first grid line that is
    enough; the lines are `block` apart and one is at `phase`. Where an item is itself near a block
    in size, no more goes than has to.
    """
    excess, items = offsets[-1] - room, len(offsets) - 1
    first = min(bisect_left(offsets, excess), items)
    if not first or offsets[first] - offsets[first - 1] >= block:
        return first
    cut = min(bisect_left(offsets, excess + (phase - excess) % block), items)
    return cut - (cut > first and offsets[cut] - offsets[cut - 1] >= block // 2)


def _overflowing_segment(
    units: Sequence[Unit], room: int, size: "attrgetter[int]" = _tokens
) -> tuple[Sequence[Unit], int]:
    """The newest segment that does not fit after the newer ones, and the room that they leave."""
    stop = len(units)
    while stop:
        start = bisect_left(units, units[stop - 1].start // SEGMENT * SEGMENT, key=_start)
        if (total := sum(map(size, units[start:stop]))) > room:
            return units[start:stop], room
        stop, room = start, room - total
    return (), room


def _turn_at(units: Sequence[Unit], position: int) -> Sequence[Unit]:
    """The units of the turn that holds a position. Those before any question count as one."""
    start = stop = max(bisect_right(units, position, key=_start) - 1, 0)
    while start and not units[start].question:
        start -= 1
    stop = next((at for at in range(stop + 1, len(units)) if units[at].question), len(units))
    return units[start:stop]


def _kept(units: Sequence[Unit], cut: int, room: Room) -> int:
    """The tokens that a cut keeps of some units. Inside a turn, its question and a notice stay."""
    first = bisect_left(units, cut, key=_start)
    tokens: int = sum(map(_tokens, units[first:]))
    if 0 < first < len(units) and not units[first].question:
        tokens += room.notice + _turn_at(units, cut)[0].question
    return tokens


def _picture_room(units: Sequence[Unit], in_rounds: bool, tokens: int) -> int:
    """What the pictures in tool results keep while text is cut: an eighth to a quarter of the room.

    They are dear and soon stale, so they go before text. The newest round keeps all of its own.
    """
    # Going by the last few, and not the newest alone, keeps the cut still between screenshots.
    usual: int = min(max(map(_pictures, units[-8:])), tokens // 4)
    return max(units[-1].pictures if in_rounds else 0, usual, tokens // 8)


def _pictures_from(units: Sequence[Unit], cut: int, tokens: int, room: Room) -> int:
    """The position from which results keep their pictures, or 0 if all after the cut do."""
    segment, left = _overflowing_segment(units, max(tokens, 0), _pictures)
    if not segment or segment[-1].stop <= cut:
        return 0
    gone = _block_cut([0, *accumulate(map(_pictures, segment))], left, max(1, room.budget // 4))
    newest = units[-1].start if units[-1].start >= room.asked_at else room.asked_at
    return min(segment[gone - 1].stop, newest)
