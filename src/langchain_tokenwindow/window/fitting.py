"""The fit itself. Every way into the package ends here, so the guarantees are kept in one place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from langchain_tokenwindow.counting import Meter
from langchain_tokenwindow.counting.guess import Guess
from langchain_tokenwindow.quoting import prefixed
from langchain_tokenwindow.strategies.base import Past, Strategy
from langchain_tokenwindow.window.budget import Budget
from langchain_tokenwindow.window.clipping import KEPT_SHARE, Shrinker, Turn
from langchain_tokenwindow.window.conversation import Joined, Scratches
from langchain_tokenwindow.window.ledger import Ledger
from langchain_tokenwindow.window.recalling import StandIn, consult, share_out
from langchain_tokenwindow.window.report import ContextBudgetError, Fit
from langchain_tokenwindow.window.request import Request
from langchain_tokenwindow.window.segments import CACHE_BYTES, Segments
from langchain_tokenwindow.window.turns import (
    last_question,
    leading_system,
    opens_turn,
    repair,
    without_thinking,
)

# The most of the budget that strategies may hold back. Tool rounds need room to grow into.
_HELD_SHARE, _HELD_SHARE_WITH_TOOLS = 0.9, 0.4


@dataclass(frozen=True)
class Policy:
    """A window's choices about what to keep."""

    strategies: Sequence[Strategy]
    cut_to: float
    keep_first: int
    scratches: Scratches = field(default_factory=Scratches)
    segments: Segments = field(default_factory=lambda: Segments(CACHE_BYTES))


