"""How old or oversized text is shown to a model: quoted in the user role, or clipped."""

import re
from collections.abc import Callable, Iterable

from langchain_core.messages import BaseMessage

# Only a bracket that could open one of our own tags is escaped, so other text stays verbatim.
_TAG = re.compile(
    r"<(?=[\s/]{0,64}(?:earlier_summary|earlier_messages|user|assistant|tool|system)\b(?![-@.]))",
    re.IGNORECASE,
)


def quote_summary(summary: str) -> str:
    return f"<earlier_summary>\n{_escape(summary)}\n</earlier_summary>\n\n"


def quote_messages(lines: Iterable[tuple[str, str]]) -> str:
    """Quote (speaker, text) pairs."""
    body = "".join(f"<{speaker}>{_escape(text)}\n" for speaker, text in lines)
    return f"<earlier_messages>\n{body}</earlier_messages>\n\n"


def prefixed(message: BaseMessage, quotation: str) -> BaseMessage:
    """A copy of the message that opens with the quotation."""
    content = message.content
    if isinstance(content, str):
        return message.model_copy(update={"content": quotation + content})
    return message.model_copy(update={"content": [{"type": "text", "text": quotation}, *content]})


def clip_text(text: str, limit: int, count: Callable[[str], int]) -> str:
    """The head and tail of a text within `limit` tokens, or the bare marker if that is longer."""
    clipped, keep = text, len(text)
    while keep and (tokens := count(clipped)) > limit:
        keep = max(0, min(keep - 1, int(keep * limit / tokens * 0.97)))
        head, tail = text[: keep - keep // 3], text[len(text) - keep // 3 :]
        clipped = f"{head}\n[… {len(text) - keep} characters omitted …]\n{tail}"
    return clipped if len(clipped) < len(text) or count(clipped) < count(text) else text


def _escape(text: str) -> str:
    return _TAG.sub("&lt;", text)
