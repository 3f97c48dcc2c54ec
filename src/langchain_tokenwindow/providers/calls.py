"""Tool calls in a history: each one whole, and with an id that the provider takes."""

import hashlib
import re
from collections import Counter, defaultdict
from typing import Any, cast

from langchain_core.messages import AIMessage, BaseMessage, FunctionMessage, ToolMessage
from langchain_core.messages.tool import tool_call

from langchain_tokenwindow.providers.rules import ProviderRules, family, is_own
from langchain_tokenwindow.transcript.blocks import (
    CALL_ID_KEYS,
    Block,
    call_id_of,
    parsed_json,
    type_of,
    unwrap,
)
from langchain_tokenwindow.transcript.messages import copy_data, is_reply, is_result, whole
from langchain_tokenwindow.transcript.turns import (
    blocks_of,
    inline_results,
    or_original,
    with_blocks,
)

_NewIds = dict[str, list[str]]
"""For each id that is replaced, the new ids of the calls that had it, in order."""

_VALID_IDS = {
    "openai": re.compile(r".{1,40}"),
    "openai-responses": re.compile(r".{1,64}"),
    "anthropic": re.compile(r"[A-Za-z0-9_-]+"),
    "bedrock": re.compile(r"[A-Za-z0-9_-]{1,64}"),
    "mistral": re.compile(r".+"),  # Its client converts any id but an empty one.
}
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
# These clients may leave out a call whose arguments are not JSON, or their provider refuses it.
_NEED_JSON_ARGUMENTS = ("anthropic", "google", "bedrock", "mistral", "ollama")
# Gemini takes repeated ids, but its client would give every such call the first one's result.
_NEED_UNIQUE_IDS = ("anthropic", "google", "bedrock", "mistral", "openai-responses")
# These clients send a `tool_use` block as a call even if `tool_calls` does not list it.
_READ_TOOL_USE = ("anthropic", "bedrock", "other")


def call_ids(reply: AIMessage) -> list[str]:
    """Return the ids of the calls that a reply makes, in order, wherever the reply holds them."""
    ids = [call["id"] for call in (*reply.tool_calls, *reply.invalid_tool_calls)]
    if blocks := blocks_of(reply):
        ids += [call_id for call_id in dict.fromkeys(map(call_id_of, blocks)) if call_id not in ids]
    return [call_id for call_id in ids if call_id is not None]


def with_whole_calls(reply: AIMessage, client: str) -> AIMessage:
    """Return a reply whose calls this client can send, or the reply itself if they all are.

    A call with no id or no name, as a broken stream leaves, is dropped. A call that the client
    would overlook is added to `tool_calls`, so that its result is not left without it.
    """
    calls = [call for call in reply.tool_calls if _is_whole(call)]
    invalid = [call for call in reply.invalid_tool_calls if _is_whole(call)]
    if invalid and client in _NEED_JSON_ARGUMENTS:
        calls += [tool_call(name=str(call["name"]), args={}, id=call["id"]) for call in invalid]
        invalid = []
    content = reply.content
    if not isinstance(content, str):
        content = [_with_input(block) for block in content if not _is_half_call(block)]
        listed = {call["id"] for call in calls} | {call["id"] for call in invalid}
        for block in map(unwrap, content):
            call = _as_call(block, client)
            if call is not None and call["id"] not in listed:
                calls.append(call)
    if (calls, invalid, content) == (reply.tool_calls, reply.invalid_tool_calls, reply.content):
        return reply
    return with_calls(reply, calls, invalid, content)


def with_tool_calls(messages: list[BaseMessage]) -> list[BaseMessage]:
    """Rewrite OpenAI's older `function_call` and `FunctionMessage` as a tool call and result."""
    rewritten = list(messages)
    call_id = ""  # That of the last function call, for the result that follows it.
    for position, message in enumerate(messages):
        function = message.additional_kwargs.get("function_call")
        if isinstance(message, FunctionMessage):
            rewritten[position] = ToolMessage(message.content, tool_call_id=call_id)
        elif isinstance(message, AIMessage) and function and not call_ids(message):
            call_id = _new_id(str(function), position)
            call = _as_call({**function, "type": "function_call", "call_id": call_id}, "")
            rewritten[position] = with_calls(message, [call], [], message.content)
    return rewritten


