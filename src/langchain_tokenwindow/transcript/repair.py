"""Making a history valid to send."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from langchain_tokenwindow.transcript.turns import blocks_of, inline_results

NO_RESULT = "[This call was interrupted and has no result.]"


def repair(turn: list[BaseMessage], *, open_ended: bool = False) -> list[BaseMessage]:
    """Follow each tool call with exactly one result. A valid turn comes back as the same list.

    With `open_ended`, the last calls may still be waiting for their results.
    """
    groups: list[list[BaseMessage]] = []
    waiting: dict[str, list[BaseMessage]] = {}
    for message in turn:
        if isinstance(message, ToolMessage):
            if (group := waiting.pop(message.tool_call_id, None)) is not None:
                group.append(message)
        elif isinstance(message, AIMessage):
            group = [_without_stranded_reasoning(message)]
            groups.append(group)
            for call_id in _call_ids(message):
                if call_id in waiting:
                    waiting[call_id].append(_no_result(call_id))
                waiting[call_id] = group
        else:
            groups.append([message])
            for call_id in inline_results(message):
                waiting.pop(call_id, None)
    for call_id, group in waiting.items():
        if not (open_ended and group is groups[-1]):
            group.append(_no_result(call_id))
    repaired = [message for group in groups for message in group]
    return turn if repaired == turn else repaired


def without_thinking(messages: list[BaseMessage]) -> list[BaseMessage]:
    """Remove Claude's signed thinking, which is refused once anything before it has changed.

    Messages that have none come back as the same list.
    """
    stripped = [
        message if isinstance(message.content, str) else _without_thinking(message)
        for message in messages
    ]
    return messages if stripped == messages else stripped


def _without_thinking(message: BaseMessage) -> BaseMessage:
    kept = [block for block in message.content if not _is_signed(block)]
    if len(kept) == len(message.content):
        return message
    # Gemini's blocks look the same, and must go back as they came.
    source = message.response_metadata
    if "google" in str(source.get("model_provider")) or "gemini" in str(source.get("model_name")):
        return message
    return message.model_copy(update={"content": kept or ""})


def _is_signed(block: Any) -> bool:
    if not isinstance(block, dict):
        return False
    kind = block.get("type")
    if kind == "non_standard":
        return _is_signed(block.get("value"))
    if kind == "reasoning":
        return "signature" in (block.get("extras") or ())
    return kind in ("thinking", "redacted_thinking", "reasoning_content")


def _without_stranded_reasoning(message: AIMessage) -> AIMessage:
    """The Responses API refuses a reasoning item that nothing follows, as in a cut-off reply."""
    if isinstance(message.content, str) or message.tool_calls:
        return message
    kept = list(message.content)
    while kept and isinstance(kept[-1], dict) and str(kept[-1].get("id")).startswith("rs_"):
        kept.pop()
    if len(kept) == len(message.content):
        return message
    return message.model_copy(update={"content": kept or ""})


def _call_ids(message: AIMessage) -> list[str]:
    ids = [call["id"] for call in message.tool_calls]
    if message.invalid_tool_calls:
        ids += [call["id"] for call in message.invalid_tool_calls]
    if not isinstance(message.content, str):
        ids += [block.get("id") for block in blocks_of(message, "tool_use")]
        ids += [block.get("call_id") for block in blocks_of(message, "computer_call")]
    return [call_id for call_id in dict.fromkeys(ids) if call_id is not None]


def _no_result(call_id: str) -> ToolMessage:
    return ToolMessage(NO_RESULT, tool_call_id=call_id, status="error")
