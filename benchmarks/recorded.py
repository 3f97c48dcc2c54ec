"""Recorded API calls as LangChain objects."""

from langchain_core.messages import AIMessage, convert_to_messages


def prompt_bill(row):
    usage = row["usage"]
    return usage.get("prompt_tokens", usage.get("input_tokens"))


def reply_bill(row):
    """The completion tokens, and how many of them were reported as reasoning."""
    usage = row["usage"]
    details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    total = usage.get("completion_tokens", usage.get("output_tokens"))
    return total, details.get("reasoning_tokens") or 0


def reply(row):
    if row["api"] == "responses":
        blocks = [
            block
            for item in row["reply"]
            for block in (item["content"] if item["type"] == "message" else [item])
        ]
        return AIMessage(blocks)
    choice = row["reply"][0]
    extras = {key: choice[key] for key in ("tool_calls", "function_call") if choice.get(key)}
    return AIMessage(
        choice.get("content") or choice.get("refusal") or "",
        additional_kwargs=extras,
        response_metadata={"finish_reason": choice.get("finish_reason")},
    )


def messages(row):
    """The messages of a Chat Completions request."""
    return convert_to_messages(
        {**message, "content": message.get("content") or ""}
        for message in row["request"]["messages"]
    )
