"""Choosing what the note on tool work shows, within its tokens."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from statistics import median

from langchain_tokenwindow.strategies.base import Past
from langchain_tokenwindow.strategies.digest.blocks import BLOCK, Block, read_blocks
from langchain_tokenwindow.strategies.digest.events import (
    Event,
    Heading,
    Line,
    current_plan,
    events_in,
)
from langchain_tokenwindow.strategies.digest.frozen import once_for_each_cut
from langchain_tokenwindow.strategies.digest.layout import Item, needs_heading, text_of, write
from langchain_tokenwindow.strategies.digest.plans import is_finished
from langchain_tokenwindow.strategies.digest.ranking import Ranking
from langchain_tokenwindow.strategies.digest.text import names_in, without_margin
from langchain_tokenwindow.transcript.messages import plain_text
from langchain_tokenwindow.transcript.quoting import escape, quote_tool_work
from langchain_tokenwindow.transcript.turns import opens_turn

# The most of the note that each part takes. Lines in play have what the others leave.
_PLAN, _FINDINGS, _DECISIONS, _CALLS, _NAMES = 0.4, 0.25, 0.1, 0.12, 0.3
# A clear finding goes ahead of the lines in play, and a possible one takes spare tokens only.
_CLEAR_FINDING, _POSSIBLE_FINDING = 0.2, 0.04
_MOST_MISSES = 8  # Items that are too long for what is left, before a part gives up.
_LEAST_ITEM_TOKENS = 3
_BRIEF_LINE = 24  # In characters. A shorter line may be repeated: "OK" says something of each call.


def digest_of(past: Past, start: int, tokens: int) -> str:
    """Write the note on evicted tool work. It stays the same until the next cut.

    Args:
        past: What the strategy was given.
        start: The position in `past.evicted` from which to cover.
        tokens: The most that the note may take, once the window has escaped it and added its tags.

    Returns:
        Text for `Recall.tool_work`. It is empty if there is no tool work, or no room.
    """
    room = tokens - past.count(quote_tool_work("")) - 1
    arguments = start, room, past.history_tools
    return once_for_each_cut(past, arguments, partial(_compose, past, start, room))


def _compose(past: Past, start: int, room: int) -> str:
    def count(text: str) -> int:
        return past.count(escape(text))

    cut, blocks = len(past.evicted), read_blocks(past)
    calls = [call for block in blocks for call in block.calls if call.position >= start]
    if not calls:
        return ""
    events = [e for block in blocks for e in block.events or () if e.heading.position >= start]
    latest = past.latest[-BLOCK:]
    kept = list(events_in(latest, cut + len(past.latest) - len(latest), {}))
    ranking = Ranking(events, kept, _question(past), cut)
    plan = [step for step in _plan(blocks, kept) if step.heading.position >= start]
    findings = [f for block in blocks for f in block.findings if f[0].heading.position >= start]
    decisions = [d for block in blocks for d in block.decisions if d[0].heading.position >= start]
    distinct_calls = {(call.tool, call.arguments): call for call in calls}
    newest_calls = sorted(distinct_calls.values(), reverse=True)
    lines = ranking.lines()

    note_of = partial(write, calls, steps=len(plan), history_tools=past.history_tools)
    choice = _Choice(count, room - count(note_of([])))
    # Each part has its share, in order of importance. The last three passes spend what is left.
    choice.add(sorted(plan, key=lambda step: is_finished(step.text)), _PLAN)
    choice.add(ranking.lasting(findings, _clear_score(findings)), _FINDINGS)
    choice.add(ranking.lasting(decisions), _DECISIONS)
    choice.add(newest_calls, _CALLS)
    choice.add(lines, leave=_NAMES)
    choice.add(ranking.names(), _NAMES)
    choice.add(ranking.lasting(findings, _POSSIBLE_FINDING))
    choice.add(lines)
    choice.add(newest_calls, 2 * _CALLS)

    # Titles and merged calls take tokens that depend on the choice, so the last chosen may go.
    items = choice.items
    while (excess := count(note := note_of(items)) - room) > 0:
        if not items:
            return ""
        while items and excess > 0:
            excess -= max(count(text_of(items.pop())), _LEAST_ITEM_TOKENS)
    return note


def _question(past: Past) -> str:
    """The user's request when the cut was made. If it is before the cut, it is pinned."""
    messages = [*(past.evicted[position] for position in sorted(past.pinned)), *past.latest]
    return next((plain_text(message) for message in reversed(messages) if opens_turn(message)), "")


def _clear_score(findings: Sequence[tuple[Line, float]]) -> float:
    """What a clear finding scores. In output that is very routine, a lower score is clear."""
    typical = median([score for _, score in findings] or [0])
    return min(_CLEAR_FINDING, _POSSIBLE_FINDING + 3 * typical)


def _plan(blocks: Sequence[Block], kept: Sequence[Event]) -> list[Line]:
    """The steps of the latest plan, unless that is in view."""
    event = current_plan([*(block.plan for block in blocks), *kept])
    return event.plan if event and event.plan and event not in kept else []


class _Choice:
    """The items chosen so far, in the order of choosing. Nothing is chosen twice."""

    def __init__(self, count: Callable[[str], int], tokens: int) -> None:
        self.items: list[Item] = []
        self._count, self._total, self._left = count, tokens, tokens
        self._shown: set[Hashable] = set()

    def add(self, items: Iterable[Item], share: float = 1, *, leave: float = 0) -> None:
        """Choose the first items that fit a share of the tokens, leaving a share for later ones."""
        room, misses = min(share * self._total, self._left - leave * self._total), 0
        for item in items:
            if not (parts := self._new_parts(item)):
                continue
            texts = list(map(text_of, parts))
            tokens = sum(map(self._count, texts)) + sum(map(_spacing, parts))
            if tokens <= room:
                room, self._left = room - tokens, self._left - tokens
                self.items += parts
                self._shown.update(map(_identity, parts), names_in("\n".join(texts)))
            elif (misses := misses + 1) == _MOST_MISSES:
                return

    def _new_parts(self, item: Item) -> list[Item]:
        """What showing an item adds: a line needs its call, which may already hold all of it."""
        if _identity(item) in self._shown:
            return []
        if not (isinstance(item, Line) and needs_heading(item)):
            return [item]
        heading: list[Item] = [] if item.heading in self._shown else [item.heading]
        is_held = item.source == "sent" and item.text in item.heading.arguments
        return heading if is_held else [*heading, item]


def _identity(item: Item) -> Hashable:
    """What two items have in common if one makes the other needless."""
    if isinstance(item, Line):
        bare = without_margin(item.text)
        return item if len(bare) < _BRIEF_LINE or item.source == "planned" else bare
    return item if isinstance(item, Heading) else item.text


def _spacing(item: Item) -> int:
    """About the tokens that an item brings with it: a line break, or a split run of calls."""
    return 2 if isinstance(item, Heading) else 1
