"""Finding the reasoning that a message carries back to the model, in any provider's form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from langchain_tokenwindow.counting.content import Item, split_content

_BLOCKS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_TEXT_KEYS = ("thinking", "reasoning", "text", "summary")
_SIGNATURE_KEYS = ("signature", "thought_signature", "data", "redacted_content", "redactedContent")


class Reasoning(NamedTuple):
    """The reasoning in one message."""

    text: str
    """What can be read, which may be only a summary."""
    signed: int
    """The length of its signatures. They hold the whole reasoning, encrypted."""


def is_reasoning(block: Item) -> bool:
    """Return whether a content block is the model's reasoning."""
    return block.get("type") in _BLOCKS or "reasoningContent" in block


def reasoning_in(item: Item, blocks: list[Item]) -> Reasoning:
    """Return the reasoning among a message's blocks or, failing that, beside its content."""
    # Clients that keep it in both places send it once.
    holders = [_unwrapped(block) for block in blocks if is_reasoning(block)]
    holders = holders or [d for d in item.get("reasoning_details") or () if isinstance(d, Mapping)]
    beside = item.get("reasoning_content") or item.get("reasoning") or item.get("thinking")
    texts = [split_content(holder.get(key))[0] for holder in holders for key in _TEXT_KEYS]
    signatures = [
        inner.get(key)
        for holder in holders
        for inner in (holder, holder.get("extras"))
        if isinstance(inner, Mapping)
        for key in _SIGNATURE_KEYS
    ]
    return Reasoning(
        "".join(texts) or (beside if isinstance(beside, str) else ""),
        sum(len(signature) for signature in signatures if isinstance(signature, str | bytes)),
    )


def _unwrapped(block: Item) -> Item:
    """Bedrock nests the text and the signature one or two levels down."""
    inner: Any = block
    for key in ("reasoning_content", "reasoningContent", "reasoningText"):
        inner = inner[key] if isinstance(inner.get(key), Mapping) else inner
    unwrapped: Item = inner
    return unwrapped
