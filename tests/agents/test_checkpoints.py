"""The store follows a checkpointer, owners hold in it, and its size follows the run's."""

from datetime import timedelta
from typing import Annotated
from uuid import UUID

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import MessagesState, StateGraph, add_messages
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command

from langchain_tokenwindow import TokenWindow
from langchain_tokenwindow.middleware import TokenWindowMiddleware
from langchain_tokenwindow.stores.types import HistoryChangedError
from tests.agents.support import echo, last_sent, obey, say, stored, stored_agent, thread
from tests.support.chats import empty_cache
from tests.support.server import Reply
from tests.support.versions import needs

each_saver = pytest.mark.parametrize("saver", ["sqlite", "postgres"], indirect=True)
keeps_deltas = needs("langgraph", "1.2.25", "gets whole checkpoints")
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


def edit(name, **arguments):
    action = {"name": name, "args": arguments}
    return Command(resume={"decisions": [{"type": "edit", "edited_action": action}]})


def texts(agent):
    return [message.text for message in agent.get_state(thread()).values["messages"]]


def after_turn(agent, messages):
    """The id of the checkpoint that ended the turn which left so many messages."""
    history = agent.get_state_history(thread())
    found = next(s for s in history if not s.next and len(s.values["messages"]) == messages)
    return found.config["configurable"]["checkpoint_id"]


@each_saver
def test_the_store_follows_interrupts_time_travel_and_removals(server, store, saver):
    agent = stored_agent(server, store, saver, HumanInTheLoopMiddleware({"echo": True}))
    first = say(agent, "One")["messages"]
    say(agent, "Two !a")
    assert stored(store) == texts(agent) == ["One", "Done.", "Two !a", ""]
    agent.invoke(edit("echo", text="b"), thread())
    assert store.read("t").messages == agent.get_state(thread()).values["messages"]
    assert "echoed b" in stored(store)[4]

    say(agent, "Instead", checkpoint_id=after_turn(agent, 2))
    assert stored(store) == ["One", "Done.", "Instead", "Done."]
    times = store.read("t").times
    agent.update_state(thread(owner=None), {"messages": [RemoveMessage(m.id) for m in first]})
    say(agent, "Three")
    assert stored(store) == texts(agent) == ["Instead", "Done.", "Three", "Done."]
    assert store.read("t").times[:2] == times[2:]


@each_saver
def test_an_older_thread_is_taken_in_for_the_owner_that_it_names(server, store, saver):
    server.reply = obey
    before = create_agent(server.openai(), [echo], checkpointer=saver)
    say(before, "One")
    say(before, "Nobody's", "unowned", None)
    agent = stored_agent(server, store, saver)
    with pytest.raises(PermissionError):
        say(agent, "Intruding", owner="bob")
    say(agent, "Two")
    assert stored(store) == ["One", "Done.", "Two", "Done."]
    say(agent, "Mine", "unowned")
    assert stored(store, "unowned") == ["Nobody's", "Done.", "Mine", "Done."]


def test_a_conversation_with_no_checkpoints_fills_the_state(server, store, saver):
    store.append("t", ["One", ("ai", "Done.")])
    store.update("t", owner="ana")
    agent = stored_agent(server, store, saver)
    with pytest.raises(PermissionError):
        say(agent, "Intruding", owner="bob")
    say(agent, "Two")
    assert stored(store) == texts(agent) == ["One", "Done.", "Two", "Done."]


@each_saver
@pytest.mark.parametrize("how", ["input", "overwrite", "time travel", "update", "abandoned"])
def test_nothing_that_an_intruder_writes_reaches_a_later_request(server, store, saver, how):
    agent = stored_agent(server, store, saver)
    asked = say(agent, "One")["messages"][0]
    say(agent, "Two")
    given = {"messages": [HumanMessage("Intruding", id=asked.id if how == "overwrite" else None)]}
    if how == "update":
        agent.update_state(thread(owner="bob"), given)
    elif how == "abandoned":  # The run would end before the middleware is reached.
        with pytest.raises(PermissionError):
            agent.invoke(given, thread(owner="bob"), interrupt_before="*")
    else:
        back = {"checkpoint_id": after_turn(agent, 2)} if how == "time travel" else {}
        with pytest.raises(PermissionError):
            agent.invoke(given, thread(owner="bob", **back))
        assert texts(agent) == ["One", "Done.", "Two", "Done."]
    say(agent, "Three")
    assert last_sent(server) == stored(store)[:-1] == ["One", "Done.", "Two", "Done.", "Three"]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("owners", [("ana", "bob"), (UUID(int=1), UUID(int=2)), (7, None)], ids=str)
