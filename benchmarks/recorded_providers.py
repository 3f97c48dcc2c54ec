"""Recorded calls to providers other than OpenAI, as the LangChain objects that a user holds."""

import json
from functools import cache
from typing import NamedTuple

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import Runnable
from pydantic.alias_generators import to_camel

from benchmarks.data import rows

PROVIDERS = (
    *("anthropic", "bedrock", "deepseek", "gemini", "groq"),
    *("mistral", "ollama", "open_other", "openrouter"),
)
_NOWHERE = "http://127.0.0.1:9"  # The clients are built to be inspected, and are never called.


def recorded(provider):
    return rows(f"usage/providers/{provider}.jsonl.xz")


class Recorded(NamedTuple):
    """One call: its row, the chat model with its tools and options bound, and the messages."""

    row: dict
    model: Runnable
    messages: list


def conversations(provider):
    """Runs of calls in which each request goes on from the one before, with the same model.

    A reply in a later request has the usage that it reported, as it has in a real history.
    """
    runs = []
    for row in sorted(recorded(provider), key=lambda row: (row["recording"], row["turn"])):
        call = _as_langchain(row)
        if runs and _continues(call, last := runs[-1][-1]):
            call.messages[: len(last.messages)] = last.messages
            call.messages[len(last.messages)].usage_metadata = _usage(last.row)
            runs[-1].append(call)
        else:
            runs.append([call])
    return runs


def other_claude_calls():
    """Claude's calls from the repositories that are not in `providers/`. No rule used them."""
    fitted = {row["source"] for provider in PROVIDERS for row in recorded(provider)}
    others = (row for row in rows("usage/anthropic.jsonl.xz") if row["source"] not in fitted)
    return [_as_langchain({**row, "api": "messages", "host": "anthropic"}) for row in others]


def _continues(call, last):
    same = all(call.row[key] == last.row[key] for key in ("recording", "model"))
    if not same or len(call.messages) <= len(last.messages):
        return False
    said = all(a.text == b.text for a, b in zip(call.messages, last.messages, strict=False))
    return said and isinstance(call.messages[len(last.messages)], AIMessage)


def _usage(row):
    usage, read, written = row["usage"], row["total_input_tokens"], row["output_tokens"] or 0
    details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    reasoning = usage.get("thoughtsTokenCount") or details.get("reasoning_tokens")
    reasoning = reasoning or details.get("thinking_tokens")
    return {
        "input_tokens": read,
        "output_tokens": written,
        "total_tokens": read + written,
        "output_token_details": {"reasoning": reasoning} if reasoning else {},
    }


def _as_langchain(row):
    convert = {"messages": _anthropic, "converse": _bedrock, "generate_content": _gemini}
    options, messages = convert.get(row["api"], _chat)(row["request"])
    kind = row["api"] if row["api"] != "chat" else row["host"]
    client = _client(kind, row["model"], row["host"] == "vertex")
    return Recorded(row, client.bind(**{k: v for k, v in options.items() if v}), messages)


@cache
def _client(kind, name, vertex):
    if kind == "messages":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(model=name, api_key="dummy", base_url=_NOWHERE)
    if kind == "converse":
        from langchain_aws import ChatBedrockConverse

        return ChatBedrockConverse(
            model=name, client=object(), bedrock_client=object(), disable_streaming=True
        )
    if kind == "generate_content":
        from langchain_google_genai import ChatGoogleGenerativeAI

        model = ChatGoogleGenerativeAI(model=name, api_key="dummy", base_url=_NOWHERE)
        return model.model_copy(update={"vertexai": True}) if vertex else model
    if kind == "ollama":
        from langchain_ollama import ChatOllama

        return ChatOllama(model=name, base_url=_NOWHERE)
    if kind == "mistral":
        from langchain_mistralai import ChatMistralAI

        return ChatMistralAI(model=name, api_key="dummy", base_url=_NOWHERE)
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=name, api_key="dummy", base_url=_NOWHERE)


def _anthropic(request):
    messages = [SystemMessage(request["system"])] if request.get("system") else []
    for turn in request["messages"]:
        content = turn["content"]
        blocks = [] if isinstance(content, str) else content
        if turn["role"] == "assistant":
            calls = [_call(b["id"], b["name"], b["input"]) for b in blocks if "input" in b]
            messages.append(AIMessage(content, tool_calls=calls))
            continue
        messages += [
            ToolMessage(
                block.get("content", ""),
                tool_call_id=block["tool_use_id"],
                status="error" if block.get("is_error") else "success",
            )
            for block in blocks
            if block["type"] == "tool_result"
        ]
        if rest := [b for b in blocks if b["type"] != "tool_result"] if blocks else content:
            messages.append((SystemMessage if turn["role"] == "system" else HumanMessage)(rest))
    keys = ("tools", "tool_choice", "thinking", "output_config", "output_format")
    return {key: request.get(key) for key in keys}, messages


