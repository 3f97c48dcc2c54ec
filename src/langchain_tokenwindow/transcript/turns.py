"""The shape of a conversation: where turns begin."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.transcript.messages import role


def opens_turn(message: BaseMessage) -> bool:
    """Whether a message is the user's own, and not tool results sent in the user's role."""
    return role(message) == "user" and not inline_results(message)


def leading_system(messages: Sequence[BaseMessage]) -> int:
    """How many system messages the sequence opens with."""
    count = 0
    while count < len(messages) and role(messages[count]) == "system":
        count += 1
    return count


def last_question(messages: Sequence[BaseMessage]) -> int | None:
    return next((i for i in reversed(range(len(messages))) if opens_turn(messages[i])), None)


def last_turn(messages: Sequence[BaseMessage]) -> int:
    """Where the last turn begins. System messages just before its question belong to it."""
    start = last_question(messages) or 0
    while start and role(messages[start - 1]) == "system":
        start -= 1
    return max(start, leading_system(messages))


def inline_results(message: BaseMessage) -> list[str]:
    if isinstance(message.content, str):
        return []
    return [block.get("tool_use_id", "") for block in blocks_of(message, "tool_result")]


def blocks_of(message: BaseMessage, kind: str) -> list[dict[str, Any]]:
    blocks = (block for block in message.content if isinstance(block, dict))
    unwrapped = (
        block["value"] if block.get("type") == "non_standard" else block for block in blocks
    )
    return [block for block in unwrapped if block.get("type") == kind]
