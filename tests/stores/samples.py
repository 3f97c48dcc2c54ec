"""Messages with everything that a real one can carry."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

from langchain_core.documents import Document
from langchain_core.messages import (
    AIMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

ARTIFACT = {
    "bytes": [b"\x00\xff", bytearray(b"ab")],
    "containers": [(1, (2,), []), {3}, frozenset({4})],
    "keys": {1: "int", "1": "str", None: "none", (1, 2): "tuple"},
    "looks tagged": {"$": ["uuid", "not one"]},
    "numbers": [2**70, -(2**63), 1.0, -0.0, float("-inf"), Decimal("1.10"), 1 + 2j, True],
    "times": [
        datetime(2026, 1, 2, 3, 4, 5, 6),
        datetime(2026, 1, 2, tzinfo=UTC),
        datetime(2026, 7, 1, tzinfo=ZoneInfo("Europe/Paris")),
        date(2026, 1, 2),
        time(3, 4),
        timedelta(days=-1, microseconds=1),
    ],
    "messages": [AIMessage("From an inner agent.", id="inner")],
    "others": [UUID(int=7), Path("a/b.txt"), Document("text", id="d", metadata={"at": (1, 2)})],
}

EVERYTHING = [
    SystemMessage("Be brief.", id="s1"),
    HumanMessage("NUL \x00, lone \ud800, こんにちは 😀 '; -- %s :name", name="ana", mood="calm"),
    HumanMessage(["plain", {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]),
    AIMessage(
        "",
        id="run-1",
        tool_calls=[{"name": "find", "args": {"q": ["a", 1.5, None]}, "id": "call_1"}],
        invalid_tool_calls=[{"name": "find", "args": "{oops", "id": "call_2", "error": "bad"}],
        additional_kwargs={"refusal": None},
        response_metadata={"model_name": "gpt-4o-mini", "finish_reason": "tool_calls"},
        usage_metadata={
            "input_tokens": 9,
            "output_tokens": 3,
            "total_tokens": 12,
            "input_token_details": {"cache_read": 4},
        },
    ),
    ToolMessage("found", tool_call_id="call_1", name="find", artifact=ARTIFACT),
    ToolMessage("", tool_call_id="call_2", status="error", artifact={}),
    FunctionMessage("42", name="answer"),
    ChatMessage("Hmm.", role="critic"),
]