def test_owners_of_any_type_hold_at_any_durability(server, store, saver, durability, owners):
    agent, (owner, other) = stored_agent(server, store, saver), owners

    def turn(text, who):
        agent.invoke({"messages": [text]}, thread(owner=who), durability=durability)

    turn("One", owner)
    with pytest.raises(PermissionError):
        turn("Intruding", other)
    turn("Two", owner)
    assert last_sent(server) == ["One", "Done.", "Two"]


@each_saver
@pytest.mark.parametrize("how", ["resume", "input", "update"])
def test_an_intruder_cannot_answer_or_cancel_an_interrupt(server, store, saver, how):
    agent = stored_agent(server, store, saver, HumanInTheLoopMiddleware({"echo": True}))
    say(agent, "One !a")
    if how == "update":
        agent.update_state(thread(owner="bob"), {"messages": ["Intruding"]})
        with pytest.raises(HistoryChangedError, match="run it again"):
            agent.invoke(APPROVE, thread())
    else:
        given = edit("echo", text="Intruding") if how == "resume" else {"messages": ["Intruding"]}
        with pytest.raises(PermissionError):
            agent.invoke(given, thread(owner="bob"))
    agent.invoke(APPROVE, thread())
    assert stored(store) == ["One !a", "", "echoed a", "Done."]
    assert not any("Intruding" in str(call.body) for call in server.calls)


@pytest.mark.parametrize("other", ["bob", None])
@pytest.mark.parametrize("kind", ["stored", "erased", "older than the store", "no store"])
async def test_another_owner_is_shown_nothing_and_writes_nothing(server, store, kind, other):
    saver = InMemorySaver()
    agent = stored_agent(server, None if kind == "no store" else store, saver)
    is_older = kind == "older than the store"
    say(create_agent(server.openai(), checkpointer=saver) if is_older else agent, "Secret")
    if kind == "erased":
        store.erase("ana")
    config, given, shown = thread(owner=other), {"messages": ["Intruding"]}, []
    checkpoints = list(saver.list(None))

    for start in (None, given, Command(update=given)):
        with pytest.raises(PermissionError):
            agent.invoke(start, config)
        with pytest.raises(PermissionError):
            shown += agent.stream(start, config, stream_mode=["values", "debug"])
        with pytest.raises(PermissionError):
            await agent.with_config(config).ainvoke(start)
        with pytest.raises(PermissionError):
            async for event in agent.astream_events(start, config):
                shown.append(event)
    assert shown == [] and list(saver.list(None)) == checkpoints


def test_an_agent_without_the_middleware_is_langchains_own(server):
    assert type(create_agent(server.openai())) is CompiledStateGraph


@each_saver
def test_an_intruders_input_to_an_outer_graph_is_undone(server, store, saver):
    graph = StateGraph(MessagesState).add_node("agent", stored_agent(server, store))
    outer = graph.set_entry_point("agent").compile(saver)
    say(outer, "One")
    with pytest.raises(PermissionError):
        say(outer, "Intruding", owner="bob")
    say(outer, "Two")
    assert last_sent(server) == ["One", "Done.", "Two"]


def test_a_thread_goes_on_with_the_owner_that_it_is_given_to(server, store, saver):
    agent = stored_agent(server, store, saver)
    say(agent, "One")
    store.update("t", owner="bob")
    with pytest.raises(PermissionError):
        say(agent, "Intruding")
    say(agent, "Two", owner="bob")
    assert last_sent(server) == ["One", "Done.", "Two"]


def test_with_no_store_a_thread_is_still_its_owners(server, saver):
    agent = stored_agent(server, None, saver)
    say(agent, "One")
    for other in ("bob", None):
        with pytest.raises(PermissionError):
            say(agent, "Intruding", owner=other)
    say(agent, "Two")
    assert last_sent(server) == ["One", "Done.", "Two"]


@each_saver
@pytest.mark.parametrize("how", ["erase", "expire"])
def test_a_removed_thread_is_never_copied_back_or_opened(server, store, saver, how, caplog):
    agent = stored_agent(server, store, saver)
    say(agent, "Secret")
    old = [
        each.config["configurable"]["checkpoint_id"] for each in agent.get_state_history(thread())
    ]
    assert store.erase("ana") if how == "erase" else store.expire(timedelta(microseconds=1))

    with pytest.raises(PermissionError):
        say(agent, "Intruding", owner="bob")
    say(agent, "Anew")
    assert stored(store) == ["Anew", "Done."] and "'t' was removed" in caplog.text
    for checkpoint in old[2:]:
        with pytest.raises(HistoryChangedError):
            agent.invoke(None, thread(checkpoint_id=checkpoint))
    with pytest.raises(HistoryChangedError):
        say(agent, "Again", checkpoint_id=old[0])
    say(agent, "Again")
    assert not any("Secret" in call.text for call in server.calls[1:])
    assert stored(store) == ["Anew", "Done.", "Again", "Done."]


