"""Owners, edits, times, streams that stop, and what wins over a turn in flight."""

import asyncio
import gc
import time
from datetime import UTC, datetime, timedelta
from functools import partial

import httpx
import pytest
from langchain_core.documents import Document
from langchain_core.messages import HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough

from langchain_tokenwindow import InMemoryStore, Recall, RunnableWithMemory, Strategy, TokenWindow
from tests.memory.histories import Own
from tests.support.chats import MODEL, Scripted, chat, session, text_of
from tests.support.server import Handler

PROMPT = ChatPromptTemplate([("placeholder", "{history}"), ("human", "{input}")])
WINDOW = TokenWindow(MODEL, max_input_tokens=2000)


def turn(**configurable):
    return {"configurable": {"session_id": "ana", **configurable}}


def said(chain):
    return [message.content for message in chain.history("ana").transcript]


@pytest.fixture(params=["store", "own history"])
def store(request):
    history = Own()
    return InMemoryStore() if request.param == "store" else lambda _: history


async def test_another_owner_is_refused_before_anything_is_read_or_sent():
    class Watched(InMemoryStore):
        def read(self, *args):
            page = super().read(*args)
            read.extend(page.messages)
            return page

    model, read = Scripted(), []
    chain = RunnableWithMemory(model, WINDOW, store=Watched())
    chain.invoke("Mine.", turn(owner=7))
    theirs = chain.history("ana", owner="eve")
    for attempt in (
        lambda: chain.invoke("Hi", turn(owner="eve", rewind_to=0)),
        lambda: list(chain.stream("Hi", turn(owner="eve"))),
        lambda: theirs.messages,
        lambda: theirs.transcript,
        lambda: theirs.add_user_message("Hi"),
        theirs.clear,
    ):
        with pytest.raises(PermissionError):
            attempt()
    with pytest.raises(PermissionError):
        await chain.ainvoke("Hi", turn(owner="eve"))
    assert not read and len(model.requests) == 1
    assert len(chain.history("ana", owner="7").transcript) == 2


def test_reading_a_conversation_does_not_claim_it():
    chain = RunnableWithMemory(Scripted(), WINDOW)
    assert chain.history("ana", owner="eve").messages == []
    chain.history("ana", owner="bob").add_user_message("Mine.")
    assert chain.store.read("ana").owner == "bob"


@pytest.mark.parametrize("key", ["owner", "rewind_to"])
def test_a_history_function_says_what_it_cannot_do(key):
    chain = RunnableWithMemory(Scripted(), WINDOW, store=lambda _: Own())
    with pytest.raises(NotImplementedError, match=key):
        chain.invoke("Hi", turn(**{key: 1}))


@pytest.mark.parametrize("to", [2, -4, "second"])
async def test_an_edit_replaces_the_rest_only_once_it_has_worked(to):
    model = Scripted(reply="OK")
    chain = RunnableWithMemory(model, WINDOW)
    for text in ("One", HumanMessage("Two", id="second"), "Three"):
        chain.invoke(text, session())
    model.reply = lambda messages: 1 / 0
    with pytest.raises(ZeroDivisionError):
        chain.invoke("Edited", turn(rewind_to=to))
    assert said(chain)[::2] == ["One", "Two", "Three"]
    model.reply = "New"
    [chunk async for chunk in chain.astream("Edited", turn(rewind_to=to))]
    chain.invoke("Next", session())
    assert text_of(model.requests[-2]) == "One\nOK\nEdited"
    assert said(chain) == [*text_of(model.requests[-1]).split("\n"), "New"]
    assert said(chain)[::2] == ["One", "Edited", "Next"]


def test_a_rewind_to_the_start_and_to_nowhere():
    chain = RunnableWithMemory(Scripted(reply="OK"), WINDOW)
    chain.invoke("One", session())
    chain.invoke("Again", turn(rewind_to=0))
    with pytest.raises(ValueError):
        chain.invoke("Lost", turn(rewind_to="unknown"))
    assert said(chain) == ["Again", "OK"]


def test_a_question_is_stored_with_the_time_at_which_it_was_asked():
    answered = []
    model = Scripted(reply=lambda _: answered.append(datetime.now(UTC)) or time.sleep(0.01) or "OK")
    chain = RunnableWithMemory(model, WINDOW)
    chain.invoke("Hi", session())
    chain.invoke([HumanMessage("Old", response_metadata={"created_at": "2020-01-02"})], session())
    page = chain.store.read("ana")
    assert page.times[0] < answered[0] < page.times[1] and page.messages[0] == HumanMessage("Hi")
    assert page.times[2] == datetime(2020, 1, 2, tzinfo=UTC)