def with_valid_ids(messages: list[BaseMessage], rules: ProviderRules) -> list[BaseMessage]:
    """Rename the calls whose ids the provider refuses or has seen before, and their results.

    Some models number each reply's calls from 0, so the same id can come many times.
    """
    pattern = _VALID_IDS.get(rules.client)
    if rules.client == "openai" and family(rules.name) == "mistral":
        pattern = _MISTRAL_ID  # Mistral's own client converts ids, and OpenAI's does not.
    renamed = list(messages)
    taken: set[str] = set()
    uses: Counter[str] = Counter()
    pending: _NewIds = {}  # For the results that are still to come.
    for position, message in enumerate(messages):
        if not (is_reply(message) and (ids := call_ids(message))):
            renamed[position] = _rename_results(message, pending) if pending else message
            continue
        if rules.client not in _NEED_UNIQUE_IDS:
            taken.clear()  # Ids must differ only within a reply.
        new_ids: _NewIds = defaultdict(list)
        for old in ids:
            # A provider takes its own ids back, and some keep a signature in them.
            refused = pattern and not pattern.fullmatch(old) and not is_own(message, rules)
            new = old
            while new in taken or (refused and new == old):
                uses[old] += 1
                new = _new_id(old, uses[old])
            taken.add(new)
            new_ids[old].append(new)
            pending.pop(old, None)
        if new_ids := {old: new for old, new in new_ids.items() if new != [old]}:
            renamed[position] = _rename_calls(message, new_ids)
            pending |= new_ids
    return or_original(renamed, messages)


def with_calls(reply: AIMessage, calls: list[Any], invalid: list[Any], content: Any) -> AIMessage:
    """Return a copy of a reply with these `tool_calls`, `invalid_tool_calls` and content."""
    # Clients fall back on the provider's raw form of the calls, which would now be out of date.
    raw = ("tool_calls", "function_call")
    extra = {key: value for key, value in reply.additional_kwargs.items() if key not in raw}
    update = {"tool_calls": calls, "invalid_tool_calls": invalid, "additional_kwargs": extra}
    return cast("AIMessage", with_blocks(whole(reply), content).model_copy(update=update))


def _is_whole(call: Any) -> bool:
    return call["id"] is not None and bool(call["name"])


def _is_half_call(block: Block) -> bool:
    has_name = type_of(block) == "computer_call" or unwrap(block).get("name")
    return unwrap(block).get("type") in CALL_ID_KEYS and (call_id_of(block) is None or not has_name)


def _with_input(block: Block) -> Block:
    """Give arguments to a `tool_use` block whose stream broke before they began."""
    if isinstance(block, dict) and block.get("type") == "tool_use" and "input" not in block:
        return {**block, "input": {}}
    return block


def _as_call(block: dict[str, Any], client: str) -> Any:
    """Return a call block as an entry for `tool_calls`, or None if the client reads the block."""
    kind = str(block.get("type"))
    if kind not in CALL_ID_KEYS or client == "other":
        return None
    if client in _READ_TOOL_USE if kind == "tool_use" else client == "openai-responses":
        return None
    arguments = next((block[k] for k in ("input", "args", "arguments", "action") if k in block), "")
    arguments = parsed_json(arguments) if isinstance(arguments, str) else arguments
    return tool_call(
        name=block.get("name") or "computer",
        args=arguments if isinstance(arguments, dict) else {},
        id=block[CALL_ID_KEYS[kind]],
    )


def _new_id(old: str, use: int) -> str:
    """Make an id of nine letters and digits, which every provider takes."""
    return hashlib.sha256(ascii((old, use)).encode()).hexdigest()[:9]


def _with_new_id(item: Any, key: str | None, new_ids: _NewIds) -> Any:
    """Give a call or a result the next new id. The last one stays, for an async call's results."""
    queue = new_ids.get(item.get(key, "")) if key and isinstance(item, dict) else None
    return {**item, key: queue.pop(0) if len(queue) > 1 else queue[0]} if queue else item


def _rename_calls(reply: AIMessage, new_ids: _NewIds) -> AIMessage:
    for_calls, for_blocks = copy_data(new_ids), copy_data(new_ids)  # The blocks repeat the calls.
    calls = [_with_new_id(call, "id", for_calls) for call in reply.tool_calls]
    invalid = [_with_new_id(call, "id", for_calls) for call in reply.invalid_tool_calls]
    content = reply.content
    if not isinstance(content, str):
        content = [_with_new_id(b, CALL_ID_KEYS.get(type_of(b)), for_blocks) for b in content]
    return with_calls(reply, calls, invalid, content)


def _rename_results(message: BaseMessage, new_ids: _NewIds) -> BaseMessage:
    if inline_results(message):
        blocks = [_with_new_id(unwrap(block), "tool_use_id", new_ids) for block in message.content]
        return with_blocks(message, blocks)
    if is_result(message) and message.tool_call_id in new_ids:
        update = _with_new_id({"tool_call_id": message.tool_call_id}, "tool_call_id", new_ids)
        return message.model_copy(update=update)
    return message
