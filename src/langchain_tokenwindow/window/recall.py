"""Asking the strategies what stands in for the past, and holding them to their allowances."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import partial
from typing import Any, cast

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.bridge import Steps, in_thread
from langchain_tokenwindow.strategies.base import BuiltinStrategy, Log, Past, Recall, Strategy
from langchain_tokenwindow.strategies.digest.strategy import Digest
from langchain_tokenwindow.strategies.quotes import Quoted, admit, in_order
from langchain_tokenwindow.transcript.messages import copy_message
from langchain_tokenwindow.transcript.quoting import (
    clip_text,
    escape,
    quote_facts,
    quote_messages,
    quote_summary,
    quote_tool_work,
)
from langchain_tokenwindow.transcript.times import created_at
from langchain_tokenwindow.transcript.transcript import Memo, Messages
from langchain_tokenwindow.window.budget import capacity
from langchain_tokenwindow.window.choice import Choice
from langchain_tokenwindow.window.plan import widened
from langchain_tokenwindow.window.request import Call

_TEXTS = {"facts": quote_facts, "summary": quote_summary, "tool_work": quote_tool_work}


@dataclass
class Recalled:
    """What the strategies gave, together and within their allowances. See `Recall`."""

    facts: str = ""
    summary: str = ""
    tool_work: str = ""
    log: Log = Log()  # noqa: RUF009 (frozen)
    requests: list[Quoted] = field(default_factory=list)
    quotes: list[Quoted] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    today: date | None = None
    tokens: int = 0
    """About how much of the allowances was spent."""

    def take(self, answer: Recall, past: Past) -> None:
        """Let in as much of one strategy's answer as its allowance pays for."""
        left = room = past.allowance + _markup_tokens(past)
        if answer.log:
            self.log = answer.log
            left -= sum(map(past.count, [*answer.log.turns, answer.log.rounds]))
        for name, quote in _TEXTS.items():
            text, tokens = _within(getattr(answer, name), left, quote(""), past)
            setattr(self, name, "\n\n".join(filter(None, (getattr(self, name), text))))
            left -= tokens
        for given, kept in ((answer.requests, self.requests), (answer.quotes, self.quotes)):
            if given:
                admitted, tokens = admit(past, given, left, [*self.requests, *self.quotes])
                kept[:], left = in_order([*kept, *admitted]), left - tokens
        self.warnings += filter(None, [answer.warning])
        self.today, self.tokens = past.day(past.now), self.tokens + room - left


def recall(call: Call, choice: Choice) -> Steps[Recalled]:
    """Run each strategy that has an allowance.

    Raises:
        TypeError: If a strategy does not answer with a `Recall`.
    """
    recalled = Recalled()
    with _pasts(call, choice) as pasts:
        for strategy, past in pasts:
            past = replace(past, pinned=recalled.log.shown.union(choice.sent))
            if type(strategy).recall is BuiltinStrategy.recall:
                answer = yield from cast(BuiltinStrategy, strategy).steps(past)
            else:
                answer = yield from in_thread(strategy.recall, _with_copies(past))
            if not isinstance(answer, Recall):
                name, given = type(strategy).__name__, type(answer).__name__
                raise TypeError(f"{name}.recall must return a Recall, not {given}.")
            recalled.take(answer, past)
    return recalled


def with_unspent_room(choice: Choice, recalled: Recalled) -> Choice:
    """The choice with old turns restored, if the strategies have left room that they may have."""
    # With a digest, don't restore old turns: it covers them and would need rewriting.
    if choice.room.compact or recalled.log.turns or recalled.tool_work or recalled.requests:
        return choice
    quoted = [each.quote.position for each in recalled.quotes if each.quote.source is None]
    shown, sizes = max([-1, *quoted, *choice.pins.positions]), choice.sizes
    plan = widened(sizes.history, sizes.rounds, choice.room, choice.plan, recalled.tokens, shown)
    return Choice.of(sizes, choice.room, plan, choice.pins)


