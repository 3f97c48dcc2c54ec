"""How many tokens a request to one model may take, and how a refusal lowers that."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.counting.anchor import Anchor
from langchain_tokenwindow.counting.overflow import Overflow
from langchain_tokenwindow.counting.request import RequestCounter
from langchain_tokenwindow.models.chains import Step, UnchosenModel, chat_model
from langchain_tokenwindow.transcript.messages import is_reply
from langchain_tokenwindow.transcript.receipt import CEILING_SECONDS, Learned
from langchain_tokenwindow.window.landmarks import Landmarks
from langchain_tokenwindow.window.options import Options
from langchain_tokenwindow.window.report import ContextBudgetError
from langchain_tokenwindow.window.request import Call

_RESERVE_STEP = 256  # The budget moves in steps, since each move may shift the cut.
_SAMPLE_CHARACTERS = 8  # For each token of the budget, when a huge question is counted in part.
_UNSEEN_SHARE = 8  # A partial request leaves this fraction of a model's room for the rest.


class Limit(NamedTuple):
    """One bound on a request, in billed tokens."""

    tokens: int
    source: str
    """What set it, in the words of an error message."""


@dataclass(frozen=True, kw_only=True)
class Budget:
    """All the bounds on one request.

    Attributes:
        counter: Counts for the model that is called.
        options: The window's options.
        learned: What this conversation's refusals have shown.
        anchor: What this conversation's last bill has shown.
        unbilled: The tokens of the request that no bill has covered, or `None` for all.
        partial: True if more will be added to the request out of sight.
        price_step: The size above which the model's price rises, if the request is to stay below.
        longest_reply: Gives the conversation's longest reply. It is asked only if that matters.
    """

    counter: RequestCounter
    options: Options
    learned: Learned = Learned()  # noqa: RUF009 (frozen)
    anchor: Anchor = Anchor()  # noqa: RUF009 (frozen)
    unbilled: int | None = None
    partial: bool = False
    price_step: int | None = None
    longest_reply: Callable[[], int] = lambda: 0

    @cached_property
    def limit(self) -> Limit:
        """The least of all the bounds.

        Raises:
            ValueError: If no bound is known, or the provider holds the history.
        """
        if self.counter.server_side_history:
            raise ValueError(
                "This model keeps the history on the provider's side (use_previous_response_id), "
                "where trimming has no effect. Turn that off to use a TokenWindow."
            )
        limits = [Limit(own, "max_input_tokens")] if (own := self.options.max_input_tokens) else []
        for most, source in self._model_limits:
            unbilled = most if self.unbilled is None else self.unbilled
            margin = self.anchor.margin(most, exact=self.counter.exact, unbilled=unbilled)
            limits.append(Limit(max(most - margin, 0), source))
        if ceiling := self.learned.ceiling:
            limits.append(Limit(self.anchor.expected(ceiling), "after the provider's refusal"))
        if not limits:
            raise ValueError(
                f"The context window of {self.counter.spec.name or 'this model'} is not known. "
                "Pass context_window= (or max_input_tokens=) to TokenWindow."
            )
        return min(limits, key=lambda limit: limit.tokens)

    @cached_property
    def nominal(self) -> int:
        """The budget without the margin and the anchor, which move from turn to turn.

        Blocks and allowances are shares of this, so that they hold still.
        """
        of_model = (limit.tokens for limit in self._model_limits)
        return least(self.options.max_input_tokens, self.learned.ceiling, *of_model) or 0

    @property
    def most(self) -> int:
        """The largest offline count to send.

        If a bill shows that the count runs low, this is less than `limit`. It is never more, as
        the bill may be forged.
        """
        return min(self.anchor.most(self.limit.tokens), self.limit.tokens)

    @property
    def hard_limit(self) -> Limit:
        """The bound past which a request raises an error.

        It leaves out a ceiling that was inferred from a refusal, the last bill and the price step.
        Those make the window evict history, but they never refuse a question.
        """
        learned = replace(self.learned, ceiling=0)
        return replace(self, learned=learned, price_step=None, anchor=Anchor()).limit

    def after(self, overflow: Overflow, sent: int) -> Learned:
        """What is known once a request that was counted as `sent` tokens has been refused."""
        learned, limit, count = self.learned, overflow.limit, overflow.count
        if limit and not count and overflow.excess:
            count = limit + overflow.excess
        if limit and overflow.kind == "input":
            learned = replace(learned, input_cap=limit)
        elif limit:
            learned = replace(learned, window=limit)
        stated = replace(self, learned=learned).limit.tokens if limit else None
        expected = self.anchor.expected(sent)
        if limit and stated and count and count > expected:
            # The provider counted more than we did, by a proportion or by a fixed overhead. Allow
            # for the worse of the two.
            scaled = stated * sent // count
            shifted = stated - int((count - sent) * min(1, 2 * limit / sent))
            ceiling = min(max(min(scaled, shifted), scaled // 2), sent - 1)
        elif stated is not None and stated < expected:
            if count or self.counter.exact:
                return learned  # The stated limit explains the refusal.
            # It states a limit but no count, and our estimate may be low too, so stay well below.
            ceiling = int(self.anchor.most(stated) * 0.7)
        elif overflow.excess and overflow.excess < sent:
            # It says only how far over the request was.
            ceiling = int((sent - overflow.excess) * 0.8)
        else:
            ceiling = sent // 2  # It gives no figure that explains the refusal.
        return replace(learned, ceiling=max(ceiling, 1), until=int(time.time()) + CEILING_SECONDS)

    @cached_property
    def _model_limits(self) -> list[Limit]:
        known, limits = self.counter.spec.limits, []
        if cap := least(known.input_cap, self.learned.input_cap):
            limits.append(Limit(cap, f"the model's input cap of {cap}"))
        if self.price_step:
            limits.append(Limit(self.price_step, "the size above which the model's price rises"))
        if window := least(self.options.context_window or known.window, self.learned.window):
            reserve = self._reserve(window)
            source = f"a context window of {window}, less a margin and reserve={reserve}"
            limits.append(Limit(max(window - reserve, 0), f"{source} for the reply"))
        if self.partial:
            return [Limit(tokens - tokens // _UNSEEN_SHARE, source) for tokens, source in limits]
        return limits

    def _reserve(self, window: int) -> int:
        """The room to leave for the reply."""
        if self.options.reserve is not None:
            return self.options.reserve
        if self.counter.max_output:
            return self.counter.max_output
        floor = min(max(window // 16, 512), 4096, window // 4)
        # No reserve is over half the window, so under a lower cap the longest reply cannot matter.
        if (self.options.max_input_tokens or window) <= window // 3:
            return floor
        longest = -(-self.longest_reply() // _RESERVE_STEP) * _RESERVE_STEP
        if longest <= max(floor, _RESERVE_STEP):
            return floor
        return min(longest, self.counter.spec.limits.output_cap or longest, window // 2)


def budget_for(call: Call, landmarks: Landmarks) -> Budget:
    """The bounds on a request, with all that its conversation has taught.

    Raises:
        ContextBudgetError: If the question is so long that counting all of it would be a waste.
    """
    request, counter, last = call.request, call.counter, landmarks.last
    budget = Budget(
        counter=counter,
        options=call.options,
        learned=(call.learned or (last.receipt.learned if last else Learned())).current(),
        partial=request.partial,
        longest_reply=lambda: landmarks.longest_reply[0],
    )
    opening = request.transcript[request.opening.start : request.opening.stop]
    length = _SAMPLE_CHARACTERS * max(budget.nominal, 4096)
    for text in [message.text for message in opening if len(message.text) > 2 * length]:
        if (sample := counter.text(text[:length])) > budget.hard_limit.tokens:
            raise ContextBudgetError({"question": sample * len(text) // length}, *budget.hard_limit)

    step = request.can_look_up and not call.options.max_input_tokens and counter.spec.price_step
    if step and counter.size([*request.head, *opening]).tokens < step * 3 // 4:
        budget = replace(budget, price_step=step)
    if not last or counter.exact:
        return budget
    receipt, head = last.receipt, counter.size(request.head).tokens
    # A bill for a new file gives that file's size (`Ruler.billed`), and says nothing about text.
    before = (request.transcript[at] for at in reversed(range(last.position)))
    if receipt.doubt and counter.size([*takewhile(lambda m: not is_reply(m), before)]).guessed:
        receipt = replace(receipt, counted=0)
    anchor = Anchor.after(last.reply, receipt)
    unbilled = counter.size(request.transcript[last.position :]).tokens
    unbilled += receipt.parts.get("recalled", 0) + (0 if receipt.head == head else head)
    return replace(budget, anchor=anchor, unbilled=unbilled)


def check_budget(options: Options, model: Step | None) -> None:
    """Raise `ValueError` now if no request to a model could ever be fitted."""
    if isinstance(model or options.chat_model, UnchosenModel):
        return
    counter, options = options.for_call(model, {})
    if (limit := Budget(counter=counter, options=options).limit).tokens <= 0:
        raise ValueError(
            f"No room is left for input: {limit.source}. Lower the model's max_tokens or "
            "reserve=, or raise context_window=."
        )


def capacity(options: Options, model: Step) -> int:
    """The input tokens that a model can take, or `max_input_tokens` if that is not known."""
    counter, options = options.for_call(chat_model(model), {})
    if options.context_window or counter.spec.limits.window or counter.spec.limits.input_cap:
        options = replace(options, max_input_tokens=None)
    return Budget(counter=counter, options=options).limit.tokens


def least(*limits: int | None) -> int | None:
    """The lowest of the limits that are known."""
    return min(filter(None, limits), default=None)
