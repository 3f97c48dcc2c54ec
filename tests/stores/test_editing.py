"""Rewinding, forking, deleting and replacing turns. test_model.py tries them at random."""

import json
from datetime import UTC, datetime, timedelta, timezone
from uuid import uuid4

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_tokenwindow.stores import positions
from langchain_tokenwindow.stores.memory import InMemoryStore
from langchain_tokenwindow.stores.opening import open_store
from langchain_tokenwindow.stores.types import StoreError
from tests.stores.helpers import turn, turns_in
from tests.support.databases import Redis, server_or_skip


def calls(*names):
    return AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": name} for name in names])


def result(name):
    return ToolMessage("found", tool_call_id=name)


def holding(messages):
    store = InMemoryStore()
    store.append("chat", messages)
    return store


def test_a_cut_never_parts_calls_from_their_results():
    inline = HumanMessage([{"type": "tool_result", "tool_use_id": "c", "content": "found"}])
    messages = ["Q", calls("a", "b"), result("a"), result("b"), calls("c"), inline]
    messages += [calls("d"), calls("e"), result("d"), result("e"), AIMessage("A"), "Q", result("x")]
    store = holding(messages)
    cuts = [0, 1, 1, 1, 4, 4, 6, 6, 6, 6, 10, 11, 12, 13]
    assert [store.locate("chat", position) for position in range(14)] == cuts


@pytest.mark.parametrize(
    ("at", "left"),
    [(1, "S s Q A Q A"), (2, "S A Q A"), (3, "S A Q A"), (4, "S A Q A"), (-1, "S A s Q A")],
)
def test_a_turn_has_the_system_messages_just_before_it(at, left):
    kinds = {"S": SystemMessage, "s": SystemMessage, "Q": HumanMessage, "A": AIMessage}
    store = holding([kinds[name](name) for name in "SAsQAQA"])
    store.delete_turn("chat", at)
    assert [message.content for message in store.read("chat").messages] == left.split()


def test_the_opening_system_messages_belong_to_no_turn():
    store = holding([SystemMessage("Be brief."), *turn(1), *turn(2)])
    with pytest.raises(ValueError, match="belong to no turn"):
        store.delete_turn("chat", 0)
    store.delete_turn("chat", 1)
    assert store.read("chat").messages == [SystemMessage("Be brief."), *turn(2)]


def test_a_turn_of_hundreds_of_rounds_is_deleted_whole(own_store):
    rounds = [message for n in map(str, range(150)) for message in (calls(n), result(n))]
    own_store.append("chat", [*turn(1), "Work", *rounds, AIMessage("Done"), *turn(2)])
    own_store.delete_turn("chat", 150)
    assert turns_in(own_store.read("chat").messages) == ["1", "2"]


@pytest.mark.parametrize("method", ["locate", "rewind", "delete_turn", "fork"])
def test_what_names_no_message_is_refused(method):
    store = holding(turn(1))
    args = ("chat", "copy") if method == "fork" else ("chat",)
    for at, advice in [(3, "no position 3"), (-3, "no position -3"), ("1", "pass an integer")]:
        with pytest.raises(ValueError, match=advice):
            getattr(store, method)(*args, at)
    for at in (True, 1.0):
        with pytest.raises(TypeError, match="a position or a message id"):
            getattr(store, method)(*args, at)
    assert [found.length for found in store.conversations()] == [2]


def test_an_id_is_found_in_any_spelling_and_only_as_an_id(own_store):
    uuid, odd = uuid4(), 'a "\\\n\ud800 é'
    messages = [HumanMessage("", id=name) for name in (str(uuid), odd, "twice", "twice")]
    own_store.append("chat", [*messages, *[HumanMessage(odd, name=str(uuid))] * 200])
    assert [own_store.locate("chat", at) for at in (uuid, odd, "twice")] == [0, 1, 3]