def prepare(call: Call, choice: Choice) -> Steps[None]:
    """Let the strategies that work ahead start on the plan for the next cut."""
    with _pasts(call, choice) as pasts:
        for strategy, past in pasts:
            if isinstance(strategy, BuiltinStrategy) and strategy.ahead:
                yield from strategy.prepare(past)


@contextmanager
def _pasts(call: Call, choice: Choice) -> Iterator[list[tuple[Strategy, Past]]]:
    """Each strategy that has an allowance, with what it may look at. Memos go back afterwards."""
    request, options, transcript = call.request, call.options, call.request.transcript
    if request.question is None:
        yield []
        return
    plan, sizes = choice.plan, choice.sizes
    cut, asked_at = max(plan.cut, request.history.start), request.opening.start
    memos: dict[tuple[Hashable, int], Memo] = {}

    def memo(own: Hashable, name: Hashable | None) -> Memo:
        # A strategy's own memo may hold anything, so only the same whole history may find it.
        key = (own, max(cut, asked_at)) if name is None else (name, cut)
        if key not in memos:
            memos[key] = transcript.take_memo(*key)
        return memos[key]

    oldest = next((unit for unit in (*sizes.history, *sizes.rounds) if unit.start >= cut), None)
    past = Past(
        evicted=Messages(cut, transcript.read),
        recent=transcript[cut:asked_at],
        latest=transcript[cut : oldest.stop] if oldest else [],
        question=request.question,
        asked_at=asked_at,
        settled=max(plan.settled, request.history.start),
        pinned=choice.sent,
        allowance=0,
        budget=sizes.ruler.budget,
        count=call.counter.text,
        notes=transcript.notes,
        state=request.state,
        model=options.chat_model or call.model,
        capacity=partial(capacity, options),
        config=call.config,
        now=created_at(request.question) or datetime.now(UTC),
        timezone=call.timezone,
        store=request.store,
        session_id=request.session_id,
        owner=request.owner,
        history_tools=request.history_tools,
        focus=call.compact if isinstance(call.compact, str) else None,
        summarized=any(getattr(each, "summarizes", False) for each in options.strategies),
        transcript=transcript,
        _memo=partial(memo, None),
    )
    pasts = [
        (strategy, replace(past, allowance=allowance, _memo=partial(memo, (options.id, index))))
        for index, strategy in enumerate(options.strategies)
        if (allowance := plan.allowances[index] - _markup_tokens(past)) > 0
    ]
    try:
        # The digest goes first, so that the others need not repeat what it shows.
        yield sorted(pasts, key=lambda pair: not isinstance(pair[0], Digest))
    finally:
        for (owner, length), value in memos.copy().items():
            transcript.keep_memo(owner, length, value)


def _markup_tokens(past: Past) -> int:
    """The tokens of the tags around an answer, which a strategy's allowance leaves out."""
    return max(past.count(quote_messages(())), past.count(quote_summary(""))) + 1


def _within(text: str | None, room: int, tags: str, past: Past) -> tuple[str, int]:
    """A text that is clipped to fit the room together with its tags, and the tokens it takes."""

    def count(part: str) -> int:
        return past.count(escape(part)) + past.count(tags) + 1

    short = clip_text(text, room, count) if text else ""
    return (short, count(short)) if short and count(short) <= room else ("", 0)


def _with_copies(past: Past) -> Past:
    """A `Past` whose messages a user's code can change without harm to later turns."""
    if past.transcript.name is None:
        return past

    def copying(messages: Sequence[BaseMessage]) -> Messages:
        return Messages(len(messages), lambda i, j: list(map(copy_message, messages[i:j])))

    copies: dict[str, Any] = {n: copying(getattr(past, n)) for n in ("evicted", "recent", "latest")}
    return replace(past, question=copy_message(past.question), **copies)
