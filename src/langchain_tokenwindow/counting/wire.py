"""LangChain's messages and settings as they go on the wire.

Only this module touches the private converters of langchain-openai: the public
`convert_to_openai_messages` does not produce what is sent. Tests compare it with real requests.
"""

from collections.abc import Hashable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.counting.memo import snapshot
from langchain_tokenwindow.counting.schemas import can_inline, compact
from langchain_tokenwindow.counting.tariff import Item
from langchain_tokenwindow.transcript.messages import role

_converted: SizedCache[dict[str, Any]] = SizedCache(8 << 20)


@cache
def _base() -> Any:
    """Imported on first use, since it takes most of a second."""
    return import_module("langchain_openai.chat_models.base")


def openai_items(message: BaseMessage, responses: bool, store: bool | None) -> list[Item]:
    """What `ChatOpenAI` sends for a message."""
    base = _base()
    try:
        if responses:
            return list(base._construct_responses_api_input([message], store=store))
        if isinstance(message, AIMessage):
            message = base._convert_from_v1_to_chat_completions(message)
        return [base._convert_message_to_dict(message)]
    except (ValueError, TypeError, KeyError, AttributeError, Warning):
        # It is for the model to refuse what it cannot send; the count stays an estimate.
        return generic_items(message)


def generic_items(message: BaseMessage) -> list[Item]:
    """A message in the shape of Chat Completions, with every block that any provider may send."""
    item: dict[str, Any] = {"role": role(message), "content": message.content}
    if isinstance(message, ToolMessage):
        item["tool_call_id"] = message.tool_call_id
    elif message.name:
        item["name"] = message.name
    if isinstance(message, AIMessage):
        item["tool_calls"] = [
            {"id": call["id"], "function": {"name": call["name"], "arguments": call["args"]}}
            for call in (*message.tool_calls, *message.invalid_tool_calls)
        ]
    return [item]


def uses_responses(settings: Mapping[str, Any], name: str | None) -> bool:
    """Whether `ChatOpenAI` would route a call with these settings to the Responses API."""
    if isinstance(chosen := settings.get("use_responses_api"), bool):
        return chosen
    base = _base()
    return bool(
        settings.get("output_version") == "responses/v1"
        or settings.get("use_previous_response_id")
        or base._model_prefers_responses_api(name)
        or ((name or "").lower().startswith("gpt-6") and settings.get("tools"))
        or base._use_responses_api(dict(settings))
    )


def definition_key(definition: Any) -> Any:
    """Tells one tool or schema from another without the cost of converting it."""
    if isinstance(definition, Mapping):
        return snapshot(definition)
    if hasattr(definition, "tool_call_schema") and not isinstance(definition, type):
        schema = definition.args_schema
        shape = definition_key(schema) if schema else type(definition)
        return definition.name, definition.description, shape, snapshot(definition.metadata)
    return definition if isinstance(definition, Hashable) else repr(definition)


def tool(definition: Any) -> dict[str, Any]:
    """A tool in any form that `bind_tools` takes, as OpenAI's API has it."""
    if isinstance(definition, dict):
        if definition.get("type", "object") != "object":
            return definition
        if not {"name", "toolSpec"} & definition.keys() and not _convertible(definition):
            return {"name": definition.get("title", ""), "parameters": definition}
    from langchain_core.utils.function_calling import convert_to_openai_tool

    key = definition_key(definition)
    if (converted := _converted.get(key)) is None:
        converted = convert_to_openai_tool(definition)
        _converted.put(key, converted, 10 * len(compact(converted)))
    return converted


def _convertible(schema: dict[str, Any]) -> bool:
    """LangChain refuses a schema with no title, and would never finish with some references."""
    return "title" in schema and can_inline(schema)


def tool_choice(choice: Any, tools: list[dict[str, Any]]) -> Any:
    """The shorthands of `bind_tools`, spelt out."""
    if choice is True or choice == "any":
        return "required"
    if choice and any(choice == tool.get("function", tool).get("name") for tool in tools):
        return {"type": "function", "function": {"name": choice}}
    return choice


def response_format(schema: Any, *, streamed_responses: bool) -> Any:
    """A response format in any form that `with_structured_output` takes."""
    if isinstance(schema, dict) and schema.get("type") in ("json_object", "json_schema", "text"):
        return schema
    from openai.lib._parsing import type_to_response_format_param

    base = _base()
    bare = isinstance(schema, dict) and "name" not in schema
    if bare and not _convertible(schema):
        return {"type": "json_schema", "name": schema.get("title", ""), "schema": schema}
    if not base._is_pydantic_class(schema):
        return base._convert_to_openai_response_format(schema)
    if streamed_responses or not hasattr(schema, "model_json_schema"):
        plain = schema.model_json_schema() if streamed_responses else schema.schema()
        return base._convert_to_openai_response_format(plain, strict=True)
    return type_to_response_format_param(schema)
