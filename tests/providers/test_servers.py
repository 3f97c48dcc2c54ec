"""The test servers bill as providers do, and refuse what providers refuse."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from tests.providers.helpers import RULES, call, look, picture, text
from tests.support import data
from tests.support.billing import Bill

ASK, NEXT = HumanMessage("First."), HumanMessage("Next.")
CALL, RESULT = AIMessage("", tool_calls=[call("a")]), ToolMessage("Found.", tool_call_id="a")
STRICT = [name for name in RULES if name != "ollama"]


def thinking(**signature):
    return AIMessage([{"type": "thinking", "thinking": "Hm.", **signature}, text("Hi.")])


@pytest.mark.parametrize("kind", ["text", "tools", "tool_history", "response_format"])
def test_openais_bill_agrees_with_most_recordings(kind):
    rows = [row for row in data.rows("usage/openai.jsonl.xz") if row["kind"] == kind][::5]
    billed = [row["usage"].get("prompt_tokens") or row["usage"]["input_tokens"] for row in rows]
    ours = [Bill(row["request"], row["model"]).total() for row in rows]
    assert sum(a == b for a, b in zip(billed, ours, strict=True)) > 0.8 * len(rows)


@pytest.mark.parametrize(
    ("name", "messages", "reason"),
    [
        *((name, [ASK, CALL, NEXT], "(?i)call|tool|role") for name in STRICT),
        ("claude", [ASK, thinking(), NEXT], "signature: Field required"),
        ("claude", [ASK, thinking(signature="AAAA"), NEXT], "Invalid `signature`"),
        ("claude", [ASK, CALL, RESULT, CALL, RESULT], "must be unique"),
        ("bedrock", [AIMessage("Hi."), ASK], "start with a user"),
        ("gemini", [ASK, thinking(signature="AAAA"), NEXT], "Corrupted thought signature"),
        ("gemini", [ASK, AIMessage("Hi."), CALL, RESULT], "must follow a user turn"),
        ("mistral", [ASK, NEXT], "'user' after 'user'"),
        ("mistral", [ASK, CALL, RESULT, NEXT], "'user' after 'tool'"),
        ("mistral", [ASK, AIMessage("Hi."), SystemMessage("Be brief."), NEXT], "'system' after"),
        ("chat", [ASK, AIMessage([{"type": "redacted_thinking"}]), NEXT], "Invalid value"),
    ],
)
def test_invalid_histories_are_refused(providers, name, messages, reason):
    with pytest.raises(Exception, match=reason):
        providers.model(name).bind_tools([look]).invoke(messages)
    assert len(providers.servers[name].refused) == 1


@pytest.mark.parametrize("name", ["claude", "bedrock", "gemini", "mistral", "ollama"])
@pytest.mark.parametrize(
    ("setting", "value"), [("max_pictures", 1), ("max_bytes", 1000), ("rejected_sizes", {(16, 16)})]
)
def test_limits_on_media_are_enforced(providers, name, setting, value):
    question, server = [HumanMessage([text("See?"), picture(), picture()])], providers.servers[name]
    assert providers.model(name).invoke(question).usage_metadata["input_tokens"] > 5
    setattr(server, setting, value)
    with pytest.raises(Exception, match=r"(?i)image|size"):
        providers.model(name).invoke(question)
    assert len(server.refused) == 1


def test_ollama_cuts_a_long_prompt_silently(providers):
    assert providers.model("ollama").invoke("word " * 9000).usage_metadata["input_tokens"] == 8192
    assert providers.servers["ollama"].truncated
