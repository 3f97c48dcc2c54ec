"""An agent with a store, with and without a checkpointer."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from blockbuster import blockbuster_ctx
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware, after_agent, wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph

from langchain_tokenwindow import Digest, Facts, Relevance, Summarize, TokenWindow, open_store
from langchain_tokenwindow.middleware import HistoryTools, TokenWindowMiddleware
from langchain_tokenwindow.stores.types import HistoryChangedError
from tests.agents.support import echo, last_sent, obey, say, stored, stored_agent, thread
from tests.support.chats import Scripted, chat
from tests.support.server import Refused, Reply
from tests.support.versions import needs

both_ways = pytest.mark.parametrize("saver", [None, "memory"], indirect=True)
OWNER_WIDE = TokenWindow(strategy=[Digest, Relevance(scope="owner")])
ROUND = ["One !a", "", "echoed a", "Done."]


@pytest.mark.parametrize(
    ("store", "saver"),
    [
        *((store, None) for store in ("memory", "sqlite", "postgres", "redis")),
        *zip(("memory", "redis", "postgres"), ("postgres", "sqlite", "postgres"), strict=True),
        ("sqlite", "sqlite"),
    ],
    indirect=True,
)
def test_each_message_is_stored_once_and_sent_once(server, store, saver):
    say(stored_agent(server, store, saver), "One !a")
    result = say(stored_agent(server, store, saver), "Two")

    assert stored(store) == [*ROUND, "Two", "Done."]
    assert [message["role"] for message in server.calls[-1].messages] == [
        *("user", "assistant", "tool", "assistant", "user")
    ]
    assert "echoed a" in server.calls[-1].text
    assert len(result["messages"]) == (6 if saver else 2)
    assert [(each.session_id, each.owner) for each in store.conversations()] == [("t", "ana")]


@both_ways
async def test_async_runs_never_block_the_loop(server, tmp_path, saver):
    with open_store(f"sqlite:///{tmp_path}/chat.db") as store:
        agent = stored_agent(server, store, saver)
        await agent.ainvoke({"messages": ["Warm !up"]}, thread("other"))
        with blockbuster_ctx("langchain_tokenwindow"):
            for text in ("One !a", "Two"):
                await agent.ainvoke({"messages": [text]}, thread())
        assert stored(store) == [*ROUND, "Two", "Done."]


def test_a_turn_reads_no_more_of_a_long_conversation(server, store, monkeypatch):
    read, counts, totals = type(store).read, [], []

    def counted(*args):
        page = read(*args)
        counts.append(len(page.messages))
        return page

    monkeypatch.setattr(type(store), "read", counted)
    agent = stored_agent(server, store, window=TokenWindow(max_input_tokens=2000))
    for name, turns in (("short", 200), ("long", 2000)):
        store.append(name, chat(turns))
        say(agent, "Warm", name, None)
        counts.clear()
        say(agent, "Again", name, None)
        totals.append((len(counts), sum(counts)))
    assert totals[0] == totals[1] and totals[0][1] <= 4


def test_an_earlier_result_in_the_input_is_not_stored_again(server, store):
    agent = stored_agent(server, store)
    agent.invoke({"messages": [*say(agent, "One !a")["messages"], "Two"]}, thread())
    assert stored(store) == [*ROUND, "Two", "Done."] and len(server.calls[-1].messages) == 5


def test_only_the_first_turns_system_message_is_stored(server, store):
    agent = stored_agent(server, store)
    for day in ("Monday", "Tuesday"):
        agent.invoke({"messages": [("system", day), "Hi"]}, thread())
    assert last_sent(server) == ["Tuesday", "Hi", "Done.", "Hi"]
    assert stored(store) == ["Monday", "Hi", "Done.", "Hi", "Done."]


def test_rewind_to_replaces_a_turn_only_once_it_is_answered(server, store):
    agent = stored_agent(server, store)
    say(agent, "One !a")
    asked = say(agent, "Two")["messages"][0].id
    server.window = 1
    with pytest.raises(Exception, match=r"context|budget"):
        say(agent, "Refused", rewind_to=asked)
    assert stored(store) == [*ROUND, "Two", "Done."]

    server.window = 128_000
    agent.invoke({"messages": [HumanMessage("Edited !b", id=asked)]}, thread(rewind_to=asked))
    assert stored(store) == [*ROUND, "Edited !b", "", "echoed b", "Done."]
    assert not any("Two" in call.text for call in server.calls[-2:])


@pytest.mark.parametrize("failure", ["tool", "model", "limit"])
def test_finished_rounds_are_kept_when_the_run_fails(server, store, failure):
    agent = stored_agent(server, store)

    def refuse_second(call):
        if failure == "model" and len(server.calls) == 2:
            raise Refused("No.")
        return obey(call)

    server.reply = refuse_second
    limit = {"recursion_limit": 3 if failure == "limit" else 99}
    with pytest.raises(GraphRecursionError if failure == "limit" else Exception):
        agent.invoke({"messages": ["One !a !fail"]}, thread() | limit)
    assert stored(store) == ["One !a !fail", "", "echoed a"]

    say(agent, "Two")
    say(agent, "Three")
    assert last_sent(server) == ["One !a !fail", "", "echoed a", "Two", "Done.", "Three"]
    assert stored(store)[:-1] == last_sent(server)


def test_a_result_that_no_model_got_is_redacted_on_the_next_turn(server, store):
    redactor = PIIMiddleware("secret", detector="echoed", apply_to_tool_results=True)
    agent = stored_agent(server, store, None, redactor)
    for update in agent.stream({"messages": ["One !a"]}, thread(), stream_mode="updates"):
        if "tools" in update:
            break
    say(agent, "Two")
    say(agent, "Three")
    assert "[REDACTED_SECRET] a" in last_sent(server)
    assert not any("echoed" in call.text for call in server.calls)


def test_parallel_results_and_a_direct_answer_are_stored_in_order(server, store):
    direct = tool("echo", return_direct=True)(echo)
    agent = stored_agent(server, store, tools=[direct])
    server.reply = Reply("", [("echo", {"text": text}) for text in "abcd"])
    say(agent, "One")
    server.reply = "Done."
    say(agent, "Two")
    assert stored(store)[2:6] == last_sent(server)[2:6] == [f"echoed {text}" for text in "abcd"]
    assert len(stored(store)) == 8


class Slow(Scripted):
    async def _astream(self, messages, stop=None, run_manager=None, **kwargs):
        for chunk in self._stream(messages):
            yield chunk
            await asyncio.sleep(60)


async def test_a_stopped_stream_keeps_what_was_shown(store):
    middleware = TokenWindowMiddleware(TokenWindow(context_window=8192), store=store)
    agent = create_agent(Slow(), middleware=[middleware])
    stream = agent.astream({"messages": ["Hi"]}, thread(), stream_mode="messages")
    shown, _ = await anext(stream)
    await stream.aclose()
    assert shown.text and stored(store) == ["Hi", shown.text]
    assert store.read("t").messages[1].response_metadata["interrupted"]


async def test_a_stream_that_is_left_with_break_is_stored_before_the_next_turn(store, server):
    middleware = TokenWindowMiddleware(TokenWindow(context_window=8192), store=store)
    slow = create_agent(Slow(), middleware=[middleware])
    quick = create_agent(server.openai(), middleware=[middleware])
    async for _ in slow.astream({"messages": ["Hi"]}, thread(), stream_mode="messages"):
        break
    await quick.ainvoke({"messages": ["Next"]}, thread())
    assert last_sent(server)[::2] == ["Hi", "Next"]


def test_a_sync_stream_that_is_closed_keeps_its_turn(server, store):
    stream = stored_agent(server, store).stream(
        {"messages": ["Hi"]}, thread(), stream_mode="messages"
    )
    next(stream)
    stream.close()
    assert stored(store) == ["Hi", "Done."]


def test_runs_at_the_same_time_lose_no_message(server, store):
    agent, together = stored_agent(server, store), Barrier(2, timeout=20)
    server.reply = lambda call: (together.wait(), obey(call))[1]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda text: say(agent, text), ["One !a", "Two !b"]))
    assert sorted(stored(store)) == sorted([*ROUND, "Two !b", "", "echoed b", "Done."])
    server.reply = obey
    say(agent, "Three")
    assert "echoed a" in server.calls[-1].text and "echoed b" in server.calls[-1].text


@both_ways
@pytest.mark.parametrize(("first", "second"), [("ana", "bob"), ("ana", None), (None, "bob")])
def test_another_owner_is_refused_before_any_call(server, store, saver, first, second):
    agent = stored_agent(server, store, saver)
    say(agent, "One", owner=first)
    with pytest.raises(PermissionError):
        say(agent, "Intruding", owner=second)
    say(agent, "Two", owner=first)
    assert len(server.calls) == 2 and last_sent(server) == ["One", "Done.", "Two"]


@both_ways
def test_after_an_erasure_the_run_sends_and_stores_nothing(server, store, saver):
    def erasing(text: str) -> str:
        """Erase the owner."""
        return str(TokenWindowMiddleware(store=store).erase("ana", saver))

    agent = stored_agent(server, store, saver, tools=[tool("echo")(erasing)])
    with pytest.raises(HistoryChangedError):
        say(agent, "Secret !a")
    assert len(server.calls) == 1 and not store.conversations()
    say(agent, "Two")
    assert last_sent(server) == ["Two"]


def hide_names(rebuild):
    """Middleware that redacts the request alone, and puts the name back into the reply."""

    def hidden(message):
        if isinstance(message, AIMessage):
            calls = [{**call, "args": {"text": "NAME"}} for call in message.tool_calls]
            message = message.model_copy(update={"tool_calls": calls})
        text = message.text.replace("Zelda", "NAME")
        return message.model_copy(update={"content": text} | ({"id": None} if rebuild else {}))

    @wrap_model_call
    def hide(request, handler):
        response = handler(request.override(messages=list(map(hidden, request.messages))))
        response.result[0].content = response.result[0].text.replace("NAME", "Zelda")
        return response

    return hide


@both_ways
@pytest.mark.parametrize("how", ["state", "request", "rebuilt request"])
def test_what_middleware_redacts_reaches_no_model(server, store, saver, how):
    redactor = hide_names(how == "rebuilt request")
    if how == "state":
        redactor = PIIMiddleware("name", detector="Zelda", apply_to_tool_results=True)

    def owner_of(text: str) -> str:
        """Say whose a thing is."""
        return "The kayak is Zelda's."

    tools = [tool("echo")(owner_of)]
    agent = stored_agent(server, store, saver, redactor, tools=tools, window=OWNER_WIDE)
    server.reply = lambda call: "The kayak is NAME's." if (r := obey(call)) == "Done." else r
    say(agent, "Zelda has a kayak !a")
    say(agent, "Whose kayak?")
    say(stored_agent(server, store, saver, window=OWNER_WIDE), "Whose kayak?", "other")

    assert all(
        "has a kayak" in call.text and "Zelda" not in str(call.body) for call in server.calls
    )
    assert ("Zelda has" in stored(store)[0]) == (how != "state")


def test_a_reply_that_a_guardrail_replaces_is_stored_as_replaced(server, store):
    @after_agent
    def guard(state, runtime):
        return {"messages": [AIMessage("Withheld.", id=state["messages"][-1].id)]}

    say(stored_agent(server, store, None, guard), "One")
    assert stored(store) == ["One", "Withheld."]


@both_ways
def test_a_plain_chat_searches_and_reads_the_owners_other_threads(server, store, saver):
    agent = stored_agent(server, store, saver, tools=[], window=OWNER_WIDE, history_tools="always")
    say(agent, "I parked on level 4.", "1")
    say(agent, "I parked on level 9.", "2", "bob")

    def look(call):
        last = call.messages[-1]
        if last["role"] == "user":
            return Reply("", [("search_history", {"query": "parked"})])
        if len(call.messages) == 3:
            return Reply("", [("read_history", {"ref": re.search(r"#(\S+)", last["content"])[1]})])
        return "Level 4."

    server.reply = look
    _, _, found, _, page, _ = say(agent, "Where is my car?", "3")["messages"]
    assert "level 4" in found.text and "level 4" in page.text
    assert "level 9" not in server.calls[-1].text


@both_ways
def test_facts_come_from_the_owners_other_threads(server, store, saver):
    agent = stored_agent(server, store, saver, window=TokenWindow(strategy=Facts(Scripted())))
    say(agent, "I am allergic to nuts.", "1")
    say(agent, "Suggest a cake.", "2")
    assert "allergic to nuts" in server.calls[-1].text
    say(agent, "Suggest a cake.", "3", "bob")
    assert "nuts" not in server.calls[-1].text


@both_ways
def test_another_worker_finds_the_summary(server, tmp_path, saver):
    for worker, messages in enumerate([[*chat(60), "One"], ["Two"]]):
        with open_store(f"sqlite:///{tmp_path}/chat.db") as store:
            if not (worker or saver):
                store.append("t", messages[:-1])
            writer = server.openai("gpt-4.1-mini")
            window = TokenWindow(strategy=Summarize(writer, ahead=False), max_input_tokens=2000)
            agent = stored_agent(server, store, saver, window=window)
            server.reply = lambda call: "The gist." if "4.1" in call.body["model"] else "Done."
            server.calls.clear()
            agent.invoke({"messages": messages if saver else messages[-1:]}, thread(owner=None))
    assert len(server.calls) == 1 and "The gist." in server.calls[0].text


def test_middleware_that_adds_a_message_costs_no_more_summaries(server, store, saver):
    @wrap_model_call
    def add_context(request, handler):
        return handler(request.override(messages=[HumanMessage("Context."), *request.messages]))

    window = TokenWindow(
        strategy=Summarize(server.openai("gpt-4.1-mini"), ahead=False), max_input_tokens=2000
    )
    agent = stored_agent(server, store, saver, add_context, window=window)
    server.reply = lambda call: "The gist." if "4.1" in call.body["model"] else "Done."
    agent.invoke({"messages": [*chat(60), "One"]}, thread())
    server.calls.clear()
    say(agent, "Two")
    assert len(server.calls) == 1 and "The gist." in server.calls[0].text


def test_quotes_are_dated_in_the_runs_timezone(server, store):
    late = {"created_at": "2026-03-01T23:30:00+00:00"}
    store.append("old", [HumanMessage("I parked on level 4.", response_metadata=late)])
    store.update("old", owner="ana")
    say(stored_agent(server, store, window=OWNER_WIDE), "Where did I park?", timezone="Asia/Tokyo")
    assert "level 4" in server.calls[0].text and "2026-03-02" in server.calls[0].text


@both_ways
@needs("deepagents", "0.7", "cannot replace a middleware by its name")
def test_a_sub_agents_messages_stay_out_of_the_conversation(server, store, saver):
    fitting = TokenWindowMiddleware(OWNER_WIDE, store=store, name="SummarizationMiddleware")
    agent = create_deep_agent(server.openai(), [echo], middleware=[fitting], checkpointer=saver)
    task = {"description": "Errand !inner", "subagent_type": "general-purpose"}
    server.reply = lambda call: (
        Reply("", [("task", task)]) if len(server.calls) == 2 else obey(call)
    )
    say(agent, "Hello")
    say(agent, "Delegate")
    assert stored(store) == ["Hello", "Done.", "Delegate", "", "Done.", "Done."]
    inner = [call for call in server.calls if "echoed inner" in call.text]
    assert len(inner) == 1 and "Delegate" not in inner[0].text


@both_ways
def test_an_agent_that_is_a_node_of_a_plain_graph(server, store, saver):
    graph = StateGraph(MessagesState).add_node("agent", stored_agent(server, store))
    graph = graph.add_edge(START, "agent").compile(checkpointer=saver)
    say(graph, "One !a")
    with pytest.raises(PermissionError):
        say(graph, "Intruding", owner="bob")
    say(graph, "Two")
    assert stored(store) == [*ROUND, "Two", "Done."] and len(server.calls[-1].messages) == 5


def test_a_setting_that_cannot_work_names_what_is_missing(server, store, saver):
    with pytest.raises(ValueError, match="store="):
        TokenWindowMiddleware(OWNER_WIDE)
    with pytest.raises(ValueError, match="store="):
        HistoryTools(OWNER_WIDE).bind_tools(server.openai(), [echo])
    with pytest.raises(ValueError, match="store="):
        say(stored_agent(server, None, window=TokenWindow(strategy=Facts)), "Hi")
    with pytest.raises(ValueError, match="store="):
        say(stored_agent(server, None), "Hi", rewind_to=0)
    with pytest.raises(ValueError, match="store="):
        TokenWindowMiddleware().erase("ana")
    with pytest.raises(ValueError, match="thread_id"):
        stored_agent(server, store).invoke({"messages": ["Hi"]})
    with pytest.raises(ValueError, match="checkpoint_id"):
        say(stored_agent(server, store, saver), "Hi", rewind_to=0)
    assert not server.calls


@pytest.mark.parametrize("hook", ["before_agent", "abefore_agent", "after_agent", "aafter_agent"])
def test_a_subclass_is_told_that_a_store_would_hide_its_hook(hook):
    own = type("Own", (TokenWindowMiddleware,), {hook: lambda self, state, runtime: None})
    assert own().name == "Own"
    with pytest.raises(TypeError, match=f"Own.{hook}"):
        own(store="sqlite:///:memory:")
