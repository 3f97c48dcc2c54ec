"""What a fit gives back: a report, or an error."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import BaseMessage

from langchain_tokenwindow.window.bar import bar_html


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The messages to send, and where the tokens went.

    It prints as a table, and shows in a notebook as a bar of its parts against the budget.
    """

    messages: list[BaseMessage] = field(repr=False)
    tokens: int
    """The whole request, tools and response schema included."""
    budget: int
    """The most tokens that the request could have had."""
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
    """The summary that is quoted, if any."""
    digest: str | None = field(default=None, repr=False)
    """The log of the evicted messages, and any strategy's notes on evicted tool work."""
    warnings: list[str] = field(default_factory=list)
    """What could not be done as meant, such as a summary whose model failed."""
    parts: Mapping[str, int] = field(default_factory=dict, repr=False)
    """Tokens by part of the request. They add up to `tokens`."""

    def __str__(self) -> str:
        total = "total" if self.exact else "total (estimate)"
        lines = [
            _table({**self.parts, total: self.tokens, "budget": self.budget}),
            self._counts(),
            *(f"warning: {warning}" for warning in self.warnings),
        ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        caption = self._counts() + ("" if self.exact else "; an estimate")
        return bar_html(self.parts, self.budget, caption, self.warnings)

    def _counts(self) -> str:
        return f"{self.dropped} dropped, {len(self.recalled)} recalled, {self.clipped} clipped"


class ContextBudgetError(ContextOverflowError):
    """What must be sent intact is over the budget. Nothing was sent.

    Attributes:
        parts: The tokens of each part of the smallest request that could be made.
        tokens: Their sum.
        budget: The most that could be sent.
        variable: The prompt's variable that is the cause, if one is.
    """

    def __init__(self, parts: Mapping[str, int], budget: int, limit: str) -> None:
        self.parts = dict(parts)
        self.tokens = sum(parts.values())
        self.budget = budget
        self.variable: str | None = None
        self._limit = limit
        super().__init__(str(self))

    def __str__(self) -> str:
        largest = max(self.parts, key=self.parts.__getitem__)
        advice = f"Shorten the {largest}"
        if largest == "pictures and files":
            advice = "Send fewer or smaller pictures and files"
        elif self.variable:
            advice = (
                f"The prompt's variable {self.variable!r} is too long. If it holds retrieved "
                "documents, put window.documents() after the retriever. Otherwise shorten it"
            )
        return (
            f"The request needs {self.tokens} tokens with no history, and the budget is "
            f"{self.budget} ({self._limit}).\n{_table(self.parts)}\n{advice}, or raise the budget."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.parts, self.budget, self._limit), vars(self)


def _table(rows: Mapping[str, int]) -> str:
    return "\n".join(f"{name:<20}{tokens:>8}" for name, tokens in rows.items())