def _bedrock(request):
    system = [_bedrock_block(block) for block in request.get("system") or []]
    messages = [SystemMessage(system)] if system else []
    for turn in request["messages"]:
        calls, content = [], []
        for block in turn["content"]:
            if use := block.get("toolUse"):
                calls.append(_call(use["toolUseId"], use["name"], use["input"]))
            elif result := block.get("toolResult"):
                returned = [_bedrock_block(inner) for inner in result["content"]]
                status = result.get("status", "success")
                messages.append(
                    ToolMessage(returned, tool_call_id=result["toolUseId"], status=status)
                )
            else:
                content.append(_bedrock_block(block))
        if turn["role"] == "assistant":
            messages.append(AIMessage(content, tool_calls=calls))
        elif content:
            messages.append(HumanMessage(content))
    config = request.get("toolConfig") or {}
    return {
        "tools": config.get("tools"),
        "tool_choice": config.get("toolChoice"),
        "output_config": request.get("outputConfig"),
        "additional_model_request_fields": request.get("additionalModelRequestFields"),
    }, messages


def _bedrock_block(block):
    if "text" in block:
        return {"type": "text", "text": block["text"]}
    if reasoning := block.get("reasoningContent"):
        return {
            "type": "reasoning_content",
            "reasoning_content": reasoning.get("reasoningText", reasoning),
        }
    return block


def _gemini(request):
    request = _camel(request)
    system = _listed((request.get("systemInstruction") or {}).get("parts"))
    messages = [SystemMessage([part["text"] for part in system])] if system else []
    for turn in _listed(request["contents"]):
        content, calls, signatures = [], [], {}
        for part in map(_camel, _listed(turn["parts"])):
            signature = part.get("thoughtSignature")
            if call := part.get("functionCall"):
                calls.append(_call(f"{len(messages)}-{len(calls)}", call["name"], call["args"]))
                if signature:
                    signatures[calls[-1]["id"]] = signature
            elif result := part.get("functionResponse"):
                returned = json.dumps(result["response"], ensure_ascii=False)
                messages.append(
                    ToolMessage(returned, name=result["name"], tool_call_id=_unanswered(messages))
                )
            elif part.get("thought"):
                content.append({"type": "thinking", "thinking": part.get("text", "")})
            else:
                extras = {"extras": {"signature": signature}} if signature else {}
                content.append({"type": "text", "text": part.get("text") or "", **extras})
        if turn.get("role") == "model":
            extra = {"__gemini_function_call_thought_signatures__": signatures}
            messages.append(
                AIMessage(content, tool_calls=calls, additional_kwargs=extra if signatures else {})
            )
        elif content:
            messages.append(HumanMessage(content))
    tools = [
        _function(declared["name"], declared["description"], _gemini_parameters(declared))
        for group in _listed(request.get("tools"))
        for declared in _camel(group).get("functionDeclarations") or []
    ]
    config = _camel(request.get("generationConfig") or {})
    schema = config.get("responseJsonSchema") or config.get("responseSchema")
    return {"tools": tools, "response_json_schema": schema}, messages


def _gemini_parameters(declared):
    declared = _camel(declared)
    return declared.get("parameters") or declared.get("parametersJsonSchema") or {}


def _chat(request):
    messages = []
    for turn in request["messages"]:
        content = turn.get("content") or ""
        if turn["role"] == "assistant":
            calls = [
                _call(call.get("id") or f"{len(messages)}-{i}", **call["function"])
                for i, call in enumerate(turn.get("tool_calls") or [])
                if "function" in call
            ]
            reasoning = turn.get("reasoning_content") or turn.get("reasoning")
            reasoning = reasoning or turn.get("thinking")
            extra = {"reasoning_content": reasoning} if reasoning else {}
            messages.append(AIMessage(content, tool_calls=calls, additional_kwargs=extra))
        elif turn["role"] == "tool":
            answered = turn.get("tool_call_id") or _unanswered(messages)
            messages.append(ToolMessage(content, tool_call_id=answered))
        else:
            messages.append((HumanMessage if turn["role"] == "user" else SystemMessage)(content))
    keys = ("tools", "tool_choice", "response_format", "format", "reasoning_effort")
    options = {key: request.get(key) for key in keys}
    return {**options, "extra_body": {"thinking": request.get("thinking")}}, messages


def _call(id, name, arguments):
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = {"": arguments}
    return {"id": id, "name": name, "args": arguments if isinstance(arguments, dict) else {}}


def _unanswered(messages):
    """The id of the first call with no result yet, for the APIs that match them by order."""
    answered = {m.tool_call_id for m in messages if isinstance(m, ToolMessage)}
    calls = (call["id"] for m in messages if isinstance(m, AIMessage) for call in m.tool_calls)
    return next((id for id in calls if id not in answered), "unknown")


def _function(name, description, parameters):
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _camel(mapping):
    return {to_camel(key) if "_" in key else key: value for key, value in mapping.items()}


def _listed(value):
    return [value] if isinstance(value, dict) else value or []
