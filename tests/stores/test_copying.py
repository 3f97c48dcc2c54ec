"""The recipe in docs/stores.md, on rows that the real SQLChatMessageHistory wrote."""

import re
from pathlib import Path

import pytest
import sqlalchemy
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage

from tests.stores.helpers import turn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PAGE = Path(__file__).parents[2] / "docs" / "stores.md"


@pytest.mark.parametrize("source", ["sqlite", "postgres"])
def test_copying_from_sql_chat_message_history(own_store, new_url, source):
    from langchain_community.chat_message_histories import SQLChatMessageHistory

    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    recipe = {}
    exec(next(block for block in blocks if "def copy_in" in block), recipe)
    engine = sqlalchemy.create_engine(new_url(source).replace("postgresql", "postgresql+psycopg"))
    ana, bob = (SQLChatMessageHistory(name, connection=engine) for name in ("ana", "bob"))
    call = {"name": "find", "args": '{"q": 1}', "id": "call_1", "index": 0}
    result = ToolMessage("found", tool_call_id="call_1")
    ana.add_messages([HumanMessage("Find it"), AIMessageChunk("", tool_call_chunks=[call])])
    bob.add_messages(turn(1))
    ana.add_messages([result, AIMessageChunk("Here", id="run-1", chunk_position="last")])
    before = ana.messages

    recipe["copy_in"](engine, own_store)
    bob.add_messages(turn(2))
    recipe["copy_in"](engine, own_store)

    assert own_store.read("ana").messages == [
        HumanMessage("Find it"),
        AIMessage("", tool_calls=[{"name": "find", "args": {"q": 1}, "id": "call_1"}]),
        result,
        AIMessage("Here", id="run-1"),
    ]
    assert own_store.read("bob").messages == turn(1) + turn(2)
    assert ana.messages == before
    engine.dispose()
