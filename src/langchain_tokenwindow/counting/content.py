"""Reading the text, the calls and the other blocks of a message, in any provider's form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage

from langchain_tokenwindow.counting.schemas import compact
from langchain_tokenwindow.providers.lasting import program_call_ids
from langchain_tokenwindow.transcript.blocks import (
    CALL_ID_KEYS,
    call_id_of,
    result_id_of,
    unwrap,
)
from langchain_tokenwindow.transcript.messages import role
from langchain_tokenwindow.transcript.reported import as_mapping
from langchain_tokenwindow.transcript.turns import blocks_of

Item = dict[str, Any]
"""A Chat Completions message or a Responses input item."""

_TEXT = ("text", "input_text", "output_text", None)
_CALL_SIGNATURES = "__gemini_function_call_thought_signatures__"


class WireCall(NamedTuple):
    """A tool call, with its arguments as JSON text."""

    name: str
    arguments: str
    id: str | None = None
    stored: bool = False
    """Whether it carries the id under which the Responses API stored it."""


def split_content(content: Any) -> tuple[str, list[Item]]:
    """The text of a message, joined as the server joins it, and its other blocks, unwrapped."""
    if content is None or isinstance(content, str):
        return content or "", []
    texts: list[str] = []
    others: list[Item] = []
    for block in map(unwrap, content if isinstance(content, list | tuple) else [content]):
        if block.get("type") in _TEXT and "text" in block:
            texts.append(str(block["text"] or ""))
        elif block.get("type") == "refusal":
            texts.append(str(block.get("refusal") or ""))
        elif block.get("type") not in CALL_ID_KEYS and "cachePoint" not in block:
            others.append(block)
    return "".join(texts), others


def calls_in(item: Item) -> list[WireCall]:
    """The tool calls in an item, in OpenAI's forms or as Anthropic's blocks."""
    if item.get("type") == "function_call":
        stored = str(item.get("id")).startswith("fc_")
        return [_call(item, item.get("call_id"), stored)]
    if item.get("function_call"):
        return [_call(item["function_call"], None)]
    if calls := item.get("tool_calls"):
        return [_call(c.get("function") or c.get("custom") or {}, c.get("id")) for c in calls]
    content = item.get("content")
    blocks = [b for b in content if isinstance(b, dict)] if isinstance(content, list) else []
    return [_call(block, block.get("id")) for block in blocks if block.get("type") == "tool_use"]


def _call(function: Item, call_id: str | None, stored: bool = False) -> WireCall:
    arguments = function.get("arguments", function.get("input"))
    if arguments is not None and not isinstance(arguments, str):
        arguments = compact(arguments)
    return WireCall(str(function.get("name")), arguments or "", call_id, stored)


def is_result(item: Item) -> bool:
    """Whether an item is a tool's result."""
    return item.get("role") in ("tool", "function") or item.get("type") == "function_call_output"


def without_program_calls(messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    """Return a round without the calls that a model's own code made, and their results.

    Those go to the code, and never enter the prompt.
    """
    ids = program_call_ids(messages)
    if not ids:
        return messages
    kept = []
    for message in messages:
        update: dict[str, Any] = {}
        if blocks := blocks_of(message):
            update["content"] = [b for b in blocks if (call_id_of(b) or result_id_of(b)) not in ids]
        if isinstance(message, AIMessage):
            update["tool_calls"] = [call for call in message.tool_calls if call["id"] not in ids]
        if getattr(message, "tool_call_id", "") not in ids:
            kept.append(message.model_copy(update=update))
    return kept


def generic_item(message: BaseMessage) -> Item:
    """A message in the shape of Chat Completions, with every block that any provider may send.

    A reply also has what its provider keeps beside the content, and what its usage reported.
    """
    item: dict[str, Any] = {"role": role(message), "content": message.content}
    if isinstance(message, ToolMessage):
        item["tool_call_id"] = message.tool_call_id
    elif message.name:
        item["name"] = message.name
    if isinstance(message, AIMessage):
        item["tool_calls"] = [
            {"id": call["id"], "function": {"name": call["name"] or "", "arguments": call["args"]}}
            for call in (*message.tool_calls, *message.invalid_tool_calls)
        ]
        item["reasoning_content"] = message.additional_kwargs.get("reasoning_content")
        item["reasoning_details"] = message.additional_kwargs.get("reasoning_details")
        item["call_signatures"] = message.additional_kwargs.get(_CALL_SIGNATURES)
        item["reasoning_tokens"] = reasoning_tokens(message)
        item["output_tokens"] = as_mapping(message.usage_metadata).get("output_tokens")
    return item


def reasoning_tokens(message: BaseMessage) -> int | None:
    """The size of a reply's reasoning, as its own usage reported it; `None` if it did not."""
    usage = message.__dict__.get("usage_metadata") or {}
    tokens = (usage.get("output_token_details") or {}).get("reasoning")
    return tokens if isinstance(tokens, int) and tokens >= 0 else None


def reply_calls(message: BaseMessage) -> list[WireCall]:
    """The calls in a reply, with their arguments as they were generated where that is kept."""
    if not isinstance(message, AIMessage):
        return []
    if isinstance(message, AIMessageChunk) and message.tool_call_chunks:
        return [
            WireCall(part["name"] or "", part["args"] or "") for part in message.tool_call_chunks
        ]
    holders = message.additional_kwargs, *blocks_of(message)
    return [call for item in holders for call in calls_in(item)] or calls_in(generic_item(message))
