"""Messages that stay in the request though the cut has passed them."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from langchain_core.messages import AIMessage, BaseMessage

from langchain_tokenwindow.counting import RequestCounter
from langchain_tokenwindow.transcript.entries import Transcript, kind_of
from langchain_tokenwindow.transcript.quoting import clip_text, rounds_notice
from langchain_tokenwindow.transcript.repair import repair_messages
from langchain_tokenwindow.window.request import Request

_ANSWER_SHARE = 8  # The answer to a kept request, and kept system messages, get this fraction.


class Pin(NamedTuple):
    """Messages that are sent in place of a span of the transcript."""

    span: range
    messages: list[BaseMessage]
    tokens: int


def first_turns(request: Request, counter: RequestCounter, turns: int, room: int) -> Iterator[Pin]:
    """As many of the first `turns` as fit. One with too much tool work keeps its request alone."""
    transcript, history = request.transcript, request.history
    bounds = [*islice(transcript.find("u", history), turns + 1), history.stop]
    for start, stop in pairwise(bounds[: turns + 1]):
        has_rounds = transcript.first("r", range(start, stop)) is not None
        pin = _whole(transcript, range(start, stop), counter, room // 2 if has_rounds else room)
        if pin is None and has_rounds:
            pin = _request_alone(request, range(start, stop), counter, room // _ANSWER_SHARE)
        if pin is None or pin.tokens > room:
            return
        room -= pin.tokens
        yield pin


def compaction(request: Request, counter: RequestCounter, unit: range) -> Iterator[Pin]:
    """The unit with a provider's own summary of all before it, and the question that it follows."""
    transcript = request.transcript
    if unit.start < request.opening.start:
        before = range(request.history.start, unit.start)
        if (asked := transcript.last("u", before)) is not None:
            yield _pin(range(asked, asked + 1), [transcript[asked]], counter)
    yield _pin(unit, transcript[unit.start : unit.stop], counter)


def system_messages(request: Request, counter: RequestCounter, room: int) -> Iterator[Pin]:
    """The newest different system messages that came with the current turn's rounds."""
    room, seen = room // _ANSWER_SHARE, []
    for position in request.transcript.find("s", request.rounds, backwards=True):
        message = request.transcript[position]
        if message.content not in seen:
            seen.append(message.content)
            pin = _pin(range(position, position + 1), [message], counter)
            if (room := room - pin.tokens) < 0:
                return
            yield pin


def _whole(transcript: Transcript, span: range, counter: RequestCounter, room: int) -> Pin | None:
    # No message is free, so a turn of more messages than tokens need not be read.
    pin = _pin(span, transcript[span.start : span.stop], counter) if len(span) <= room else None
    return pin if pin and pin.tokens <= room else None


def _request_alone(request: Request, turn: range, counter: RequestCounter, room: int) -> Pin:
    """A turn's question, and a reply that says what was left out and how the turn ended."""
    last = request.transcript[turn.stop - 1]
    answer = clip_text(last.text, room, counter.text) if kind_of(last) == "a" else ""
    reply = AIMessage(rounds_notice(turn[1:], request.history_tools) + answer)
    return _pin(turn[:1], [request.transcript[turn.start], reply], counter)


def _pin(span: range, messages: list[BaseMessage], counter: RequestCounter) -> Pin:
    valid = repair_messages(messages, counter.spec)
    return Pin(span, valid, int(sum(counter.messages(valid, earlier=True))))
