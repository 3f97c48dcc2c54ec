"""The completion tokens of a reply, as far as it shows them."""

import re

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage

from langchain_tokenwindow.counting.frame import Frame
from langchain_tokenwindow.counting.schemas import compact
from langchain_tokenwindow.counting.tariff import Call, Tariff, calls_in, split_content


def reply_cost(
    message: BaseMessage, tariff: Tariff, frame: Frame, *, azure: bool, reasoned: bool
) -> int:
    """`reasoned` says whether the model thinks first; a Responses reply shows that by itself."""
    rules, count = tariff.rules, tariff.tokenizer.count
    text, blocks = split_content(message.content)
    text += message.additional_kwargs.get("refusal") or ""
    calls = _calls(message)
    cost = count(text) + sum(count(str(block.get("thinking", ""))) for block in blocks)
    metadata = message.response_metadata
    if metadata.get("finish_reason") == "length" or metadata.get("status") == "incomplete":
        return cost + sum(count(call.arguments) for call in calls)

    harmony = rules.dialect == "harmony"
    if tariff.responses:
        reasoned = "reasoning" in message.additional_kwargs or any(
            block.get("type") == "reasoning" for block in blocks
        )
    cost += rules.reply_reasoning if reasoned else 0
    # Azure bills the token that ends the message, as the Responses API does everywhere.
    cost += azure and not tariff.responses
    if not calls:
        labelled = frame.label if harmony or frame.has_tools else 0
        return cost + rules.reply_text + labelled + (rules.reply_offered if frame.has_tools else 0)
    if text:
        cost += rules.message + rules.assistant
    first = calls[0]
    if len(calls) == 1 and frame.forced and rules.named_choice is not None:
        return cost + count(first.arguments) + rules.reply_text
    unwraps = not tariff.responses and rules.dialect in ("namespace", "harmony")
    if len(calls) > 1 or (unwraps and _spaced(first)):
        return cost + tariff.batch(call.parsed() for call in calls) + rules.reply_batch
    return cost + tariff.recipient(first.name) + count(first.arguments) + rules.reply_call


def _spaced(call: Call) -> bool:
    """Models write compact JSON. Spaces show that the server took a call out of the wrapper."""
    return re.match(r'\{"[^"]*": ', call.arguments) is not None


def _calls(message: BaseMessage) -> list[Call]:
    """The calls in a reply, with their arguments as they were generated where that is kept."""
    if not isinstance(message, AIMessage):
        return []
    if isinstance(message, AIMessageChunk) and message.tool_call_chunks:
        return [Call(part["name"] or "", part["args"] or "") for part in message.tool_call_chunks]
    blocks = (
        [block for block in message.content if isinstance(block, dict)]
        if isinstance(message.content, list)
        else []
    )
    return [call for item in (message.additional_kwargs, *blocks) for call in calls_in(item)] or [
        *(Call(call["name"], compact(call["args"])) for call in message.tool_calls),
        *(Call(call["name"] or "", call["args"] or "") for call in message.invalid_tool_calls),
    ]
