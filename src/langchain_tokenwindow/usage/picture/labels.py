"""How the timeline writes text, counts and money."""

import html
import re
from decimal import Decimal

from langchain_tokenwindow.usage.picture.calls import DrawnCall
from langchain_tokenwindow.usage.records import Usage

# XML forbids most control characters, and UTF-8 cannot hold half of a surrogate pair.
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def escape(text: str) -> str:
    """Any text, made safe for HTML and SVG."""
    return html.escape(_UNWRITABLE.sub("\ufffd", text))


def dollars(amount: Decimal) -> str:
    """Dollars and cents, with more places where they are needed to show two digits."""
    places = max(2, 1 - amount.adjusted()) if amount else 2
    return f"${amount:,.{places}f}"


def cost(usage: Usage) -> str:
    """A cost, with a mark if the bill may be higher."""
    if usage.unpriced_calls and not usage.known_cost:
        return "no price"
    return ("≥ " if usage.unpriced_calls or usage.lower_bound else "") + dollars(usage.known_cost)


def figures(call: DrawnCall) -> dict[str, str]:
    """A call's figures by name, for its row. One that is not known is empty."""
    receipt, usage = call.receipt, call.usage
    estimated = receipt.tokens and not receipt.exact
    return {
        "Tokens": f"{'≈ ' if estimated else ''}{call.tokens:,}",
        "Budget": _count(receipt.budget),
        "Cached": _count(usage.cached_input_tokens),
        "Output": _count(usage.output_tokens),
        "Cost": cost(usage),
        "So far": cost(call.so_far),
    }


def _count(tokens: int) -> str:
    return f"{tokens:,}" if tokens else ""
