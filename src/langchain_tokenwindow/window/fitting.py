"""The fit itself. Every way into the package ends here, so the guarantees are kept in one place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.counting import RequestCounter
from langchain_tokenwindow.counting.guess import Guess
from langchain_tokenwindow.strategies.base import Past, Strategy
from langchain_tokenwindow.transcript.messages import role
from langchain_tokenwindow.transcript.repair import repair, without_thinking
from langchain_tokenwindow.transcript.turns import (
    last_question,
    leading_system,
    opens_turn,
)
from langchain_tokenwindow.window.budget import Budget
from langchain_tokenwindow.window.clipping import KEPT_SHARE, Shrinker, Turn
from langchain_tokenwindow.window.conversation import Joined
from langchain_tokenwindow.window.ledger import Ledger
from langchain_tokenwindow.window.recalling import StandIn, consult, share_out
from langchain_tokenwindow.window.report import ContextBudgetError, Fit
from langchain_tokenwindow.window.request import Request
from langchain_tokenwindow.window.scratch import Scratches
from langchain_tokenwindow.window.segments import CACHE_BYTES, Segments

# The most of the budget that strategies may hold back. Tool rounds need room to grow into.
_HELD_SHARE, _HELD_SHARE_WITH_TOOLS = 0.9, 0.4
_CACHEABLE = 1024  # No provider caches a shorter prefix.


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
        meter: RequestCounter,
        budget: Budget,
        policy: Policy,
        make_past: Callable[..., Past],
    ) -> None:
        self._request, self._meter, self._budget, self._policy = request, meter, budget, policy
        self._make_past = make_past
        self._history = history = request.conversation.messages
        self._low, self._end = min(leading_system(history), request.split), request.split
        self._head = [*request.head, *(request.system or history[: self._low])]
        self._head_tokens = self._cost(self._head)
        self._limit = budget.tokens
        self._frame = meter.overhead(self._head[0] if self._head else None)
        if not self._head and leading_system(request.current):
            self._frame = max(self._frame, meter.overhead(request.current[0]))
        self._room = self._limit - self._frame - self._head_tokens
        self._ledger = Ledger(history, self._low, self._end, meter, policy.segments)

        most = _HELD_SHARE_WITH_TOOLS if meter.has_tools else _HELD_SHARE
        wanted = [int(strategy.allowance(self._limit)) for strategy in policy.strategies]
        self._held = share_out(wanted, int(self._limit * most))
        # A block is a share of the budget, unless the strategies leave little of it to cut.
        left = self._limit - sum(self._held)
        self._block = max(1, int((1 - policy.cut_to) * min(self._limit, 1.5 * left)))
        # Where that is too little for any cache, a steady cut is not worth an empty window.
        self._gives_back = left < min(_CACHEABLE, self._limit // 2)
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
            whole = list(self._history[self._low : self._end])
            history, turn = Turn(whole, self._cost(whole)), Turn(given, self._cost(given))
            if history.tokens + turn.tokens <= self._room:
                return self._report(history, turn)
        return self._report(self._turns_from(self._low), shrinker.whole)

    def _cut(self, shrinker: Shrinker) -> tuple[int, Fit]:
        ledger, end = self._ledger, self._end
        pinned, first, turn = self._first_turns_and_current(shrinker)
        if not turn.crowded and ledger.fits_whole(self._room - turn.tokens):
            return self._report(self._turns_from(self._low), turn)
        room = self._room - first.tokens

        # Settled by the question alone, so that what is recalled holds through the tool rounds.
        free = room - shrinker.question_tokens
        settled = self._or_previous_turn(ledger.cut(free - sum(self._held), self._block), free)
        settled = max(settled, pinned.stop)
        clipped = self._clipped_previous_turn(free) if pinned.stop < settled == end else None
        allowances = share_out(
            self._held, free - (clipped.tokens if clipped else ledger.cost(settled))
        )
        start = end if turn.crowded else settled
        if turn.tokens > shrinker.question_tokens:
            start = max(start, ledger.cut(room - turn.tokens - sum(allowances), self._block))
        stand_in = self._consult(start, settled, allowances, pinned)

        # With the quotations' real size known, the turn may have to shrink, or history may return.
        spare = 0
        if start == end or self._gives_back:
            spare = room - turn.tokens - stand_in.place([], turn.messages, self._cost).tokens
        if spare < 0:
            most = max(turn.tokens + spare, shrinker.question_tokens + room // KEPT_SHARE)
            turn = min(turn, shrinker.within(most), key=lambda view: view.tokens)
        elif spare and not turn.crowded:
            start = max(self._or_previous_turn(start, spare), settled)
            if self._gives_back:
                start = min(start, self._into_unspent(spare, pinned.stop, stand_in))
        recent = self._turns_from(start)
        if clipped and start == end and clipped.tokens <= spare and not turn.crowded:
            recent = clipped

        while True:
            placed = stand_in.place(recent.messages, turn.messages, self._cost)
            if (excess := recent.tokens + turn.tokens + placed.tokens - room) <= 0:
                break
            stand_in.give_up(excess, self._meter.text)
        history = Turn(
            first.messages + placed.recent,
            first.tokens + recent.tokens,
            recent.dropped - len(pinned),
            recent.clipped,
        )
        return self._report(history, replace(turn, messages=placed.current), stand_in, placed.parts)

    def _turns_from(self, start: int) -> Turn:
        return Turn(self._ledger.view(start), self._ledger.cost(start), start - self._low)

    def _clipped_previous_turn(self, free: int) -> Turn | None:
        """A follow-up needs the turn before it, even one whose tool results do not fit."""
        previous = self._ledger.previous_turn()
        messages = self._ledger.view(previous)
        if not any(role(message) == "tool" for message in messages):
            return None
        room = min(free, self._limit // 3)
        turn = Shrinker(messages, self._meter, room, self._block).within(room)
        turn.dropped += previous - self._low
        return turn if turn.tokens <= room else None

    def _first_turns_and_current(self, shrinker: Shrinker) -> tuple[range, Turn, Turn]:
        """As many of the `keep_first` turns as leave room for the current one, and its view."""
        positions = range(self._low, self._end if self._policy.keep_first else self._low)
        starts = (i for i in positions if opens_turn(self._history[i]))
        bounds = [*islice(starts, self._policy.keep_first + 1), self._end]
        for stop in reversed(bounds[1 : self._policy.keep_first + 1]):
            first = Ledger(self._history, bounds[0], stop, self._meter)
            kept = Turn(first.view(bounds[0]), first.cost(bounds[0]))
            room = self._room - kept.tokens
            if (turn := shrinker.within(room)).tokens <= room:
                return range(bounds[0], stop), kept, turn
        turn = shrinker.within(self._room)
        if turn.tokens > self._room:
            parts = {
                "system prompt": self._head_tokens,
                "question": shrinker.question_tokens,
                "newest tool round": turn.tokens - shrinker.question_tokens,
            }
            billed = self._billed(parts, self._frame)
            raise ContextBudgetError(billed, self._budget.tokens, self._budget.source)
        return range(self._low, self._low), Turn([], 0), turn

    def _or_previous_turn(self, start: int, free: int) -> int:
        """A follow-up means nothing without the turn before it, so that outranks the strategies."""
        previous = self._ledger.previous_turn()
        most = min(free, max(self._limit // 2, free - sum(self._held)))
        return previous if start > previous and self._ledger.cost(previous) <= most else start

    def _into_unspent(self, spare: int, low: int, stand_in: StandIn) -> int:
        """Give recent turns what the strategies left, as far back as the newest quote."""
        block = max(1, int((1 - self._policy.cut_to) * self._limit))
        start = max(self._ledger.cut(spare, block), low)
        newest = max((quote.position for quote in stand_in.quotes), default=-1)
        return self._ledger.turn_after(newest) if newest >= start else start

    def _consult(self, start: int, settled: int, allowances: list[int], pinned: range) -> StandIn:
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
            pinned=pinned,
            budget=self._limit,
            notes=conversation.notes if saved else None,
            state=conversation.state,
        )
        policy, name = self._policy, conversation.name if saved else ""
        return consult(policy.strategies, allowances, past, policy.scratches, name)

    def _report(
        self,
        history: Turn,
        turn: Turn,
        stand_in: StandIn | None = None,
        quoted: dict[str, int] | None = None,
    ) -> tuple[int, Fit]:
        """The tokens that were planned for, and the report, which counts the messages afresh."""
        stand_in, quoted = stand_in or StandIn(), quoted or {}
        messages = [*self._head, *history.messages, *turn.messages]
        frame = (
            self._frame if self._head else self._meter.overhead(messages[0] if messages else None)
        )
        parts = {
            "system prompt": self._head_tokens,
            "summary": quoted.get("summary", 0),
            "history": history.tokens,
            "recalled": quoted.get("recalled", 0),
            "current turn": turn.tokens,
        }
        self.raw_tokens = frame + self._cost(messages)
        quotes = stand_in.in_order()
        return frame + sum(parts.values()), Fit(
            messages=messages,
            tokens=(self.raw_tokens),
            budget=self._budget.tokens,
            exact=self._meter.exact and not isinstance(self.raw_tokens, Guess),
            dropped=history.dropped + turn.dropped,
            clipped=history.clipped + turn.clipped,
            recalled=[quote.message for quote in quotes],
            scores=[quote.score for quote in quotes],
            summary=stand_in.summary or None,
            warnings=stand_in.warnings,
            parts=self._billed(parts, frame),
        )

    def _billed(self, parts: dict[str, int], frame: int) -> dict[str, int]:
        raw = frame + sum(parts.values())
        total = raw
        scaled = {name: tokens * total // raw for name, tokens in parts.items() if tokens}
        rest = "tools and schema" if frame > 8 else "framing"
        return {**scaled, rest: total - sum(scaled.values())}

    def _cost(self, messages: Sequence[BaseMessage]) -> int:
        return sum(self._meter.messages(messages))