def test_a_strategy_is_told_the_owner_and_the_zone():
    class Profile(Strategy):
        when = "always"

        def recall(self, past):
            seen.append((past.owner, past.session_id, past.timezone.utcoffset(past.now)))
            return Recall()

    seen = []
    chain = RunnableWithMemory(Scripted(), TokenWindow(MODEL, strategy=Profile))
    chain.invoke("Hi", turn(owner=7, timezone="Asia/Tokyo"))
    assert seen == [("7", "ana", timedelta(hours=9))]
    with pytest.raises(ValueError, match="timezone"):
        chain.invoke("Hi", turn(timezone="Mars"))


@pytest.mark.parametrize("held", [False, True])
async def test_a_stream_that_was_left_is_saved_before_the_next_turn(store, held):
    model, streams = Scripted(reply="one two"), []
    chain = RunnableWithMemory(PROMPT | model, WINDOW, store=store)

    def opened(stream):
        streams.extend([stream] * held)
        return stream

    for _ in opened(chain.stream({"input": "A"}, session())):
        break
    async for _ in opened(chain.astream({"input": "B"}, session())):
        break
    await chain.ainvoke({"input": "C"}, session())
    assert text_of(model.requests[-1]) == "A\none\nB\none\nC"
    if held:
        streams[0].close()
        await streams[1].aclose()
    await asyncio.sleep(0.02)
    assert said(chain) == ["A", "one", "B", "one", "C", "one two"]
    stopped = chain.history("ana").transcript[3].response_metadata
    assert stopped["interrupted"] and stopped["tokenwindow"]["budget"] == 2000


async def test_a_cancelled_task_is_saved_before_a_turn_that_does_not_wait_for_it():
    class Stalling(Scripted):
        async def _astream(self, messages, **kwargs):
            yield next(self._stream(messages))
            await asyncio.Event().wait()

    async def listen():
        async for _ in chain.astream({"input": "A"}, session()):
            heard.set()

    model, heard = Stalling(reply="one two"), asyncio.Event()
    chain = RunnableWithMemory(PROMPT | model | StrOutputParser(), WINDOW)
    task = asyncio.create_task(listen())
    await heard.wait()
    task.cancel()
    await chain.ainvoke({"input": "B"}, session())
    await asyncio.wait([task])
    assert text_of(model.requests[-1]) == "A\none\nB" and len(said(chain)) == 4


def test_a_slow_reader_that_comes_back_is_saved_whole_and_once():
    chain = RunnableWithMemory(Scripted(reply="one two"), WINDOW)
    slow = chain.stream("A", session())
    next(slow)
    chain.invoke("B", session())
    list(slow)
    assert said(chain) == ["B", "one two", "A", "one two"]


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (lambda chain: chain.invoke("Edited", turn(rewind_to=2)), ["A", "Edited"]),
        (lambda chain: chain.store.delete_turn("ana", 2), ["A", "C"]),
        (lambda chain: chain.store.delete_turn("ana", 0), ["C", "B"]),
    ],
)
def test_a_slow_reader_neither_brings_back_nor_repeats_a_turn(change, left):
    chain = RunnableWithMemory(Scripted(reply="one two"), WINDOW)
    chain.invoke("A", session())
    slow = chain.stream("B", session())
    next(slow)
    chain.invoke("C", session())
    change(chain)
    list(slow)
    assert said(chain)[::2] == left


async def test_a_regeneration_that_is_stopped_before_any_text_keeps_the_old_reply():
    chain = RunnableWithMemory(Scripted(reply=" late"), WINDOW)
    chain.history("ana").add_messages([("user", "Hi"), ("ai", "Old")])
    stream = chain.astream("Hi", turn(rewind_to=0))
    assert (await anext(stream)).text == ""
    await stream.aclose()
    assert said(chain) == ["Hi", "Old"]


PARSED = {
    "inside": lambda remember, chain: remember(chain | StrOutputParser()),
    "outside": lambda remember, chain: remember(chain) | StrOutputParser(),
    "twice": lambda remember, chain: remember(chain) | StrOutputParser() | StrOutputParser(),
    "piped": lambda remember, chain: remember(chain).pipe(StrOutputParser()).with_config(tags=[]),
    "after a function": lambda remember, chain: dict | remember(chain) | StrOutputParser(),
    "after a step": lambda remember, chain: (
        (RunnablePassthrough() | RunnablePassthrough()) | (remember(chain) | StrOutputParser())
    ),
}


@pytest.mark.parametrize("shape", PARSED)
def test_closing_a_parsed_stream_stops_the_model(shape):
    class Counting(Scripted):
        def _stream(self, messages, *args, **kwargs):
            for chunk in super()._stream(messages):
                made.append(chunk)
                yield chunk

    made, store = [], InMemoryStore()
    remember = partial(RunnableWithMemory, window=WINDOW, store=store)
    chain = PARSED[shape](remember, PROMPT | Counting(reply="word " * 99))
    stream = chain.stream({"input": "Hi"}, session())
    next(stream)
    stream.close()
    _, reply = store.read("ana").messages
    assert len(made) < 4 and reply.text == "word" and reply.response_metadata["interrupted"]
    assert "".join(chain.stream({"input": "Again"}, session())) == "word " * 99


