"""Reading messages in whatever form they were given."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    BaseMessageChunk,
    ChatMessage,
    HumanMessage,
    convert_to_messages,
    message_chunk_to_message,
)
from langchain_core.prompt_values import PromptValue

_ROLES = {
    "human": "user",
    "user": "user",
    "HumanMessageChunk": "user",
    "ai": "assistant",
    "assistant": "assistant",
    "AIMessageChunk": "assistant",
    "system": "system",
    "developer": "system",
    "SystemMessageChunk": "system",
    "tool": "tool",
    "ToolMessageChunk": "tool",
    "function": "tool",
    "FunctionMessageChunk": "tool",
}
_MEDIA = ("image", "audio", "video", "file", "document")


def as_messages(value: Any) -> list[BaseMessage]:
    """Turn a prompt value, text, a message or an iterable of message-likes into a new list."""
    if isinstance(value, list):
        items = value
    elif isinstance(value, PromptValue):
        items = value.to_messages()
    elif isinstance(value, str):
        return [HumanMessage(value)]
    elif isinstance(value, BaseMessage | Mapping) or _is_pair(value):
        items = [value]
    elif isinstance(value, Iterable) and not isinstance(value, bytes):
        items = list(value)
    else:
        raise TypeError(f"Expected messages, text or a prompt value, got {type(value).__name__}.")
    if all(issubclass(kind, BaseMessage) for kind in set(map(type, items))):
        return list(items)
    try:
        return convert_to_messages(items)
    except NotImplementedError as error:
        raise TypeError(str(error)) from error


def _is_pair(value: Any) -> bool:
    return (
        isinstance(value, tuple)
        and len(value) == 2
        and isinstance(value[0], str)
        and value[0] in _ROLES
    )


def whole(message: BaseMessage) -> BaseMessage:
    """The message itself, or the ordinary message that a streamed chunk amounts to."""
    if not isinstance(message, BaseMessageChunk):
        return message
    # LangChain's conversion leaves a chunk's extra fields behind.
    return message_chunk_to_message(message).model_copy(update=message.model_extra)


def role(message: BaseMessage) -> str:
    """One of `user`, `assistant`, `system` and `tool`. An unknown role counts as the assistant."""
    return _ROLES.get(message.type) or _ROLES.get(
        message.role if isinstance(message, ChatMessage) else "", "assistant"
    )


def plain_text(message: BaseMessage) -> str:
    """What a message says: its text, its tool calls written out, and a short note for media."""
    content = message.content
    text = content if isinstance(content, str) else "".join(map(_block_text, content))
    if message.type == "human" or not isinstance(message, AIMessage) or not message.tool_calls:
        return text
    calls = (
        f"[called {call['name']} {json.dumps(call['args'], ensure_ascii=False, default=str)}]"
        for call in message.tool_calls
    )
    return "\n".join(filter(None, (text, *calls)))


def _block_text(block: str | dict[str, Any]) -> str:
    if isinstance(block, str):
        return block
    if isinstance(text := block.get("text"), str):
        return text
    kind = str(block.get("type"))
    if kind == "refusal":
        return str(block.get("refusal", ""))
    if "type" not in block or kind == "json":
        return json.dumps(block, ensure_ascii=False, default=str)
    return next((f"[{media}]" for media in _MEDIA if media in kind), "")
