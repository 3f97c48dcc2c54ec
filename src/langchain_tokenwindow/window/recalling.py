"""Asking the strategies what stands in for the evicted past, and holding them to the rules."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from langchain_tokenwindow.strategies.base import QUOTE_TOKENS, Past, Recall, Strategy
from langchain_tokenwindow.transcript.messages import plain_text, role
from langchain_tokenwindow.transcript.quoting import (
    clip_text,
    prefixed,
    quote_messages,
    quote_summary,
)
from langchain_tokenwindow.transcript.turns import last_question
from langchain_tokenwindow.window.scratch import Scratch, Scratches


class Quoted(NamedTuple):
    position: int
    message: BaseMessage
    text: str
    score: float
    tokens: int


class Placed(NamedTuple):
    """The recent turns and the current one with the quotations in, and what each adds."""

    recent: list[BaseMessage]
    current: list[BaseMessage]
    parts: dict[str, int]

    @property
    def tokens(self) -> int:
        return sum(self.parts.values())


@dataclass
class StandIn:
    """What the strategies gave, together."""

    summary: str = ""
    quotes: list[Quoted] = field(default_factory=list)
    """Best first."""
    warnings: list[str] = field(default_factory=list)

    def in_order(self) -> list[Quoted]:
        return sorted(self.quotes, key=lambda quote: quote.position)

    def place(
        self,
        recent: list[BaseMessage],
        current: list[BaseMessage],
        cost: Callable[[list[BaseMessage]], int],
    ) -> Placed:
        """Put the summary in the first user message, and the quotes in the question."""
        placed = Placed(list(recent), list(current), {})

        def put(part: str, text: str, messages: list[BaseMessage], index: int | None) -> None:
            if index is None:  # With no question to carry it, it gets a turn of its own.
                placed.recent.extend(aside := [HumanMessage(text), AIMessage("Noted.")])
                placed.parts[part] = cost(aside)
            else:
                before, messages[index] = messages[index], prefixed(messages[index], text)
                placed.parts[part] = cost([messages[index]]) - cost([before])

        if self.quotes:
            lines = ((role(quote.message), quote.text) for quote in self.in_order())
            put("recalled", quote_messages(lines), placed.current, last_question(current))
        if self.summary:
            home = (placed.recent, 0) if placed.recent else (placed.current, last_question(current))
            put("summary", quote_summary(self.summary), *home)
        return placed

    def give_up(self, tokens: int, count: Callable[[str], int]) -> None:
        """Get smaller by about that much: the worst quotes go first, then some of the summary."""
        if not self.quotes:
            self.summary = _shorten(self.summary, count(self.summary) - tokens, count)
        while self.quotes and tokens > 0:
            tokens -= self.quotes.pop().tokens


def share_out(wanted: Sequence[int], total: int) -> list[int]:
    """Meet the smallest claims in full, and split what is left among the rest."""
    shares = [0] * len(wanted)
    for served, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[index] = max(0, min(wanted[index], total // (len(wanted) - served)))
        total -= shares[index]
    return shares


def consult(
    strategies: Sequence[Strategy],
    allowances: Sequence[int],
    past: Past,
    scratches: Scratches,
    name: str,
) -> StandIn:
    """Run each strategy within its allowance."""
    stand_in = StandIn()
    wrapper = max(past.count(quote_messages(())), past.count(quote_summary(""))) + 1
    with ExitStack() as held:

        @cache
        def scratch() -> Scratch:
            found = scratches.find(name, past.evicted)
            held.enter_context(found.lock)
            held.callback(scratches.resize, found)
            return found

        def memo(index: int) -> dict[str, Any]:
            return scratch().memos[index]

        for index, (strategy, allowance) in enumerate(zip(strategies, allowances, strict=True)):
            own = replace(past, allowance=max(0, allowance - wrapper), memo=partial(memo, index))
            recall = strategy.recall(own)
            if not isinstance(recall, Recall):
                owner, given = type(strategy).__name__, type(recall).__name__
                raise TypeError(f"{owner}.recall must return a Recall, not {given}.")
            _admit(recall, own, stand_in)
    return stand_in


def _admit(recall: Recall, past: Past, stand_in: StandIn) -> None:
    left = past.allowance
    if recall.warning:
        stand_in.warnings.append(recall.warning)
    if recall.summary and (summary := _shorten(recall.summary, left, past.count)):
        stand_in.summary = "\n\n".join(filter(None, (stand_in.summary, summary)))
        left -= past.count(summary)
    taken = {quote.position for quote in stand_in.quotes}
    for quote in recall.quotes:
        position = quote.position
        if not 0 <= position < len(past.evicted):
            raise IndexError(f"Quote position {position} is not among {len(past.evicted)} evicted.")
        if left <= QUOTE_TOKENS:
            break
        message = past.evicted[position]
        if position in taken or position in past.pinned or role(message) == "system":
            continue
        text = plain_text(message) if quote.passage is None else quote.passage
        if text and (tokens := past.count(text) + QUOTE_TOKENS) <= left:
            stand_in.quotes.append(Quoted(position, message, text, quote.score, tokens))
            taken.add(position)
            left -= tokens


def _shorten(summary: str, limit: int, count: Callable[[str], int]) -> str:
    short = clip_text(summary, limit, count)
    return short if count(short) <= limit else ""