@each_saver
def test_erase_deletes_an_owners_checkpoints_and_no_others(server, store, saver):
    agent = stored_agent(server, store, saver)
    for name, owner in (("kept", "bob"), ("live", "ana"), ("cleared", "ana"), ("given", "ana")):
        say(agent, "Hi", name, owner)
    store.clear("cleared")
    store.update("given", owner="bob")
    assert TokenWindowMiddleware(store=store).erase("ana", saver) == 1
    assert {each.config["configurable"]["thread_id"] for each in saver.list(None)} == {
        "kept",
        "given",
    }


async def test_an_async_checkpointer(server, store):
    async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
        agent = stored_agent(server, store, saver)
        await agent.ainvoke({"messages": ["One"]}, thread())
        with pytest.raises(PermissionError):
            await agent.ainvoke({"messages": ["Intruding"]}, thread(owner="bob"))
        await agent.ainvoke({"messages": ["Two"]}, thread())
        assert last_sent(server) == ["One", "Done.", "Two"]
        assert await TokenWindowMiddleware(store=store).aerase("ana", saver) == 1
        assert not [each async for each in saver.alist(None)]


def test_an_edited_history_call_is_answered_from_the_store(server, store, saver):
    review = HumanInTheLoopMiddleware({"read_history": True})
    agent = stored_agent(server, store, saver, review)
    say(agent, "The code is 4711.")
    server.reply = Reply("", [("read_history", {"ref": 1})])
    say(agent, "What was it?")
    server.reply = "Done."
    with empty_cache():
        assert "4711" in agent.invoke(edit("read_history", ref=0), thread())["messages"][-2].text


@keeps_deltas
def test_checkpoints_grow_in_proportion_to_the_run(server, saver):
    def long_echo(text: str) -> str:
        """Give a long text."""
        return f"{text} " * 1000

    long_echo.__name__, sizes = "echo", [0]
    agent = stored_agent(server, None, saver, tools=[long_echo])
    for _ in range(2):
        say(agent, " !page" * 10)
        sizes.append(saver.conn.execute("PRAGMA page_count").fetchone()[0])
    assert sizes[2] < 2.2 * sizes[1]


@each_saver
def test_a_thread_opens_before_and_after_the_middleware(server, store, saver):
    ours = stored_agent(server, store, saver)
    plain = create_agent(server.openai(), [echo], checkpointer=saver)
    for agent, text in ((plain, "One"), (ours, "Two"), (plain, "Three"), (ours, "Four")):
        say(agent, text)
    assert last_sent(server)[::2] == stored(store)[::2] == ["One", "Two", "Three", "Four"]


@keeps_deltas
def test_only_agents_with_the_middleware_and_the_default_messages_get_deltas(server):
    class More(AgentState):
        city: str

    class Own(AgentState):
        messages: Annotated[list, add_messages]

    def has_deltas(*middleware, **options):
        agent = create_agent(server.openai(), middleware=middleware, **options)
        return isinstance(agent.channels["messages"], DeltaChannel)

    ours = TokenWindowMiddleware()
    assert has_deltas(ours) and has_deltas(ours, state_schema=More)
    assert not has_deltas() and not has_deltas(ours, state_schema=Own)


@each_saver
def test_only_the_owners_update_that_runs_no_step_reaches_a_later_request(server, store, saver):
    agent = stored_agent(server, store, saver)
    say(agent, "One")
    with pytest.raises(PermissionError):
        agent.invoke(Command(update={"messages": [("user", "Bob was here")]}), thread(owner="bob"))
    agent.invoke(Command(update={"messages": [("user", "Ana was here")]}), thread())
    say(agent, "Two")
    assert last_sent(server) == ["One", "Done.", "Ana was here", "Two"]


@each_saver
@pytest.mark.parametrize("first_owner", [None, "ana"])
def test_erase_takes_threads_that_the_store_has_not_yet_seen(server, store, saver, first_owner):
    say(create_agent(server.openai(), checkpointer=saver), "Secret", owner=first_owner)
    say(create_agent(server.openai(), checkpointer=saver), "Mine", "other", owner="bob")
    if first_owner is None:
        store.update("t", owner="ana")
    TokenWindowMiddleware(TokenWindow(), store=store).erase("ana", saver)
    assert saver.get_tuple(thread()) is None and saver.get_tuple(thread("other"))