class Fitter:
    """Fits one request. All sizes are in the meter's raw tokens until the report is made."""

    def __init__(
        self,
        request: Request,
        meter: Meter,
        budget: Budget,
        policy: Policy,
        make_past: Callable[..., Past],
    ) -> None:
        self._request, self._meter, self._budget, self._policy = request, meter, budget, policy
        self._make_past = make_past
        self._history = history = request.conversation.messages
        self._low, self._end = min(leading_system(history), request.split), request.split
        self._head = [*request.head, *history[: self._low]]
        self._head_tokens = self._cost(self._head)
        self._limit = meter.raw(budget.tokens)
        self._frame = meter.frame(self._head[0] if self._head else None)
        if not self._head and leading_system(request.current):
            self._frame = max(self._frame, meter.frame(request.current[0]))
        self._room = self._limit - self._frame - self._head_tokens
        self._ledger = Ledger(history, self._low, self._end, meter, policy.segments)

        most = _HELD_SHARE_WITH_TOOLS if meter.has_tools else _HELD_SHARE
        wanted = [int(strategy.allowance(self._limit)) for strategy in policy.strategies]
        self._held = share_out(wanted, int(self._limit * most))
        # A block is a share of the budget, unless the strategies leave little of it to cut.
        span = min(self._limit, 1.5 * (self._limit - sum(self._held)))
        self._block = max(1, int((1 - policy.cut_to) * span))
        self.raw_tokens = 0

    def fit(self) -> Fit:
        planned, fit = self._plan()
        if planned != self.raw_tokens:  # A message was changed in place since it was cached.
            self._policy.segments.clear()
            self._ledger = Ledger(self._history, self._low, self._end, self._meter)
            _, fit = self._plan()
        return fit

    def _plan(self) -> tuple[int, Fit]:
        given, ledger = self._request.current, self._ledger
        repaired = repair(given, open_ended=self._request.partial)
        current = without_thinking(repaired)
        shrinker = Shrinker(current, self._meter, self._room, self._block)
        if not ledger.fits_whole(self._room - shrinker.whole.tokens):
            return self._cut(shrinker)
        if (ledger.stripped or current is not given) and repaired is given and not ledger.repaired:
            # Signed thinking may stay, so long as nothing at all has to change.
            history, turn = self._history[self._low : self._end], Turn(given, self._cost(given))
            if (tokens := self._cost(history)) + turn.tokens <= self._room:
                return self._report(list(history), tokens, turn)
        return self._report(ledger.view(self._low), ledger.cost(self._low), shrinker.whole)

    def _cut(self, shrinker: Shrinker) -> tuple[int, Fit]:
        ledger, end = self._ledger, self._end
        first_turns, first, turn = self._first_turns_and_current(shrinker)
        if not turn.crowded and ledger.fits_whole(self._room - turn.tokens):
            return self._report(ledger.view(self._low), ledger.cost(self._low), turn)
        first_tokens = self._cost(first)
        room = self._room - first_tokens

        # Settled by the question alone, so that what is recalled holds through the tool rounds.
        free = room - shrinker.question_tokens
        settled = self._or_previous_turn(ledger.cut(free - sum(self._held), self._block), free)
        settled = max(settled, first_turns.stop)
        allowances = share_out(self._held, free - ledger.cost(settled))
        start = ledger.cut(room - turn.tokens - sum(allowances), self._block)
        start = max(start, settled) if turn.tokens > shrinker.question_tokens else settled
        start = end if turn.crowded else start
        stand_in = self._consult(start, settled, allowances, first_turns)

        if start == end:
            quoted = self._quote(stand_in, [], turn.messages)[2]
            spare = room - sum(quoted.values())
            if turn.tokens > spare:
                least = shrinker.question_tokens + room // KEPT_SHARE
                turn = min(turn, shrinker.within(max(spare, least)), key=lambda view: view.tokens)
            elif not turn.crowded:
                start = max(self._or_previous_turn(end, spare - turn.tokens), settled)

        recent, recent_tokens = ledger.view(start), ledger.cost(start)
        while True:
            kept, current, quoted = self._quote(stand_in, recent, turn.messages)
            excess = recent_tokens + turn.tokens + sum(quoted.values()) - room
            if excess <= 0:
                break
            stand_in.give_up(excess, self._meter.text)
        dropped = start - self._low - len(first_turns) + turn.dropped
        turn = Turn(current, turn.tokens, dropped, turn.clipped)
        return self._report([*first, *kept], first_tokens + recent_tokens, turn, stand_in, quoted)

    def _first_turns_and_current(self, shrinker: Shrinker) -> tuple[range, list[BaseMessage], Turn]:
        """As many of the `keep_first` turns as leave room for the current one, and its view."""
        positions = range(self._low, self._end if self._policy.keep_first else self._low)
        starts = (i for i in positions if opens_turn(self._history[i]))
        bounds = [*islice(starts, self._policy.keep_first + 1), self._end]
        for stop in reversed(bounds[1 : self._policy.keep_first + 1]):
            first = Ledger(self._history, bounds[0], stop, self._meter)
            room = self._room - first.cost(bounds[0])
            if (turn := shrinker.within(room)).tokens <= room:
                return range(bounds[0], stop), first.view(bounds[0]), turn
        turn = shrinker.within(self._room)
        if turn.tokens > self._room:
            parts = {
                "system prompt": self._head_tokens,
                "question": shrinker.question_tokens,
                "newest tool round": turn.tokens - shrinker.question_tokens,
            }
            billed = self._billed(parts, self._frame)
            raise ContextBudgetError(billed, self._budget.tokens, self._budget.source)
        return range(self._low, self._low), [], turn

    def _or_previous_turn(self, start: int, free: int) -> int:
        """A follow-up means nothing without the turn before it, so that outranks the strategies."""
        previous = self._ledger.previous_turn()
        most = min(free, max(self._limit // 2, free - sum(self._held)))
        return previous if start > previous and self._ledger.cost(previous) <= most else start

    def _consult(self, start: int, settled: int, allowances: list[int], shown: range) -> StandIn:
        request, conversation = self._request, self._request.conversation
        asked = last_question(request.current)
        question = request.question or (None if asked is None else request.current[asked])
        if question is None or start == self._low or not any(self._held):
            return StandIn()
        saved = start <= conversation.saved
        past = self._make_past(
            evicted=Joined(self._history, start),
            recent=self._history[start : self._end],
            question=question,
            settled=settled,
            budget=self._limit,
            notes=conversation.notes if saved else None,
            state=conversation.state,
        )
        policy, name = self._policy, conversation.name if saved else ""
        return consult(policy.strategies, allowances, past, policy.scratches, name, shown)

    def _quote(
        self, stand_in: StandIn, recent: list[BaseMessage], current: list[BaseMessage]
    ) -> tuple[list[BaseMessage], list[BaseMessage], dict[str, int]]:
        """The recent turns and the current one with the quotations in, and what those add."""
        texts = {"recalled": stand_in.recalled_text(), "summary": stand_in.summary_text()}
        recent, current, added = list(recent), list(current), {}
        asked = last_question(current)
        homes = {"summary": (recent, 0)} if recent else {}
        for part in filter(texts.get, texts):
            added[part] = 0
            if part not in homes and asked is None:
                # With no question to carry them, they get a turn of their own.
                recent += (aside := [HumanMessage(""), AIMessage("Noted.")])
                homes.setdefault("summary", (recent, len(recent) - 2))
                homes[part] = (recent, len(recent) - 2)
                added[part] = self._cost(aside)
            messages, index = homes.get(part) or (current, asked or 0)
            before = messages[index]
            messages[index] = prefixed(before, texts[part])
            added[part] += self._cost([messages[index]]) - self._cost([before])
        return recent, current, added

    def _report(
        self,
        history: list[BaseMessage],
        history_tokens: int,
        turn: Turn,
        stand_in: StandIn | None = None,
        quoted: dict[str, int] | None = None,
    ) -> tuple[int, Fit]:
        """The tokens that were planned for, and the report, which counts the messages afresh."""
        stand_in, quoted = stand_in or StandIn(), quoted or {}
        messages = [*self._head, *history, *turn.messages]
        frame = self._frame if self._head else self._meter.frame(messages[0] if messages else None)
        parts = {
            "system prompt": self._head_tokens,
            "summary": quoted.get("summary", 0),
            "history": history_tokens,
            "recalled": quoted.get("recalled", 0),
            "current turn": turn.tokens,
        }
        counted = frame + self._cost(messages)
        self.raw_tokens = int(counted)
        quotes = stand_in.in_order()
        return frame + sum(parts.values()), Fit(
            messages=messages,
            tokens=self._meter.billed(self.raw_tokens),
            budget=self._budget.tokens,
            exact=self._meter.exact and not isinstance(counted, Guess),
            dropped=turn.dropped,
            clipped=turn.clipped,
            recalled=[quote.message for quote in quotes],
            scores=[quote.score for quote in quotes],
            summary=stand_in.summary or None,
            warnings=stand_in.warnings,
            parts=self._billed(parts, frame),
        )

    def _billed(self, parts: dict[str, int], frame: int) -> dict[str, int]:
        raw = frame + sum(parts.values())
        total = self._meter.billed(raw)
        scaled = {name: tokens * total // raw for name, tokens in parts.items() if tokens}
        rest = "tools and schema" if frame > 8 else "framing"
        return {**scaled, rest: total - sum(scaled.values())}

    def _cost(self, messages: Sequence[BaseMessage]) -> int:
        return sum(self._meter.costs(messages))
