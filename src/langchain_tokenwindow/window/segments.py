"""Runs of whole turns, repaired and counted. They are cached, so a fit works only on new turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import attrgetter, is_
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.counting import RequestCounter
from langchain_tokenwindow.transcript.repair import repair, without_thinking
from langchain_tokenwindow.transcript.turns import opens_turn

STRIDE = 512
"""Blocks are measured from every multiple of this many messages, not from the first message, so
that a fit never reads much further back than the window reaches."""

CACHE_BYTES = 64 * 2**20
_content = attrgetter("content")


@dataclass(frozen=True, slots=True)
class Segment:
    """The turns that begin within one stride. Each list of numbers has an entry for the end."""

    view: list[BaseMessage]
    positions: list[int]  # of each turn in the history
    indexes: list[int]  # of each turn in the view
    offsets: list[int]  # of each turn in tokens
    repaired: bool = False
    stripped: bool = False


Segments = SizedCache[tuple[list[BaseMessage], list[Any], Segment]]


def load_segment(
    history: Sequence[BaseMessage],
    low: int,
    end: int,
    meter: RequestCounter,
    cache: Segments | None,
) -> Segment:
    """The last segment of `history[low:end]`.

    The cache notices a message or a content that was replaced. A change deeper inside a message
    escapes it, so the caller must count again whatever it is going to send.
    """
    anchor = end
    page: list[BaseMessage] = []
    while True:
        anchor, stop = max((anchor - 1) // STRIDE * STRIDE, low), anchor
        page[:0] = history[anchor:stop]
        # Messages before the first user message, such as a greeting, count as a turn.
        first = 0 if anchor == low else next(_turn_starts(page[: stop - anchor]), None)
        if first is not None:
            break
    empty = Segment([], [anchor + first] * 2, [0, 0], [0, 0])
    if cache is None:
        return _extended(empty, page, anchor, meter)

    key, contents = (meter, anchor, id(page[0])), list(map(_content, page))
    known, said, segment = cache.get(key) or ([], [], empty)
    if len(known) > len(page) or not all(map(is_, known + said, page[: len(known)] + contents)):
        segment = empty
    if segment.positions[-1] != end:
        # A last turn that needed repair may since have got the result that it lacked.
        segment = empty if segment.repaired and not opens_turn(page[len(known)]) else segment
        segment = _extended(segment, page, anchor, meter)
        cache.put(key, (page, contents, segment), 1024 * len(page) + 8 * segment.offsets[-1])
    return segment


def _extended(old: Segment, page: list[BaseMessage], anchor: int, meter: RequestCounter) -> Segment:
    """Add the rest of the page. The last known turn is redone, as it may have grown."""
    position, index, offset = old.positions[-2], old.indexes[-2], old.offsets[-2]
    messages = page[position - anchor :]
    bounds = [0, *filter(None, _turn_starts(messages)), len(messages)]
    view, indexes, repaired = messages, bounds, False
    if not _is_plain(messages):
        view, indexes = [], [0]
        for begin, stop in pairwise(bounds):
            turn = messages[begin:stop]
            view += (valid := repair(turn))
            repaired |= valid is not turn
            indexes.append(len(view))
    stripped = view if view is messages else without_thinking(view)
    totals = list(accumulate(meter.messages(stripped), initial=offset))
    return Segment(
        old.view[:index] + stripped,
        old.positions[:-2] + [position + bound for bound in bounds],
        old.indexes[:-2] + [index + i for i in indexes],
        old.offsets[:-2] + [int(totals[i]) for i in indexes],
        old.repaired or repaired,
        old.stripped or stripped is not view,
    )


def _turn_starts(messages: list[BaseMessage]) -> Iterator[int]:
    return (i for i, message in enumerate(messages) if message.type != "ai" and opens_turn(message))


def _is_plain(messages: list[Any]) -> bool:
    return all(
        type(m.content) is str
        and (m.type == "human" or (m.type == "ai" and not (m.tool_calls or m.invalid_tool_calls)))
        for m in messages
    )
