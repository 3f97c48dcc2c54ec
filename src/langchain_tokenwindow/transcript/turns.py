"""The shape of a conversation: where its turns begin, and what its messages hold."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.transcript.blocks import (
    CALL_ID_KEYS,
    CHANGE_TYPES,
    THINKING_TYPES,
    Block,
    is_compaction,
    unwrap,
)
from langchain_tokenwindow.transcript.messages import is_result, role

_WORDS = ("text", *THINKING_TYPES, *CALL_ID_KEYS)


def only_words(messages: Iterable[BaseMessage]) -> bool:
    """Return True if messages surely hold nothing but text, thinking and calls to the user's tools.

    Most do, and this is far quicker than a search for media or for a provider's own blocks.
    """
    for message in messages:
        if type(content := message.__dict__["content"]) is not str:
            for block in content:
                if isinstance(block, dict) and block.get("type") not in _WORDS:
                    return False
    return True


def opens_turn(message: BaseMessage) -> bool:
    """Return whether the user says something in a message.

    Tool results and changes of the settings can have the user's role too, and do not count.
    """
    if role(message) != "user":
        return False
    return type(message.content) is str or not (inline_results(message) or only_changes(message))


def only_changes(message: BaseMessage) -> bool:
    """Return whether a message does nothing but change the tools or the settings."""
    return 0 < len(blocks_of(message, *CHANGE_TYPES)) == len(message.content)


def has_calls(message: BaseMessage) -> bool:
    """Return whether a message calls tools, in any provider's form."""
    fields = vars(message)
    if fields.get("tool_calls") or fields.get("invalid_tool_calls"):
        return True
    return "function_call" in message.additional_kwargs or bool(blocks_of(message, "tool_use"))


def holds_results(message: BaseMessage) -> bool:
    """Return whether a message answers tool calls, in any provider's form."""
    return role(message) == "tool" or bool(inline_results(message))


def leading_system(messages: Sequence[BaseMessage]) -> int:
    """Return how many system messages the sequence opens with."""
    count = 0
    while count < len(messages) and role(messages[count]) == "system":
        count += 1
    return count


def last_question(messages: Sequence[BaseMessage]) -> int | None:
    """Return the position of the user's last message, or None if there is none."""
    return next((i for i in reversed(range(len(messages))) if opens_turn(messages[i])), None)


def last_turn(messages: Sequence[BaseMessage]) -> int:
    """Return where the last turn begins. System messages just before its question belong to it."""
    start = last_question(messages) or 0
    while start and role(messages[start - 1]) == "system":
        start -= 1
    return max(start, leading_system(messages))


def has_compaction(message: BaseMessage) -> bool:
    """Return whether a message holds a provider's own summary of everything before it.

    Ask this of a repaired message, because a compaction block means nothing to another provider.
    """
    return any(map(is_compaction, blocks_of(message, "compaction")))


def last_compaction(messages: Sequence[BaseMessage]) -> int | None:
    """Return the position of the last message that `has_compaction`, or None if there is none."""
    with_blocks = [at for at, message in enumerate(messages) if type(message.content) is list]
    return next((at for at in reversed(with_blocks) if has_compaction(messages[at])), None)


def inline_results(message: BaseMessage) -> list[str]:
    """Return the ids of the calls that a message answers with Anthropic's `tool_result` blocks."""
    return [block.get("tool_use_id", "") for block in blocks_of(message, "tool_result")]


def result_ids(message: BaseMessage) -> list[str]:
    """Return the ids of the calls that a message answers, as a tool message or with blocks."""
    has_blocks = type(message.content) is not str
    return (has_blocks and inline_results(message)) or (
        [message.tool_call_id] if is_result(message) else []
    )


def blocks_of(message: BaseMessage, *kinds: str) -> list[dict[str, Any]]:
    """Return a message's content blocks, unwrapped: all, or those of some types. Text has none."""
    if isinstance(message.content, str):
        return []
    return [b for b in map(unwrap, message.content) if not kinds or b.get("type") in kinds]


def with_blocks(message: BaseMessage, blocks: Sequence[Block]) -> BaseMessage:
    """Return a copy of a message with this content, or the message itself if that is the same."""
    if blocks == message.content:
        return message
    # Clients read a reply in LangChain's standard format as a list, even when it is empty.
    standard = message.response_metadata.get("output_version") == "v1"
    return message.model_copy(update={"content": list(blocks) if blocks or standard else ""})


def or_original(changed: list[BaseMessage], original: list[BaseMessage]) -> list[BaseMessage]:
    """Return `original` if `changed` holds the very same messages, and otherwise `changed`."""
    same = len(changed) == len(original) and all(map(operator.is_, changed, original))
    return original if same else changed
