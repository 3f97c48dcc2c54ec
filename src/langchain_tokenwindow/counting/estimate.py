"""Turning raw counts into expected bills, for models whose tokenizer or rules are not known."""

import math
from collections import deque
from threading import RLock

from langchain_tokenwindow.counting.guess import doubt

_SCALE_STEP = 5
_OFFSET_STEP = 16
_TELLING = 100
"""A shorter request says more about the chat template than about the tokenizer."""


class Estimate:
    """A line, `percent` of the raw count plus `offset`, that stays above every recent bill."""

    def __init__(self, scale: float) -> None:
        self._prior = round(100 * scale)
        self.line = self._prior, 0
        self._seen: deque[tuple[int, int, int]] = deque(maxlen=64)
        self._lock = RLock()  # The garbage collector may close a stream, and so re-enter.

    def scaled(self, raw: int) -> int:
        """The bill for a part of a request or for a reply, which bear no offset."""
        return -(-int(raw) * self.line[0] // 100)

    def billed(self, raw: int) -> int:
        percent, offset = self.line
        return -(-int(raw) * percent // 100) + offset

    def raw(self, billed: int) -> int:
        percent, offset = self.line
        return (int(billed) - offset) * 100 // percent

    def observe(self, counted: int, reported: int) -> None:
        # Far too much is the work of a tool on the server; far too little is a server that cut
        # the prompt or left its cache out. Neither says anything about the tokenizer.
        if not counted / 4 <= reported <= 4 * counted + 1_000:
            return
        with self._lock:
            self._seen.append((int(counted), counted - doubt(counted), reported))
            (percent, offset), (was_percent, was_offset) = self._fit(), self.line
            # Rise at once, but do not come down for a single step.
            if (
                any(self.billed(raw) < bill for raw, _, bill in self._seen)
                or was_percent - percent > _SCALE_STEP
                or was_offset - offset > _OFFSET_STEP
            ):
                self.line = percent, offset

    def _fit(self) -> tuple[int, int]:
        # The longest requests are the ones that resemble a full window. A high guess must not
        # pass for a cheap tokenizer, so the ratio falls only as far as the sure part shows.
        longest = max(sure for _, sure, _ in self._seen)
        ratios = [
            max(100 * bill / raw, min(100 * bill / sure, self._prior))
            for raw, sure, bill in self._seen
            if sure >= max(_TELLING, longest / 2)
        ]
        # Never below the raw count: the next message may be in a dearer language.
        percent = max(100, _round_up(max(ratios, default=self._prior), _SCALE_STEP))
        short = max(bill - raw * percent / 100 for raw, _, bill in self._seen)
        return percent, _round_up(max(0, short), _OFFSET_STEP)


def _round_up(value: float, step: int) -> int:
    return math.ceil(value / step - 1e-9) * step
