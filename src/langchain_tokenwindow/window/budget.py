"""How many tokens a request to one model may take."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from langchain_tokenwindow.counting import Overflow, RequestCounter, TokenCounter, margin

_RESERVE_STEP = 256  # The budget moves in steps, since each move may shift the cut.
_GUESS_SECONDS = 3600
REPORTED = "after an overflow that the provider reported"


@dataclass(frozen=True)
class Budget:
    tokens: int
    """As billed."""
    source: str
    """Which limit set it, in the words of an error message."""


@dataclass(kw_only=True)
class Target:
    """A model that requests are fitted for: its counter, its limits and what its errors taught."""

    counter: TokenCounter
    max_input_tokens: int | None
    context_window: int | None
    reserve: int | None
    _stated_window: int | None = None
    _ceiling: int = 0
    _ceiling_until: float = 0.0

    def check(self) -> None:
        """Fail now if no request could ever be fitted."""
        budget = self.budget(self.counter.for_call())
        if budget.tokens <= 0:
            raise ValueError(
                f"No room is left for input: {budget.source}. Lower the model's max_tokens or "
                "reserve=, or raise context_window=."
            )

    def budget(self, meter: RequestCounter, longest_reply: Callable[[], int] = int) -> Budget:
        """The least of all limits. `longest_reply` is asked only if it could matter."""
        if meter.server_side_history:
            raise ValueError(
                "This model keeps the history on the provider's side (use_previous_response_id), "
                "where trimming has no effect. Turn that off to use a TokenWindow."
            )
        own = self.max_input_tokens
        model = self.model_budget(meter, longest_reply, own)
        if model is not None and (own is None or model.tokens < own):
            return model
        if own is None:
            raise ValueError(
                f"The context window of {self.counter.model_name or 'this model'} is not known. "
                "Pass context_window= (or max_input_tokens=) to TokenWindow."
            )
        return Budget(own, "max_input_tokens")

    def model_budget(
        self,
        meter: RequestCounter,
        longest_reply: Callable[[], int] = int,
        enough: int | None = None,
    ) -> Budget | None:
        """The least of the model's own limits. Above `enough`, any figure above it will do."""

        def less_margin(tokens: int) -> int:
            return max(0, tokens - margin(max(tokens, 0), meter.exact))

        options = []
        if cap := meter.spec.limits.input_cap:
            options.append(Budget(less_margin(cap), f"the model's input cap of {cap}"))
        if window := self._window(meter):
            if enough is not None and enough <= less_margin(window - window // 2):
                longest_reply = int  # It cannot matter, and finding it reads the whole history.
            reserve = self._reserve(meter, window, longest_reply)
            source = (
                f"a context window of {window}, less a margin and reserve={reserve} for the reply"
            )
            options.append(Budget(less_margin(window - reserve), source))
        if monotonic() < self._ceiling_until:
            options.append(Budget((self._ceiling), REPORTED))
        return min(options, key=lambda option: option.tokens, default=None)

    def correct(self, meter: RequestCounter, overflow: Overflow, sent: int) -> int | None:
        """Take the limit from the refusal of a request that was counted as `sent` raw tokens.

        Returns how many raw tokens to try instead, unless that limit explains the refusal.
        """
        limit, count = overflow.limit, overflow.count
        if limit and not count and overflow.excess:
            count = limit + overflow.excess
        self._stated_window = limit or self._stated_window
        stated = self.model_budget(meter) if limit else None
        if limit and stated and count and count > (sent):
            # The miscount may be a proportion or a fixed overhead: allow for the worse.
            scaled = stated.tokens * sent // count
            shifted = stated.tokens - int((count - sent) * min(1, 2 * limit / sent))
            return min(max(min(scaled, shifted), scaled // 2), sent - 1)
        if stated and stated.tokens < (sent) and (count or meter.exact):
            return None
        if stated and stated.tokens < sent:
            return int(stated.tokens * 0.7)
        if overflow.excess and overflow.excess < sent:
            return int((sent - overflow.excess) * 0.8)
        return sent // 2

    def remember(self, ceiling: int) -> None:
        """Keep to a ceiling that worked. It may be down to one odd request, so it lapses."""
        self._ceiling, self._ceiling_until = ceiling, monotonic() + _GUESS_SECONDS

    def _window(self, meter: RequestCounter) -> int | None:
        window = self.context_window or meter.spec.limits.window
        return min(filter(None, (window, self._stated_window)), default=None)

    def _reserve(self, meter: RequestCounter, window: int, longest_reply: Callable[[], int]) -> int:
        if self.reserve is not None:
            return self.reserve
        if meter.max_output:
            return meter.max_output
        floor = min(max(window // 16, 512), 4096, window // 4)
        longest = -(-longest_reply() // _RESERVE_STEP) * _RESERVE_STEP
        if longest <= max(floor, _RESERVE_STEP):
            return floor
        return min(longest, meter.spec.limits.output_cap or longest, window // 2)
