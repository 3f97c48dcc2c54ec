"""What a fit gives back: a report, or an error."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import BaseMessage


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The messages to send, and where the tokens went."""

    messages: list[BaseMessage] = field(repr=False)
    tokens: int
    """The whole request, tools and response schema included."""
    budget: int
    exact: bool
    """False if `tokens` is an estimate."""
    dropped: int = 0
    """How many messages were left out."""
    clipped: int = 0
    """How many messages were shortened."""
    recalled: list[BaseMessage] = field(default_factory=list, repr=False)
    """The evicted messages that are quoted, in conversation order."""
    scores: list[float] = field(default_factory=list, repr=False)
    """The score of each recalled message."""
    summary: str | None = None
    warnings: list[str] = field(default_factory=list)
    """What a strategy could not do, such as reach its model."""
    parts: Mapping[str, int] = field(default_factory=dict, repr=False)
    """Tokens by part of the request. They add up to `tokens`."""

    def __str__(self) -> str:
        total = "total" if self.exact else "total (estimate)"
        lines = [
            _table({**self.parts, total: self.tokens, "budget": self.budget}),
            f"{self.dropped} dropped, {len(self.recalled)} recalled, {self.clipped} clipped",
            *(f"warning: {warning}" for warning in self.warnings),
        ]
        return "\n".join(lines)


class ContextBudgetError(ContextOverflowError):
    """What must be sent intact is over the budget. Nothing was sent."""

    def __init__(self, parts: Mapping[str, int], budget: int, limit: str) -> None:
        self.parts = dict(parts)
        self.tokens = sum(parts.values())
        self.budget = budget
        self._limit = limit
        largest = max(parts, key=self.parts.__getitem__)
        super().__init__(
            f"The request needs {self.tokens} tokens with no history, and the budget is {budget} "
            f"({limit}).\n{_table(parts)}\nShorten the {largest}, or raise the budget."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.parts, self.budget, self._limit)


def _table(rows: Mapping[str, int]) -> str:
    return "\n".join(f"{name:<20}{tokens:>8}" for name, tokens in rows.items())
