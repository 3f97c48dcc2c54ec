"""A message as a dict of its fields, and back."""

from functools import cache
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from langchain_tokenwindow.transcript.messages import whole

_CLASSES: dict[str, type[BaseMessage]] = {
    "human": HumanMessage,
    "ai": AIMessage,
    "system": SystemMessage,
    "tool": ToolMessage,
    "function": FunctionMessage,
    "chat": ChatMessage,
}
_REQUIRED = object()


def to_record(given: BaseMessage) -> dict[str, Any]:
    """The message's type, and the fields that are not at their defaults."""
    message = whole(given)
    if not isinstance(message, _CLASSES.get(message.type, ())):
        raise TypeError(
            f"Cannot store a {type(message).__name__} of type {message.type!r}. "
            f"A transcript holds these types: {', '.join(_CLASSES)}."
        )
    defaults = _defaults(message.type)
    record = {"type": message.type}
    for name, value in (vars(message) | (message.model_extra or {})).items():
        default = defaults.get(name, _REQUIRED)
        if type(value) is not type(default) or value != default:
            record[name] = value
    return record


def from_record(record: dict[str, Any]) -> BaseMessage:
    """Rebuild a message as it was: its validators would rewrite tool calls and content."""
    kind, extra, fields = _CLASSES[record["type"]], dict(record), {}
    for name, default in _defaults(record["type"]).items():
        if name in extra or default is _REQUIRED:
            fields[name] = extra.pop(name)
        else:
            fields[name] = default.copy() if type(default) in (dict, list) else default
    message = kind.__new__(kind)
    message.__setstate__(
        {
            "__dict__": fields,
            "__pydantic_extra__": extra,
            "__pydantic_fields_set__": set(record),
            "__pydantic_private__": None,
        }
    )
    return message


@cache
def _defaults(kind: str) -> dict[str, Any]:
    defaults = {
        name: _REQUIRED if field.is_required() else field.get_default(call_default_factory=True)
        for name, field in _CLASSES[kind].model_fields.items()
    }
    return defaults | {"id": None}  # Its own default is a new id each time.
