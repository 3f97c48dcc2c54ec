"""Export, restore, and the times by which conversations sort and expire."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from langchain_tokenwindow import InMemoryStore, RunnableWithMemory, TokenWindow, open_store
from langchain_tokenwindow.stores.backend import Row, Write
from langchain_tokenwindow.stores.withheld import withhold
from tests.stores.helpers import turn
from tests.stores.raw import write_version_1
from tests.stores.samples import EVERYTHING
from tests.support.chats import MODEL, Scripted, session

THEN = datetime(2023, 1, 2, 3, 4, 5, 6, tzinfo=UTC)


def dated(time):
    return [
        kind("Hi", response_metadata={"created_at": time}) for kind in (HumanMessage, AIMessage)
    ]


def everything_in(store):
    pages = [(found, store.read(found.session_id)) for found in store.conversations()]
    return [(found, page.messages, page.times, page.private) for found, page in pages]


def test_all_that_a_store_accepts_goes_there_and_back(store):
    source, back = InMemoryStore(), InMemoryStore()
    source.update("é \x00", owner=7, title="Tōkyō \ud800", private=True)
    source.append("é \x00", EVERYTHING)
    source.append("nobody's", dated(THEN))
    source.update("empty", owner=7, title="Named in advance")
    source.put_owner_notes(7, {"key": b"value"})
    for start, end in [(source, store), (store, back)]:
        records = json.loads(json.dumps(start.export(...), allow_nan=False))
        assert [end.restore(records), end.restore(records)] == [3, 0]
        assert everything_in(end) == everything_in(source)
    assert back.read("é \x00").messages == EVERYTHING
    assert {record["title"] for record in store.export(7)} == {"Tōkyō \ud800", "Named in advance"}


@pytest.mark.parametrize("begun", [False, True])
def test_withheld_messages_stay_so(store, begun):
    source = InMemoryStore()
    source.update("chat", owner="ana")
    source.append("chat", turn(1) + turn(2) + turn(3))
    withhold(source, "ana", "chat", 2)
    if begun:
        store.begin_turn("chat", owner="ana")
    assert store.restore(source.export("ana")) == 1
    assert [record["forgotten"] for record in store.export("ana")] == [[2, 3]]


def test_messages_with_no_time_stay_so(url):
    write_version_1(url)
    source, copy = open_store(url), InMemoryStore()
    copy.restore(source.export(...))
    assert set(copy.read("ana").times) == {None}
    source.clear("ana")
    assert source.restore(copy.export(...)) == 1
    assert everything_in(source) == everything_in(copy)


async def test_a_restore_never_overwrites_or_takes_over(store):
    source = InMemoryStore()
    for name in ("bob's", "bob's empty", "nobody's", "moved on", "begun", "new"):
        source.update(name, owner="ana", title="Restored")
        source.append(name, turn("restored"))
    for name, owner in [("bob's", "bob"), ("nobody's", None), ("moved on", "ana")]:
        store.save_turn(name, turn("kept"), epoch="", owner=owner)
    store.update("bob's empty", owner="bob")
    store.update("begun", owner="ana", private=True)
    before = everything_in(store)
    with pytest.raises(PermissionError, match="nobody's"):
        await store.arestore(await source.aexport("ana"))
    assert [entry for entry in everything_in(store) if entry[0].title is None] == before
    assert store.read("begun").messages == store.read("new").messages == turn("restored")
    assert store.read("begun").private
    assert (store.read("bob's empty").owner, store.read("bob's empty").length) == ("bob", 0)


@pytest.mark.parametrize(
    "change", [{"times": []}, {"messages": [{"type": "odd"}] * 2}, {"updated_at": 1}, {"owner": ""}]
)
def test_a_malformed_record_writes_nothing(change):
    source, store = InMemoryStore(), InMemoryStore()
    source.append("chat", turn(1))
    [record] = source.export(...)
    for records in ([record | change], record, [{}]):
        with pytest.raises(ValueError, match="takes a list of records"):
            store.restore(records)
    assert store.read("chat").epoch == ""


def test_a_missing_user_exports_nobodys():
    with pytest.raises(ValueError, match="The owner is None"):
        InMemoryStore().export(None)


def test_imports_sort_and_expire_by_their_own_times(store):
    imports = {"future": "2999-01-01", "live": None, "2023": THEN, "1969": "1969-07-20"}
    for name, time in imports.items():
        store.update(name, owner="ana")
        store.append(name, dated(time))
    store.append("live", dated(THEN))  # Old messages do not age a newer conversation.
    listed = store.conversations(owner="ana")
    assert [found.session_id for found in listed] == ["live", "future", "2023", "1969"]
    assert listed[2].updated_at == THEN
    assert [store.expire(timedelta(days=90)), store.expire(timedelta(microseconds=1))] == [2, 2]


@pytest.mark.parametrize("time", [THEN, "2999-01-01"])
def test_a_live_turn_counts_as_now_whatever_its_messages_say(time):
    chat, began = RunnableWithMemory(Scripted(), TokenWindow(MODEL)), datetime.now(UTC)
    chat.invoke(dated(time)[0], session())
    chat.store.save_turn("both dated", dated(time), epoch="", times=[THEN])
    written = [found.updated_at for found in chat.store.conversations()]
    assert [began <= time <= datetime.now(UTC) for time in written] == [True, True]


@pytest.mark.parametrize(
    "time",
    ["0001-01-01T00:00:00+14:00", "9999-12-31T23:59:59-12:00", datetime.min, -62_135_596_800],
)
def test_the_ends_of_the_calendar_are_no_time(time):
    store, began = InMemoryStore(), datetime.now(UTC)
    store.append("chat", dated(time))
    assert began - timedelta(seconds=1) <= store.read("chat").times[0] <= datetime.now(UTC)


def test_so_are_those_that_are_already_stored(own_store):
    write = Write.to("chat")
    ends = [time.replace(tzinfo=UTC) for time in (datetime.min, datetime.max)]
    rows = [Row.of(HumanMessage("Hi"), time, write.token) for time in ends]
    own_store._backend.write(write._replace(rows=rows), None)
    assert own_store.read("chat").times == [None, None]
