"""Correcting an offline count by what the same conversation was last billed.

The last bill gives the size of everything that was sent then, so only what has changed since has
to be estimated. Nothing here is shared: an anchor is a pure function of one reply and its receipt.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.messages import AIMessage

from langchain_tokenwindow.transcript.blocks import CALL_ID_KEYS, type_of
from langchain_tokenwindow.transcript.receipt import Bills, Receipt
from langchain_tokenwindow.transcript.reported import as_count, as_mapping
from langchain_tokenwindow.transcript.turns import blocks_of

_MIN_RATIO, _MAX_RATIO = 0.5, 4.0
"""How far a tokenizer can be from the offline count. No correction goes beyond this."""
_MAX_TEMPLATE = 1_500
"""The most that a chat template may add to a request without our knowing."""

_PRIOR_TOKENS = 200
"""Evidence about the rate counts for half when it covers this many tokens."""
_RECENT_TOKENS = 2_000
"""The rate follows about this many of the newest tokens, as a conversation may change language."""

_SERVER_WORK = ("server_tool", "_tool_result", "mcp_", "compaction", "executable_code", "_call")


@dataclass(frozen=True)
class Anchor(Bills):
    """What one conversation's bills say about its offline counts.

    `Anchor()` knows nothing, and expects every request to be billed as it was counted.

    Attributes:
        unchecked: Counted tokens that were sent after `counted`, with no bill that was believed.
    """

    unchecked: int = 0

    @classmethod
    def after(cls, reply: AIMessage, receipt: Receipt) -> "Anchor":
        """Return the anchor for the request that follows a reply.

        The figures may come from a client, so any that makes no sense is ignored.

        Args:
            reply: The conversation's last reply from the same model.
            receipt: The reply's, which has the count and the bill of the request that it answered.
        """
        before, billed = cls._restore(receipt.anchor), request_bill(reply, receipt)
        counted, guessed = receipt.counted, min(receipt.counted, receipt.doubt)
        unchanged = replace(before, unchecked=max(0, counted - before.counted))
        if not billed:
            return unchanged
        # A file that cost less than its guess says nothing about text. The guess stays priced in,
        # or the saving would still be deducted after a cut had removed the file.
        billed = max(billed, min(billed + guessed, before.expected(counted)))
        if not _possible(counted, billed):
            return unchanged
        repeated = before.set_aside and before._too_high(*before.set_aside)
        too_high = before._too_high(counted, billed) and not (guessed or repeated)
        if too_high or before._too_low(counted, billed):
            return replace(unchanged, set_aside=(counted, billed))
        return before._moved_to(counted, billed)

    def expected(self, counted: int) -> int:
        """Return the bill to expect for a request with this offline count. It never decreases."""
        if counted < self.counted:
            # After a cut the template is still there, and the rest costs what it did on average.
            template = self._template()
            return template + math.ceil((self.billed - template) * counted / self.counted)
        return self.billed + math.ceil((counted - self.counted) * self.rate)

    def most(self, billed: int) -> int:
        """Return the largest offline count whose expected bill is at most `billed`."""
        if billed <= 0 or not self.counted:
            return billed
        counts = range(self.counted + int(billed / _MIN_RATIO) + 1)
        return max(0, bisect_right(counts, billed, key=self.expected) - 1)

    def margin(self, limit: int, *, exact: bool, unbilled: int) -> int:
        """Return the tokens to leave free under a model's own limit, in case the count is short.

        Args:
            limit: The most tokens that the model takes.
            exact: Whether the model's tokenizer and rules are known.
            unbilled: The offline tokens of the new request that no bill has covered yet.
        """
        if exact:
            return 16 + limit // 100
        if not self.counted:
            return 96 + limit // 7
        estimated = min(limit, int(self.rate * (unbilled + self.unchecked)))
        return 32 + limit // 100 + estimated // 7

    @classmethod
    def _restore(cls, bills: Bills) -> "Anchor":
        if not (_MIN_RATIO <= bills.rate <= _MAX_RATIO and _possible(bills.counted, bills.billed)):
            return cls(set_aside=bills.set_aside)
        return replace(cls(**vars(bills)), evidence=min(bills.evidence, _RECENT_TOKENS))

    def _template(self) -> int:
        """The part of the bill that the rate does not explain, once the rate has been measured."""
        unexplained = self.billed - math.ceil(self.counted * self.rate)
        measured = self.evidence >= _PRIOR_TOKENS
        return unexplained if measured and 0 < unexplained <= _MAX_TEMPLATE else 0

    def _too_low(self, counted: int, billed: int) -> bool:
        """Whether the bill lags the request, as when a server cuts it or leaves its cache out."""
        expected = self.expected(counted)
        if not self.counted:
            if billed >= 0.8 * counted - _PRIOR_TOKENS:
                return False
            # A cheap tokenizer makes new text cheap too. After a cut that is free, and past a
            # cache it costs in full.
            was_counted, was_billed = self.set_aside or (counted, billed)
            added = counted - was_counted
            return not _MIN_RATIO * added <= billed - was_billed < 0.85 * added
        if 0.8 * counted <= billed < 0.8 * expected:
            return False  # This bill is an ordinary one, so it is the anchor that was too high.
        if counted < self.counted:
            return billed < 0.7 * expected
        return billed - self.billed < _MIN_RATIO * (counted - self.counted)

    def _too_high(self, counted: int, billed: int) -> bool:
        """Whether the bill rose by more than the added text could cost in any tokenizer."""
        added = max(0, counted - self.counted)
        kept = self.expected(counted - added)
        return bool(self.counted) and billed > 1.25 * kept + _MAX_RATIO * added + 100

    def _moved_to(self, counted: int, billed: int) -> "Anchor":
        """Anchor on a new bill, and learn the rate from the step between the two."""
        added = counted - self.counted
        step = (billed - self.billed) / added if self.counted and added > 0 else None
        if step is not None and _MIN_RATIO <= step <= _MAX_RATIO:
            weight = added / (added + self.evidence + _PRIOR_TOKENS / 4)
            rate = self.rate + weight * (step - self.rate)
            evidence = min(_RECENT_TOKENS, self.evidence + added)
        elif self.counted and abs(billed - self.expected(counted)) <= billed / 5:
            rate, evidence = self.rate, self.evidence
        else:
            # One bill cannot tell a template from a dear tokenizer. The longer the request, the
            # likelier it is the tokenizer; and to take that for cheap wrongly risks a refusal.
            prior = _PRIOR_TOKENS if billed > counted else _RECENT_TOKENS
            weight = counted / (counted + prior)
            rate, evidence = 1 + weight * (min(_MAX_RATIO, billed / counted) - 1), 0
        return Anchor(counted, billed, round(rate, 4), evidence)


def _possible(counted: int, billed: int) -> bool:
    return counted > 0 and _MIN_RATIO * counted <= billed <= _MAX_RATIO * counted + _MAX_TEMPLATE


def request_bill(reply: AIMessage, receipt: Receipt) -> int:
    """Return the billed size of the request that a reply answered, or 0 if its usage cannot say.

    It cannot where the bill includes the server's own work, or leaves cached tokens out.
    """
    usage: Mapping[str, Any] = reply.usage_metadata or {}
    details = as_mapping(usage.get("input_token_details"))
    cached = as_count(details.get("cache_read")) + as_count(details.get("cache_creation"))
    return 0 if cached > receipt.billed or _includes_server_work(reply) else receipt.billed


def _includes_server_work(reply: AIMessage) -> bool:
    """Whether the provider ran a tool or compacted the history, and so billed several prompts."""
    kinds = map(type_of, blocks_of(reply))
    if any(mark in kind for kind in kinds if kind not in CALL_ID_KEYS for mark in _SERVER_WORK):
        return True
    metadata = reply.response_metadata
    usage = as_mapping(metadata.get("usage") or metadata.get("token_usage"))
    return bool(
        any(as_mapping(usage.get("server_tool_use")).values())
        or metadata.get("grounding_metadata")
        or reply.additional_kwargs.get("tool_outputs")
        or reply.additional_kwargs.get("executed_tools")
    )
