"""Whole turns on each store: fresh, flat, bounded and never blocking."""

import asyncio
import gc
import signal
import sys
import threading

import psycopg
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from langchain_tokenwindow import RunnableWithMemory, TokenWindow, WindowedChatHistory
from langchain_tokenwindow.stores import builtin
from langchain_tokenwindow.stores.backend import Write
from langchain_tokenwindow.stores.conversation import open_stored
from langchain_tokenwindow.stores.opening import open_store
from langchain_tokenwindow.stores.sql import _READ
from langchain_tokenwindow.stores.types import StoreError
from langchain_tokenwindow.transcript.receipt import with_sent
from langchain_tokenwindow.transcript.transcript import Transcript
from tests.stores.helpers import run_processes, turn, turns_in
from tests.support.chats import empty_cache

ANA = {"configurable": {"session_id": "ana"}}


@pytest.fixture
def model(server):
    return ChatOpenAI(model="gpt-4o-mini", base_url=server.url, api_key="key")


@pytest.fixture
def window():
    return TokenWindow("gpt-4o-mini", max_input_tokens=1000)


@pytest.fixture
def decoded(monkeypatch):
    """Every message that is read from a store."""
    bodies, decode = [], builtin.decode
    monkeypatch.setattr(builtin, "decode", lambda body: bodies.append(body) or decode(body))
    return bodies


def test_a_worker_sees_anothers_writes_and_clears(url, window):
    def elsewhere(action):
        run_processes(lambda _: action(WindowedChatHistory("ana", window, store=url)), 1)

    history = WindowedChatHistory("ana", window, store=url)
    history.add_messages(turn(1))
    assert history.messages == turn(1)
    elsewhere(lambda other: other.add_messages(turn(2)))
    assert history.messages == turn(1) + turn(2)
    elsewhere(lambda other: (other.clear(), other.add_messages(turn(3) + turn(4))))
    assert history.messages == turn(3) + turn(4)
    elsewhere(lambda other: other.clear())
    assert history.messages == []


def test_forked_workers_serve_async_calls(new_url, window):
    history = WindowedChatHistory("ana", window, store=new_url("sqlite"))
    asyncio.run(history.aadd_messages(turn("parent")))

    def serve(number):
        asyncio.run(asyncio.wait_for(history.aadd_messages(turn(number)), 5))

    run_processes(serve, 2)
    assert sorted(turns_in(history.transcript)) == ["0", "1", "parent"]


def test_a_turn_reads_only_new_messages(own_store, model, window, decoded):
    own_store.append("ana", [message for number in range(500) for message in turn(number)])
    chat = RunnableWithMemory(model, window, store=own_store)
    chat.invoke("Hello", ANA)
    decoded.clear()
    for _ in range(10):
        chat.invoke("Hello", ANA)
    assert len(decoded) <= 2 * 10


def test_opening_reads_no_more_of_a_long_conversation(model, window, decoded):
    chat, read = RunnableWithMemory(model, window), []
    for length in (1000, 20_000):
        chat.store.append(length, turn(1) * (length // 2))
        decoded.clear()
        chat.invoke("Hello", {"configurable": {"session_id": length}})
        read.append(len(decoded))
    assert read[1] <= 2 * read[0]
    assert max(read) < 1500


def test_postgres_finds_new_messages_by_index(new_url):
    url = new_url("postgres")
    with open_store(url) as store, psycopg.connect(url) as database:
        store.append("ana", turn(1) * 2500)
        database.execute("ANALYZE tokenwindow_conversations, tokenwindow_messages")
        sql = _READ.replace(":slot", "'ana'").replace(":start", "4998").replace(":stop", "9999")
        plan = str(database.execute(f"EXPLAIN {sql}").fetchall())
    assert "tokenwindow_messages_pkey" in plan
    assert "Seq Scan on tokenwindow_messages" not in plan


@empty_cache(2**18)
def test_many_conversations_keep_memory_bounded(new_url, window):
    store, blocks = open_store(new_url("sqlite")), []
    messages = [HumanMessage("Hello " * 50), AIMessage("Hi " * 100)]
    for number in range(600):
        history = WindowedChatHistory(number, window, store=store)
        history.add_messages(messages)
        assert len(history.messages) == 2
        if number in (199, 599):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 400  # Less than one object for each further conversation.


async def test_async_calls_leave_the_event_loop_free(own_store, model, window, monkeypatch):
    """Each store call waits for the loop to run, which it could not if the call were on it."""
    loop, calls = asyncio.get_running_loop(), set()

    def watched(name, method):
        def call(*args):
            loop_ran = threading.Event()
            loop.call_soon_threadsafe(loop_ran.set)
            assert loop_ran.wait(10)
            calls.add(name)
            return method(*args)

        return call

    names = {"read", "write", "remove"}
    for name in [*names, "get_notes", "put_notes"]:
        monkeypatch.setattr(
            own_store._backend, name, watched(name, getattr(own_store._backend, name))
        )
    chat = RunnableWithMemory(model, window, store=own_store)
    await chat.ainvoke("Hello", ANA)
    assert [chunk async for chunk in chat.astream("Again", ANA)]
    await chat.history("ana").aadd_messages(turn(1))
    assert len(await chat.history("ana").aget_messages()) == 6
    await chat.history("ana").aclear()
    assert calls >= names


@pytest.mark.parametrize("store", ["sqlite", "sqlite-engine", "postgres"], indirect=True)
def test_a_stream_that_is_collected_during_a_write_is_saved_after_it(store, model, window):
    def process(_):
        signal.alarm(30)  # Ends a deadlock.
        gc.disable()
        chat = RunnableWithMemory(model, window, store=store)
        cycle = [chat.stream("Left", ANA)]
        cycle.append(cycle)
        next(chunk for chunk in cycle[0] if chunk.text)
        del cycle

        def collect_midway(write, old):
            Write.updated = updated
            gc.collect()
            return updated(write, old)

        updated, Write.updated = Write.updated, collect_midway
        store.append("ana", turn(1))
        chat.invoke("Next", ANA)

    run_processes(process, 1)
    messages = store.read("ana").messages
    assert [message.text for message in messages[::2]] == ["Q 1", "Left", "Next"]
    assert messages[3].response_metadata["interrupted"]


def test_a_structured_reply_is_saved(own_store, server, model, window):
    class Answer(BaseModel):
        city: str

    server.reply = '{"city": "Kyoto"}'
    chat = RunnableWithMemory(model.with_structured_output(Answer), window, store=own_store)
    assert chat.invoke("Where?", ANA) == chat.invoke("Sure?", ANA) == Answer(city="Kyoto")
    assert own_store.read("ana").messages[1].content == server.reply


def test_scattered_messages_are_loaded_in_one_query(url, monkeypatch):
    store = open_store(url)
    redacted = with_sent(HumanMessage("Secret"), "[Left out.]")
    store.append("chat", [redacted, *(HumanMessage(f"Message {n}") for n in range(1, 500))])
    times = store.read("chat").times
    transcript = Transcript(stored=open_stored(store, "chat"))
    transcript.load([300, 0, 7, 7, 499, 500])
    monkeypatch.setattr(store._backend, "read", None)
    assert [transcript[n].text for n in (0, 7, 300)] == ["[Left out.]", "Message 7", "Message 300"]
    assert transcript.time(300) == times[300]
    monkeypatch.undo()
    store.clear("chat")
    store.append("chat", ["Another conversation"] * 500)
    with pytest.raises(StoreError, match="during this turn"):
        transcript.load([8])
