"""What a request offers the model besides its messages: tools and a response schema."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from langchain_tokenwindow.counting.schemas import Schema, compact
from langchain_tokenwindow.counting.size import Size, guess
from langchain_tokenwindow.transcript.blocks import parsed_json

# The server writes its own instructions for these, and adds what they find to the prompt.
_SERVER_TOOL = 4_500
_CLIENT_TOOL = 150
_HIDDEN_CONTEXT = (
    *("previous_response_id", "conversation", "prompt", "web_search_options", "cached_content"),
    "approximate",  # Set by `request_body` when it could not convert a schema as the client does.
)


class Offer(NamedTuple):
    """The parts of a request body that add to the prompt, in the same form for every provider."""

    functions: list[Schema]
    """Each has a `name`, and may have a `description` and `parameters` or an `input_schema`."""
    other_tools: list[Schema]
    """Tools that the provider defines, and OpenAI's custom tools."""
    choice: Any
    """`tool_choice` as given."""
    serial: bool
    """Whether `parallel_tool_calls` is turned off."""
    schema: Schema | None
    """The response format: a `schema`, and perhaps a `name` and a `description`."""
    hides_context: bool
    """Whether the server adds to the prompt something that the request does not show."""

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Self:
        """Read a request body. Deferred tools are left out, as they are not in the prompt."""
        bedrock = (body.get("toolConfig") or {}).get("tools")
        given = (*(body.get("tools") or bedrock or ()), *(body.get("functions") or ()))
        tools = [tool for tool in given if not _is_deferred(tool) and "cachePoint" not in tool]
        return cls(
            functions=[_function(tool) for tool in tools if _is_function(tool)],
            other_tools=[_loaded_part(tool) for tool in tools if not _is_function(tool)],
            choice=body.get("tool_choice") or body.get("function_call"),
            serial=body.get("parallel_tool_calls") is False,
            schema=_response_schema(body),
            hides_context=any(map(_is_deferred, given))
            or any(body.get(key) not in (None, ()) for key in _HIDDEN_CONTEXT),
        )

    def unseen(self, count: Callable[[str], int]) -> Size:
        """A guess at what the server adds to the prompt, or an exact 0 if it adds nothing."""
        size = Size(0, exact=not self.hides_context)
        for tool in self.other_tools:
            kind = str(tool.get("type"))
            small = kind in ("custom", "namespace") or kind.startswith("tool_search")
            size += guess((_CLIENT_TOOL if small else _SERVER_TOOL) + count(compact(tool)))
        return size


def _is_deferred(tool: Schema) -> bool:
    return bool(tool.get("defer_loading") or tool.get("function", {}).get("defer_loading"))


def _is_function(tool: Schema) -> bool:
    return tool.get("type", "function") == "function" or "input_schema" in tool


def _function(tool: Schema) -> Schema:
    if spec := tool.get("toolSpec"):  # Bedrock's form.
        names = {key: spec[key] for key in ("name", "description") if key in spec}
        return {**names, "parameters": spec.get("inputSchema", {}).get("json", {})}
    return _loaded_part(tool.get("function", tool))


def _loaded_part(tool: Schema) -> Schema:
    """A tool without its cache mark, and a namespace without its deferred tools."""
    loaded = {key: value for key, value in tool.items() if key != "cache_control"}
    if tool.get("type") == "namespace":
        loaded["tools"] = [inner for inner in tool.get("tools", ()) if not _is_deferred(inner)]
    return loaded


def _response_schema(body: Mapping[str, Any]) -> Schema | None:
    output = body.get("output_config") or body.get("outputConfig") or {}
    if bedrock := output.get("textFormat", {}).get("structure", {}).get("jsonSchema"):
        return {**bedrock, "schema": parsed_json(str(bedrock.get("schema")))}
    holders = (body.get("text"), body.get("output_config"))
    nested = next((h["format"] for h in holders if isinstance(h, Mapping) and "format" in h), None)
    spec = body.get("response_format") or body.get("output_format") or nested
    if not isinstance(spec, Mapping) or spec.get("type") != "json_schema":
        return None
    schema: Schema = spec.get("json_schema", spec)
    return schema
