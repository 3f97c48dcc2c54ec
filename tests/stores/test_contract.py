"""What every store promises."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from itertools import product
from uuid import uuid4

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage

from langchain_tokenwindow.stores.backend import Header
from langchain_tokenwindow.stores.types import Page
from tests.stores.helpers import turn, turns_in
from tests.stores.samples import EVERYTHING


def test_every_field_comes_back(store):
    store.append("ana", EVERYTHING)
    found = store.read("ana").messages
    assert found == EVERYTHING
    assert repr(found) == repr(EVERYTHING)  # Types too: 1, 1.0 and True are equal.


def test_message_likes_and_chunks_are_stored_whole(store):
    chunk = AIMessageChunk("He") + AIMessageChunk("llo")
    store.append("ana", ["Hi", ("ai", "Yes?"), {"role": "user", "content": "Well"}, chunk])
    store.append("ana", HumanMessage("Bye"))
    assert store.read("ana").messages == [
        HumanMessage("Hi"),
        AIMessage("Yes?"),
        HumanMessage("Well"),
        AIMessage("Hello"),
        HumanMessage("Bye"),
    ]


def test_a_refused_turn_writes_nothing(store):
    with pytest.raises(TypeError, match=r"ToolMessage\.artifact.*type object"):
        store.append("ana", ["fine", ToolMessage("", tool_call_id="1", artifact=[object()])])
    assert store.append("ana", []) == ""
    assert store.read("ana") == Page("", 0, 0, [])
    assert store.conversations() == []


def test_no_object_is_shared_with_the_caller(store):
    message = HumanMessage([{"type": "text", "text": "Hi"}])
    store.append("ana", message)
    message.content[0]["text"] = "changed"
    store.read("ana").messages[0].additional_kwargs["changed"] = True
    assert store.read("ana").messages == [HumanMessage([{"type": "text", "text": "Hi"}])]


def test_reading_is_slicing(store):
    messages = [HumanMessage(str(number)) for number in range(12)]
    epoch = store.append("ana", messages)
    edges = [-(10**30), -13, -12, -3, 0, 2, 11, 12, 13, 10**30]
    for start, stop in product(edges, [*edges, None]):
        first = range(12)[start:stop].start
        assert store.read("ana", start, stop) == Page(epoch, 12, first, messages[start:stop])


def test_the_epoch_changes_only_with_a_clear(store):
    first = store.append("ana", turn(1))
    assert first == store.append("ana", turn(2)) == store.append("ana", []) != ""
    store.clear("ana")
    store.clear("ana")
    assert store.read("ana", 4) == Page("", 0, 0, [])
    second = store.append("ana", turn(1) + turn(2))
    assert store.read("ana", 4) == Page(second, 4, 4, [])
    assert second != first


def test_any_session_id_is_plain_data(store):
    names = ["a", "A", "a ", " ", "a:b", "a:", "*", "a*", "[a]", "%", "%s", ":slot", "'", '"', "\\"]
    names += ["'; DROP TABLE tokenwindow_messages; --", "{a}", "a\n", "a\x00", "a\x00b", "07", "7"]
    names += ["\u00e9", "e\u0301", "😀", "\ud83d\ude00", "\ud83d", "x" * 9000, "x" * 9001, "format"]
    for number, name in enumerate(names):
        store.append(name, turn(number))
    assert {found.session_id for found in store.conversations()} == set(names)
    for number, name in enumerate(names):
        assert store.read(name).messages == turn(number)
        store.clear(name)


@pytest.mark.parametrize("session_id", [0, uuid4()], ids=["integer", "uuid"])
def test_an_id_and_its_string_agree(own_store, session_id):
    epoch = own_store.append(session_id, turn(1))
    own_store.put_notes(session_id, epoch, {"key": b"value"})
    assert (
        own_store.read(str(session_id)) == own_store.read(session_id) == Page(epoch, 2, 0, turn(1))
    )
    assert own_store.get_notes(session_id, epoch, ["key"]) == [b"value"]
    own_store.clear(session_id)
    assert own_store.read(str(session_id)).length == 0


def test_a_note_gives_way_only_to_a_higher_rank(store):
    epoch = store.append("ana", turn(1))
    for rank, value, kept in [(-1, b"a", b"a"), (9, b"b", b"b"), (9, b"c", b"b"), (10, b"", b"")]:
        store.put_notes("ana", epoch, {"key": value}, rank=rank)
        store.put_notes("ana", epoch, {"key": b"low"}, rank=-2)
        assert store.get_notes("ana", epoch, ["key", "absent", "key"]) == [kept, None, kept]


def test_notes_belong_to_one_epoch_of_one_conversation(store):
    old, other = store.append("ana", turn(1)), store.append("bob", turn(1))
    store.put_notes("ana", old, {"key": b"old"})
    store.put_notes("ana", other, {"key": b"stray"}, rank=1)
    assert store.get_notes("bob", other, ["key"]) == store.get_notes("bob", old, ["key"]) == [None]
    assert store.get_notes("ana", old, ["key"]) == [b"old"]
    store.clear("ana")
    store.put_notes("ana", old, {"key": b"late"})
    assert store.read("ana").epoch == ""
    new = store.append("ana", turn(1))
    store.put_notes("ana", old, {"key": b"late"})
    assert store.get_notes("ana", new, ["key"]) == store.get_notes("ana", old, ["key"]) == [None]


def test_thousands_of_notes_with_any_key(store):
    epoch = store.append("ana", turn(1))
    keys = ["", "epoch", "0", "\x00\ud800", "k" * 9000, *(f"vector:{n}" for n in range(2100))]
    notes = {key: b"\xff\x00%d" % number for number, key in enumerate(keys)}
    store.put_notes("ana", epoch, notes)
    assert store.get_notes("ana", epoch, keys) == list(notes.values())
    assert store.read("ana") == Page(epoch, 2, 0, turn(1))


def test_conversations_are_listed_newest_first(store):
    began = datetime.now(UTC)
    for name in ["a", "b", "c", "a"]:
        store.append(name, turn(name))
    listed = store.conversations()
    assert [(found.session_id, found.length) for found in listed] == [("a", 4), ("c", 2), ("b", 2)]
    assert began <= listed[-1].updated_at <= datetime.now(UTC)
    assert store.conversations(limit=1, offset=1) == listed[1:2]
    with pytest.raises(ValueError, match="negative"):
        store.conversations(limit=-1)


def test_only_idle_conversations_expire(store, monkeypatch):
    last_week = time.time() - 7 * 86400
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: last_week)
        epoch = store.append("idle", turn(1))
        for name in ["resumed", *range(110)]:
            store.append(name, turn(1))
    store.put_notes("idle", epoch, {"key": b"value"})
    store.append("resumed", turn(2))
    assert store.expire(timedelta(days=8)) == 0
    assert store.expire(timedelta(days=1)) == 111
    assert [(found.session_id, found.length) for found in store.conversations()] == [("resumed", 4)]
    assert store.get_notes("idle", epoch, ["key"]) == [None]
    with pytest.raises(ValueError, match="positive"):
        store.expire(timedelta(0))
    with pytest.raises(TypeError, match="timedelta"):
        store.expire(30)


def test_a_conversation_resumed_during_a_sweep_stays(own_store, monkeypatch):
    own_store.append("ana", turn(1))
    monkeypatch.setattr(own_store._backend, "find", lambda before, owner: [Header("ana")])
    assert own_store.expire(timedelta(hours=1)) == 0
    assert own_store.read("ana").length == 2


def test_a_closed_store_reconnects(store):
    store.append("ana", turn(1))
    store.close()
    assert store.read("ana").messages == turn(1)


def test_a_bulk_import_and_a_large_message(own_store):
    messages = [HumanMessage("m")] * 19_999 + [AIMessage("é" * 5_000_000)]
    epoch = own_store.append("ana", messages)
    assert own_store.read("ana", -3) == Page(epoch, 20_000, 19_997, messages[-3:])


async def test_the_async_twins(store):
    await asyncio.gather(*(store.aappend("ana", turn(number)) for number in range(60)))
    assert sorted(map(int, turns_in((await store.aread("ana")).messages))) == list(range(60))
    assert (await store.aread("ana", 2, 4)).start == 2
    assert [found.length for found in await store.aconversations(limit=5)] == [120]
    assert await store.aexpire(timedelta(hours=1)) == 0
    await store.aclear("ana")
    await store.aclose()
    assert (await store.aread("ana")).length == 0
