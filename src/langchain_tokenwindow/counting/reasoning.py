"""Finding the reasoning that a message carries back to the model, in any provider's form."""

from typing import NamedTuple

from langchain_tokenwindow.counting.content import Item, split_content
from langchain_tokenwindow.transcript.blocks import is_thinking, signature_of

_TEXT_KEYS = ("thinking", "reasoning", "text", "summary")


class Reasoning(NamedTuple):
    """The reasoning in one message."""

    text: str
    """What can be read, which may be only a summary."""
    signed: int
    """The length of its signatures. They hold the whole reasoning, encrypted."""


def reasoning_in(item: Item, blocks: list[Item]) -> Reasoning:
    """Return the reasoning among a message's blocks or, failing that, beside its content."""
    # Clients that keep it in both places send it once.
    holders = [_innermost(block) for block in blocks if is_thinking(block)]
    holders = holders or [d for d in item.get("reasoning_details") or () if isinstance(d, dict)]
    beside = item.get("reasoning_content") or item.get("reasoning") or item.get("thinking")
    texts = [split_content(holder.get(key))[0] for holder in holders for key in _TEXT_KEYS]
    signatures = map(signature_of, holders)
    return Reasoning(
        "".join(texts) or (beside if isinstance(beside, str) else ""),
        sum(len(signature) for signature in signatures if isinstance(signature, str | bytes)),
    )


def _innermost(block: Item) -> Item:
    """Bedrock nests the text and the signature one or two levels down."""
    for key in ("reasoning_content", "reasoningContent", "reasoningText"):
        block = block[key] if isinstance(block.get(key), dict) else block
    return block