@pytest.mark.parametrize("held", [False, True])
async def test_events_that_were_left_are_saved_before_the_next_turn(held):
    class Stalling(Scripted):
        async def _astream(self, messages, **kwargs):
            yield next(self._stream(messages))
            await asyncio.Event().wait()

    model = Stalling(reply="one two")
    chain = RunnableWithMemory(model, WINDOW)
    events = chain.astream_events("A", session())
    async for event in events:
        if event["event"] == "on_chain_stream":
            break
    events = events if held else None
    await chain.ainvoke("B", session())
    if held:
        await events.aclose()
    assert text_of(model.requests[-1]) == "A\none\nB" and len(said(chain)) == 4


@pytest.mark.parametrize("first", [False, True])
def test_clear_wins_over_a_turn_in_flight(store, first):
    chain = RunnableWithMemory(Scripted(reply="one two"), WINDOW, store=store)
    chain.history("ana").add_messages([] if first else chat(1))
    left, finished = chain.stream("Secret", session()), chain.stream("Secret", session())
    next(left), next(finished)
    chain.history("ana").clear()
    left.close(), list(finished)
    chain.invoke("New", session())
    assert said(chain) == ["New", "one two"]


@pytest.mark.parametrize("remove", [lambda s: s.clear("ana"), lambda s: s.erase("me")])
def test_the_stores_clear_and_erase_win_too(remove):
    store = InMemoryStore()
    chain = RunnableWithMemory(Scripted(reply=lambda _: str(remove(store))), WINDOW, store=store)
    assert chain.invoke("Secret", turn(owner="me")).text
    assert said(chain) == []


def test_clear_leaves_no_message_in_memory(store):
    def copying(value):
        return [message.model_copy() for message in value.to_messages()]

    chain = RunnableWithMemory(PROMPT | copying | Scripted(), WINDOW, store=store)
    chain.history("ana").add_messages(chat(100, tag="zebra "))
    chain.invoke({"input": "Hi"}, session())
    chain.runnable.last.requests.clear()
    chain.history("ana").clear()
    gc.collect()
    assert not [m for m in gc.get_objects() if type(m) is HumanMessage and "zebra q" in m.content]


@pytest.mark.parametrize(
    ("error", "saved"), [(httpx.ReadError("Reset."), ["Hi", "one"]), (ValueError("A bug."), [])]
)
async def test_only_a_dropped_connection_keeps_a_reply_that_failed(error, saved):
    class Dropping(Scripted):
        def _stream(self, messages, *args, **kwargs):
            yield next(super()._stream(messages))
            raise error

    chain = RunnableWithMemory(Dropping(reply="one two") | StrOutputParser(), WINDOW)
    with pytest.raises(type(error)):
        list(chain.stream("Hi", session()))
    with pytest.raises(type(error)):
        [chunk async for chunk in chain.astream("Hi", session())]
    assert said(chain) == saved * 2
    assert all(m.response_metadata["interrupted"] for m in chain.history("ana").transcript[1::2])


def test_a_real_connection_that_drops_keeps_what_was_shown(server, monkeypatch):
    deliver, server.reply = Handler.deliver, "one two three four five six"
    monkeypatch.setattr(Handler, "deliver", lambda *args: deliver(*args, cut=3))
    chain, shown = RunnableWithMemory(server.openai()), []
    with pytest.raises(Exception, match=r"(?i)connection"):
        shown.extend(chunk.text for chunk in chain.stream("Hi", session()))
    assert said(chain) == ["Hi", "".join(shown)] and "".join(shown) not in ("", server.reply)


@pytest.mark.parametrize("how", ["invoke", "stream", "stopped"])
def test_sources_are_kept_with_the_reply_and_never_sent(how):
    model, found = Scripted(reply="At nine."), [Document("Zebra hours.", metadata={"page": 3})]
    rag = RunnablePassthrough.assign(sources=lambda _: found).assign(
        answer=PROMPT | model | StrOutputParser()
    )
    chain = RunnableWithMemory(rag, WINDOW, keep_outputs=["sources"])
    output = (chain.invoke if how == "invoke" else chain.stream)({"input": "When?"}, session())
    if how == "stopped":
        next(chunk for chunk in output if "answer" in chunk)
        output.close()
    list(output)
    chain.invoke({"input": "Thanks."}, session())
    reply = chain.history("ana").transcript[1]
    assert reply.text == ("At" if how == "stopped" else "At nine.")
    (source,) = reply.response_metadata["outputs"]["sources"]
    assert Document(**source) == found[0] and "Zebra" not in text_of(model.requests[1])


def test_an_output_to_keep_must_be_there():
    chain = RunnableWithMemory(Scripted(), WINDOW, keep_outputs="sources")
    with pytest.raises(ValueError, match="keep_outputs"):
        chain.invoke("Hi", session())
