"""The handler and the timeline on conversations that a real window has fitted."""

import asyncio

import pytest
from langchain.agents import create_agent

from langchain_tokenwindow import (
    RunnableWithMemory,
    Summarize,
    TokenWindow,
    await_summaries,
    wait_for_summaries,
)
from langchain_tokenwindow.middleware import TokenWindowMiddleware
from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from langchain_tokenwindow.usage.picture import timeline
from tests.support.server import Reply
from tests.usage.calls import WAYS, billed, tokens
from tests.usage.test_timeline import heights, parsed, rows


def drawn_tokens(table):
    return [int(row[3].replace(",", "")) for row in table]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_stored_chat_is_drawn_as_it_was_sent(server, usage, streamed):
    chat = RunnableWithMemory(
        server.openai(stream_usage=True), window=TokenWindow(max_input_tokens=300)
    )
    config = {"callbacks": [usage], "configurable": {"session_id": "ana"}}
    for turn in range(20):
        question = f"Question {turn}: " + "and so on " * 10
        list(chat.stream(question, config)) if streamed else chat.invoke(question, config)
    stored = chat.store.read("ana")
    table = rows(parsed(stored))
    assert drawn_tokens(table) == [call.prompt_tokens for call in server.calls]
    firsts = [call.messages[0] for call in server.calls]
    moved = [False, *map(dict.__ne__, firsts, firsts[1:])]
    assert any(moved) and [row[2].startswith("cut") for row in table] == moved
    assert timeline(stored).total == usage.total


def test_an_agent_s_long_turn_shows_its_cuts(server):
    def read_log(page: int) -> str:
        """Read a page of the log."""
        return f"Page {page}: " + "all is well, " * 40

    def work(_):
        page = len(server.calls)
        return Reply(calls=[("read_log", {"page": page})]) if page < 30 else "Done."

    server.reply = work
    middleware = TokenWindowMiddleware(TokenWindow(max_input_tokens=2000))
    agent = create_agent(server.openai(), [read_log], middleware=[middleware])
    page = parsed(agent.invoke({"messages": ["Read the log."]}))
    sent = [call.prompt_tokens for call in server.calls]
    shrank = [False, *map(int.__gt__, sent, sent[1:])]
    assert any(shrank) and [row[2].startswith("cut") for row in rows(page)] == shrank
    assert len(heights(page, "current turn")) == 30


def test_summaries_go_under_the_conversation_that_needed_them(server, usage):
    window = TokenWindow(max_input_tokens=400, strategy=Summarize(server.openai("gpt-4.1-nano")))
    chat = RunnableWithMemory(server.openai(), window=window)
    config = {"callbacks": [usage], "configurable": {"session_id": 1}, "metadata": {"user": "ana"}}
    for turn in range(20):
        chat.invoke(f"Question {turn}: " + "and so on " * 10, config)
    wait_for_summaries()
    assert tokens(usage.of("user", "ana")) == billed(server)
    assert usage.summaries.calls > 0 and usage.summaries == usage.of("model", "gpt-4.1-nano")
    assert usage.of("model", "gpt-4o-mini").calls == 20


@pytest.mark.parametrize("way", ["invoke", "ainvoke", "stream"])
def test_an_agents_calls_go_under_its_owner_and_thread(server, way):
    def ask_a_colleague() -> str:
        """Ask another model."""
        return server.openai("gpt-4.1").invoke("Well?").text + " and so on" * 60

    def work(call):
        busy = call.body.get("tools") and len(server.calls) < 16
        return Reply(calls=[("ask_a_colleague", {})]) if busy else "Done."

    async def ainvoke(agent, *args):
        await agent.ainvoke(*args)
        await await_summaries()  # LangChain reports no end for a reply that comes as a loop closes.

    server.reply = work
    usage = TokenUsageCallbackHandler(group_by=["owner", "session_id"])
    window = TokenWindow(max_input_tokens=1_200, strategy=Summarize(server.openai("gpt-4.1-nano")))
    middleware = [TokenWindowMiddleware(window)]
    agent = create_agent(server.openai(), [ask_a_colleague], middleware=middleware)
    config = {"callbacks": [usage], "configurable": {"thread_id": "trip", "owner": 7}}
    run = (lambda *args: asyncio.run(ainvoke(*args))) if way == "ainvoke" else WAYS[way]
    run(agent, {"messages": ["Go."]}, config)
    wait_for_summaries()
    assert usage.summaries.calls and usage.of("model", "gpt-4.1").calls
    assert (list(usage.by("owner")), list(usage.by("session_id"))) == (["7"], ["trip"])
    assert usage.of("owner", 7).calls == len(server.calls)


def test_a_chains_calls_go_under_each_owner(server):
    usage = TokenUsageCallbackHandler(group_by="owner")
    chat = RunnableWithMemory(server.openai())
    for session, owner in enumerate(["ana", "ana", "bo", None]):
        ids = {"session_id": session, "owner": owner}
        chat.invoke("Hello", {"callbacks": [usage], "configurable": ids})
    calls = {owner: total.calls for owner, total in usage.by("owner").items()}
    assert calls == {"ana": 2, "bo": 1, None: 1}
