"""The note that stands in for evicted tool work."""

from langchain_tokenwindow.strategies.base import Past
from langchain_tokenwindow.transcript.entries import kind_of
from langchain_tokenwindow.transcript.messages import plain_text
from langchain_tokenwindow.transcript.quoting import escape, quote_tool_work


def digest_of(past: Past, start: int, tokens: int) -> str:
    """The note on the tool work in `past.evicted[start:]`, within `tokens`, tags included."""
    lines: list[str] = []
    tokens -= past.count(quote_tool_work("")) + 1
    for at in reversed(range(max(start, len(past.evicted) - 1000), len(past.evicted))):
        if (kind := kind_of(message := past.evicted[at])) in "cr":
            text = " ".join(plain_text(message)[:160].split())
            line = f"#{at} {text}" if kind == "c" else f"#{at} returned: {text}"
            if (tokens := tokens - past.count(escape(line)) - 1) < 0:
                break
            lines.append(line)
    return "\n".join(reversed(lines))
