"""Reading messages in whatever form they were given."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard, TypeVar

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    BaseMessageChunk,
    ChatMessage,
    HumanMessage,
    ToolMessage,
    convert_to_messages,
    message_chunk_to_message,
    messages_from_dict,
)
from langchain_core.prompt_values import PromptValue

from langchain_tokenwindow.transcript.blocks import as_json, text_of

M = TypeVar("M", bound=BaseMessage)

# What LangChain and the providers call each role.
_NAMES = {
    "user": ("human", "user", "HumanMessageChunk"),
    "assistant": ("ai", "assistant", "AIMessageChunk"),
    "system": ("system", "developer", "SystemMessageChunk"),
    "tool": ("tool", "ToolMessageChunk", "function", "FunctionMessageChunk"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
_NESTED = (list, dict)


def as_messages(value: Any) -> list[BaseMessage]:
    """Turn a prompt value, text, a message or an iterable of message-likes into a new list."""
    if isinstance(value, list):
        items = value
    elif isinstance(value, PromptValue):
        items = value.to_messages()
    elif isinstance(value, str):
        items = [HumanMessage(value)]
    elif isinstance(value, BaseMessage | Mapping) or _is_pair(value):
        items = [value]
    elif isinstance(value, Iterable) and not isinstance(value, bytes):
        items = list(value)
    else:
        raise TypeError(f"Expected messages, text or a prompt value, got {type(value).__name__}.")
    if all(issubclass(kind, BaseMessage) for kind in set(map(type, items))):
        return list(items)
    try:
        return convert_to_messages(map(_from_saved_dict, items))
    except NotImplementedError as error:
        raise TypeError(str(error)) from error


def _from_saved_dict(item: Any) -> Any:
    """Read what `messages_to_dict` writes, which `convert_to_messages` does not take."""
    is_saved = type(item) is dict and item.keys() == {"type", "data"}
    return messages_from_dict([item])[0] if is_saved and type(item["data"]) is dict else item


def _is_pair(value: Any) -> bool:
    """Whether a value is one message as `(role, content)`, and not a tuple of two messages."""
    return isinstance(value, tuple) and len(value) == 2 and value[0] in list(_ROLES)


def whole(message: BaseMessage) -> BaseMessage:
    """The message itself, or the ordinary message that a streamed chunk amounts to."""
    if not isinstance(message, BaseMessageChunk):
        return message
    # LangChain's conversion leaves a chunk's extra fields behind.
    return message_chunk_to_message(message).model_copy(update=message.model_extra)


def copy_message(message: M) -> M:
    """A copy that can be changed, at any depth, without changing the original."""
    fields = vars(message).items()
    return message.model_copy(
        update={name: copy_data(value) for name, value in fields if type(value) in _NESTED}
    )


def copy_data(value: Any) -> Any:
    """A copy of nested lists and dicts. It shares their strings, so it is quick and small."""
    if type(value) is list:
        return [copy_data(item) if type(item) in _NESTED else item for item in value]
    if type(value) is not dict:
        return value
    copy = value.copy()
    for key, item in copy.items():
        if type(item) in _NESTED:
            copy[key] = copy_data(item)
    return copy


def role(message: BaseMessage) -> str:
    """One of `user`, `assistant`, `system` and `tool`. An unknown role counts as the assistant."""
    return _ROLES.get(message.type) or _ROLES.get(
        message.role if isinstance(message, ChatMessage) else "", "assistant"
    )


def is_reply(message: BaseMessage) -> TypeGuard[AIMessage]:
    """`isinstance(message, AIMessage)`, which pydantic makes several times slower when false."""
    return AIMessage in type(message).__mro__


def is_result(message: BaseMessage) -> TypeGuard[ToolMessage]:
    """`isinstance(message, ToolMessage)`, for the same reason as `is_reply`."""
    return ToolMessage in type(message).__mro__


def plain_text(message: BaseMessage) -> str:
    """What a message says: its text, its tool calls written out, and a short note for media."""
    content = message.content
    text = content if isinstance(content, str) else "".join(map(text_of, content))
    if not is_reply(message) or not message.tool_calls:
        return text
    calls = (f"[called {call['name']} {as_json(call['args'])}]" for call in message.tool_calls)
    return "\n".join(filter(None, (text, *calls)))