def test_finding_a_recent_id_reads_only_the_end(monkeypatch):
    store = holding([HumanMessage("Hi", id=str(number)) for number in range(5000)])
    rows, read = [], store._backend.read
    monkeypatch.setattr(store._backend, "read", lambda *a: rows.extend(read(*a).rows) or read(*a))
    assert store.locate("chat", "4990") == 4990
    assert min(int(json.loads(row.body)["id"]) for row in rows) > 4950


def test_a_search_starts_over_if_another_worker_edits_meanwhile(monkeypatch):
    store = holding([*turn(1), HumanMessage("Find me", id="wanted"), *turn(2) * 50])
    read = positions.Snapshot._read

    def edit_then_read(*args):
        monkeypatch.undo()
        store.delete_turn("chat", 0)
        return read(*args)

    monkeypatch.setattr(positions.Snapshot, "_read", edit_then_read)
    assert store.locate("chat", "wanted") == 0


def test_a_fork_is_a_conversation_of_its_own(store):
    epoch = store.append("chat", turn(1) + turn(2))
    store.update("chat", owner="ana", title="Trip")
    store.put_notes("chat", epoch, {"all": b"value"})
    store.fork("chat", "copy")
    store.fork("chat", "empty", 0)
    source = store.read("chat")
    store.clear("chat")
    copy = store.read("copy")
    assert (copy.messages, copy.times, copy.keys) == (source.messages, source.times, source.keys)
    assert store.get_notes("copy", copy.epoch, ["all"]) == [b"value"]
    assert [(each.session_id, each.title) for each in store.conversations(owner="ana")] == [
        ("copy", "Trip")
    ]
    for taken in ("copy", "empty"):
        with pytest.raises(ValueError, match="already exists"):
            store.fork("copy", taken)
    with pytest.raises(ValueError, match="no conversation 'chat'"):
        store.fork("chat", "other")


@pytest.mark.parametrize("at", [100, 600])
def test_a_long_conversation_is_searched_forked_and_shortened_whole(own_store, at):
    messages = [HumanMessage(f"Message {n}", id=f"id {n}") for n in range(900)]
    epoch = own_store.append("chat", messages)
    keys = own_store.read("chat").keys
    for covers in (1, at, at + 1, 900):
        own_store.put_derived(
            "chat", epoch, {f"to {covers}": b"x"}, covers=covers, key=keys[covers]
        )
    names = [f"to {covers}" for covers in (1, at, at + 1, 900)]

    own_store.fork("chat", "copy", f"id {at}")
    own_store.append("copy", ["New"])
    copy = own_store.read("copy")
    assert copy.messages == [*messages[:at], HumanMessage("New")]
    assert copy.keys[:-1] == keys[: at + 1] and copy.epoch != epoch
    assert own_store.get_notes("copy", copy.epoch, names) == [b"x", b"x", None, None]

    own_store.delete_turn("chat", "id 1")
    left = own_store.read("chat")
    assert left.messages == [messages[0], *messages[2:]] and set(left.keys) & {*keys} == {*keys[:2]}
    assert own_store.get_notes("chat", epoch, names) == [b"x", None, None, None]


def test_redis_forks_where_the_server_will_not_copy():
    without_copy = server_or_skip(Redis, options=["--rename-command", "COPY", ""])
    with without_copy as server, open_store(server.url) as store:
        store.append("chat", turn(1))
        store.fork("chat", "copy")
        assert store.read("copy").messages == turn(1)


def test_a_plain_note_covers_the_conversation_as_it_then_was(store):
    epoch = store.append("chat", turn(1))
    store.put_notes("chat", epoch, {"early": b"1", "renewed": b"1"})
    store.append("chat", turn(2))
    store.put_notes("chat", epoch, {"late": b"2", "renewed": b"2"}, rank=1)
    store.rewind("chat", 2)
    assert store.get_notes("chat", epoch, ["early", "late", "renewed"]) == [b"1", None, None]
    store.put_notes("chat", epoch, {"renewed": b"low rank"})
    store.delete_notes("chat", epoch, ["early", "absent"])
    store.delete_notes("chat", "another epoch", ["renewed"])
    assert store.get_notes("chat", epoch, ["early", "renewed"]) == [None, b"low rank"]


