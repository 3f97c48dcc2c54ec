"""What the handler reports."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import MAX_PREC, Context, Decimal
from typing import Any, Literal
from uuid import UUID

Status = Literal["ok", "cached", "cancelled", "failed", "running", "abandoned"]

# An application may have lowered the thread's precision to suit its own money.
EXACT = Context(prec=MAX_PREC)


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """The tokens and cost of any number of calls. Add two with `+`."""

    calls: int = 0
    input_tokens: int = 0
    """The whole prompt, with what was read from or written to the provider's cache."""
    output_tokens: int = 0
    """The whole reply, with its reasoning."""
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    known_cost: Decimal = Decimal(0)
    """US dollars for the calls that have a price."""
    unpriced_calls: int = 0
    estimated: bool = False
    """Some of the tokens were counted here, not reported by the provider."""
    lower_bound: bool = False
    """The provider may have billed tokens that could not be seen, such as hidden reasoning."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> Decimal | None:
        """US dollars, or `None` if any call has no price: a partial sum would pass for the bill."""
        return None if self.unpriced_calls else self.known_cost

    def __add__(self, other: "Usage") -> "Usage":
        if not isinstance(other, Usage):
            return NotImplemented
        return Usage(
            calls=self.calls + other.calls,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_input_tokens=self.cached_input_tokens + other.cached_input_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            known_cost=EXACT.add(self.known_cost, other.known_cost),
            unpriced_calls=self.unpriced_calls + other.unpriced_calls,
            estimated=self.estimated or other.estimated,
            lower_bound=self.lower_bound or other.lower_bound,
        )

    def __str__(self) -> str:
        tokens = f"{self.input_tokens:,} in + {self.output_tokens:,} out tokens, {_dollars(self)}"
        return f"{tokens} ({notes})" if (notes := _notes(self)) else tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class CallUsage(Usage):
    """The usage of one call."""

    calls: int = 1
    run_id: UUID
    model: str
    status: Status
    started: datetime
    summary: bool = False
    """The call wrote a summary for the window."""
    service_tier: str | None = None
    error: str | None = None
    """The class name of the exception that ended the call."""
    tags: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)


def table(rows: Iterable[tuple[str, Usage]]) -> str:
    """Labelled totals in aligned columns."""
    lines = [("model", "calls", "input", "cached", "output", "cost", "")]
    for label, usage in rows:
        counts = (usage.calls, usage.input_tokens, usage.cached_input_tokens, usage.output_tokens)
        calls, sent, cached, received = (f"{count:,}" for count in counts)
        lines.append((label, calls, sent, cached, received, _dollars(usage), _notes(usage)))
    first, *widths, _ = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join((label.ljust(first), *map(str.rjust, cells, widths), notes)).rstrip()
        for label, *cells, notes in lines
    )


def _dollars(usage: Usage) -> str:
    if usage.cost is not None:
        return f"${usage.cost:,.6f}"
    return f"${usage.known_cost:,.6f} + unpriced" if usage.known_cost else "no price"


def _notes(usage: Usage) -> str:
    flags = (("estimated", usage.estimated), ("lower bound", usage.lower_bound))
    return ", ".join(note for note, applies in flags if applies)