def test_nothing_is_written_on_the_strength_of_removed_messages(store):
    epoch = store.append("chat", turn(1) + turn(2))
    keys = store.read("chat").keys
    store.rewind("chat", 2)
    for _ in range(2):  # While the conversation is shorter, and when it has grown back.
        store.put_derived("chat", epoch, {"stale": b"x"}, covers=4, key=keys[4])
        store.put_derived("chat", epoch, {"wrong length": b"x"}, covers=1, key=keys[2])
        with pytest.raises(StoreError, match="changed during this turn"):
            store.save_turn("chat", turn("lost"), epoch=epoch, replace_from=(4, keys[4]))
        assert store.save_turn("chat", turn("plain"), epoch=epoch)
    assert store.get_notes("chat", epoch, ["stale", "wrong length"]) == [None, None]
    assert turns_in(store.read("chat").messages) == ["1", "plain", "plain"]


def test_a_replacement_that_cannot_be_stored_removes_nothing(own_store):
    epoch = own_store.append("chat", turn(1))
    bad = ToolMessage("", tool_call_id="1", artifact=object())
    with pytest.raises(TypeError):
        own_store.save_turn("chat", [bad], epoch=epoch, replace_from=(0, ""))
    assert own_store.read("chat").messages == turn(1)


def test_clearing_wins_over_a_turn_in_flight_even_the_first(store):
    epoch = store.begin_turn("chat")
    assert store.begin_turn("chat") == store.read("chat").epoch == epoch != ""
    assert store.conversations() == []
    store.clear("chat")
    assert not store.save_turn("chat", turn("late"), epoch=epoch)
    assert store.read("chat").epoch == ""
    store.append("chat", turn("new"))
    assert not store.save_turn("chat", turn("late"), epoch=epoch, replace_from=(0, ""))
    assert not store.save_turn("chat", [], epoch=epoch)
    assert store.read("chat").messages == turn("new")


def test_a_message_has_the_time_that_it_was_given_or_stored(store):
    noon = datetime(2024, 5, 1, 12, 0, 0, 250_000, UTC)
    given = [noon.astimezone(timezone(timedelta(hours=9))), noon.replace(tzinfo=None)]
    given += ["2024-05-01T14:00:00.25+02:00", "2024-05-01T12:00:00.250000000Z", 1714564800.25]
    given += [0, datetime(2, 1, 1), None]
    messages = [HumanMessage("Hi", response_metadata={"created_at": time}) for time in given]
    began = datetime.now(UTC)
    store.append("chat", ["Deleted", *messages, "Untimed"])
    store.delete_turn("chat", 0)
    page = store.read("chat")
    assert page.messages == [*messages, HumanMessage("Untimed")]
    assert page.times[:7] == [noon] * 5 + [datetime(year, 1, 1, tzinfo=UTC) for year in (1970, 2)]
    assert all(began <= time <= datetime.now(UTC) for time in page.times[7:])


@pytest.mark.parametrize("time", ["yesterday", "", True, 1714564800000, float("nan"), [2024]])
def test_a_time_that_is_no_time_is_refused(time):
    store = InMemoryStore()
    with pytest.raises(ValueError, match=r"created_at.*ISO 8601"):
        store.append("chat", ["Fine", HumanMessage("Hi", response_metadata={"created_at": time})])
    assert store.read("chat").length == 0


async def test_the_async_twins(own_store):
    epoch = await own_store.abegin_turn("chat", owner="ana")
    assert await own_store.asave_turn("chat", turn(1) + turn(2) + turn(3), epoch=epoch)
    assert await own_store.alocate("chat", -2) == 4
    await own_store.afork("chat", "copy", 2)
    await own_store.arewind("chat", -2)
    await own_store.adelete_turn("chat", 0)
    await own_store.aupdate("chat", title="Trip")
    assert (await own_store.aread("chat")).messages == turn(2)
    listed = await own_store.aconversations(owner="ana")
    assert [(found.length, found.title) for found in listed] == [(2, "Trip"), (2, None)]
    assert await own_store.aerase("ana") == 2
