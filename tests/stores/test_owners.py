"""Owners, titles, an owner's listing, and erasure."""

from datetime import timedelta
from uuid import uuid4

import pytest

from langchain_tokenwindow.cache import derived
from langchain_tokenwindow.stores import sql
from langchain_tokenwindow.stores.base import cache_name
from langchain_tokenwindow.stores.memory import InMemoryStore
from langchain_tokenwindow.stores.opening import open_store
from tests.stores.helpers import turn
from tests.stores.raw import connect, contents


def start(store, session_id, owner, text=1):
    epoch = store.begin_turn(session_id, owner=owner)
    store.save_turn(session_id, turn(text), epoch=epoch)
    return epoch


def ids(store, **options):
    return [found.session_id for found in store.conversations(**options)]


@pytest.mark.parametrize(("owner", "other"), [("ana", "bob"), ("ana", None), (None, "bob")])
def test_a_conversation_is_its_owners_alone(store, owner, other):
    epoch = start(store, "chat", owner)
    assert store.begin_turn("chat", owner=owner) == store.begin_turn("chat") == epoch
    with pytest.raises(PermissionError, match=r"does not belong to .*store\.update") as raised:
        store.begin_turn("chat", owner=other)
    assert "ana" not in str(raised.value)
    for options in ({"epoch": epoch}, {"epoch": ""}, {"epoch": epoch, "replace_from": (0, "")}):
        with pytest.raises(PermissionError):
            store.save_turn("chat", turn(2), owner=other, **options)
    page = store.read("chat")
    assert (page.owner, page.messages) == (owner, turn(1))


@pytest.mark.parametrize("owner", ["ana", None])
def test_a_turn_is_not_saved_once_its_conversation_has_changed_hands(store, owner):
    epoch = store.begin_turn("chat", owner=owner)
    store.update("chat", owner="bob")
    with pytest.raises(PermissionError):
        store.save_turn("chat", turn(1), epoch=epoch, owner=owner)
    assert store.save_turn("chat", turn(2), epoch=epoch, owner="bob")
    assert store.read("chat").messages == turn(2)
    store.clear("chat")
    start(store, "chat", "cat")
    assert not store.save_turn("chat", turn(3), epoch=epoch, owner="bob")


def test_a_failed_first_turn_with_no_owner_does_not_use_up_the_id(store):
    store.begin_turn("chat", owner=None)
    store.begin_turn("chat", owner="ana")
    with pytest.raises(PermissionError):
        store.begin_turn("chat", owner=None)


def test_privacy_lasts_through_edits_and_forks(store):
    def private(name):
        [listed] = [found for found in store.conversations(owner="ana") if found.session_id == name]
        assert listed.private is store.read(name, 0, 0).private
        return listed.private

    store.update("chat", private=True, title="In advance")
    start(store, "chat", "ana")
    store.rewind("chat", 0)
    start(store, "chat", "ana")
    store.fork("chat", "whole")
    store.fork("chat", "part", at=1)
    store.update("whole", title="Other")
    assert [private(name) for name in ("chat", "whole", "part")] == [True] * 3
    store.update("chat", private=False)
    assert [private(name) for name in ("chat", "whole")] == [False, True]
    store.clear("part")
    start(store, "part", "ana")
    assert not private("part")


@pytest.mark.parametrize("late", [{"title": "SECRET"}, {"private": True}])
def test_a_late_setting_does_not_outlive_its_conversation(store, late):
    for name in ("cleared", "erased"):
        start(store, name, "ana")
    store.clear("cleared")
    store.erase("ana")
    for name, who in [("cleared", {}), ("erased", {}), ("erased", {"owner": "ana"})]:
        with pytest.raises(ValueError, match="has just been removed"):
            store.update(name, **who, **late)
        assert store.read(name).epoch == ""
    store.update("cleared", owner="ana", title="Anew")
    store.update("erased", owner="bob", title="Bob's")
    start(store, "erased", "bob")
    with pytest.raises(PermissionError):
        store.update("erased", owner="ana", **late)
    assert [(c.owner, c.title, c.private) for c in store.conversations()] == [
        ("bob", "Bob's", False)
    ]


@pytest.mark.parametrize("last", ["clear", "expire", "erase"])
def test_an_owners_notes_last_as_long_as_any_of_their_conversations(store, last):
    store.put_owner_notes("ana", {"key": b"too early"})
    for name in ("first", "second"):
        start(store, name, "ana")
    for value, rank in [(b"old", 0), (b"new", 2), (b"stale", 2)]:
        store.put_owner_notes("ana", {"key": value}, rank=rank)
    for name in ("first", "ana", "!ana"):
        store.clear(name)
    assert store.expire(timedelta(minutes=1)) == 0
    assert store.get_owner_notes("ana", ["key", "other"]) == [b"new", None]
    assert store.get_owner_notes("bob", ["key"]) == [None]
    assert ids(store) == ids(store, owner="ana") == ["second"]
    getattr(store, last)({"clear": "second", "expire": timedelta.resolution, "erase": "ana"}[last])
    store.put_owner_notes("ana", {"key": b"too late"}, rank=3)
    assert store.get_owner_notes("ana", ["key"]) == [None]


def test_a_conversation_can_be_handed_over(store):
    start(store, "chat", "ana")
    store.rewind("chat", 0)
    assert store.read("chat").owner == "ana"
    store.update("chat", owner="bob")
    store.append("chat", turn(2))
    assert (ids(store, owner="ana"), ids(store, owner="bob")) == ([], ["chat"])
    assert store.erase("ana") == 0
    assert store.read("chat").length == 2


def test_an_owners_conversations_are_listed_newest_first(store):
    for name in "abc":
        start(store, name, "ana")
    start(store, "other", "bob")
    store.append("nobody's", turn(1))
    store.begin_turn("empty", owner="ana")
    store.append("a", turn(2))
    store.update("b", title="A title does not move it")
    assert ids(store, owner="ana") == ["a", "c", "b"]
    assert ids(store, owner="ana", limit=1, offset=1) == ["c"]
    assert ids(store, owner="ana", limit=0) == ids(store, owner="unknown") == []
    store.clear("a")
    store.rewind("c", 0)
    assert ids(store, owner="ana", limit=1) == ["b"]


def test_any_owner_and_title_is_plain_data(store):
    owners = ["a", "A", "a ", "*", "%", "'", "{a}", "a\x00", "\ud83d", "é", "x" * 9000, 0, uuid4()]
    for number, owner in enumerate(owners):
        store.update(number, owner=owner, title=f"{owner}\n\\")
        store.append(number, turn(1))
    for number, owner in enumerate(map(str, owners)):
        [found] = store.conversations(owner=owner)
        assert (found.session_id, found.owner, found.title) == (str(number), owner, f"{owner}\n\\")
        assert store.read(number).owner == owner


def test_update_changes_only_what_it_is_given(store):
    start(store, "chat", "ana")
    for change, expected in [
        ({"title": "Trip"}, ("ana", "Trip")),
        ({"owner": "bob"}, ("bob", "Trip")),
        ({}, ("bob", "Trip")),
        ({"title": None}, ("bob", None)),
    ]:
        store.update("chat", **change)
        assert [(found.owner, found.title) for found in store.conversations()] == [expected]


@pytest.mark.parametrize("missing", [None, ""])
def test_a_missing_owner_never_means_everyone(missing):
    store = InMemoryStore()
    for call in (store.conversations, store.erase, lambda owner: store.update("chat", owner=owner)):
        with pytest.raises(ValueError, match="The owner is"):
            call(owner=missing)


def test_a_bad_title_is_refused():
    with pytest.raises(TypeError, match="title must be a string"):
        InMemoryStore().update("chat", title=7)
    with pytest.raises(ValueError, match="at most 65,536"):
        InMemoryStore().update("chat", title="x" * 65_537)


def test_an_empty_conversation_expires_uncounted(store):
    store.begin_turn("chat", owner="ana")
    assert store.expire(timedelta(microseconds=1)) == 0
    assert store.read("chat").epoch == ""


def test_erase_leaves_the_database_as_if_the_owner_had_never_come(url):
    store = open_store(url)
    start(store, "bob's", "bob")
    before = contents(url)
    for number in range(110):
        epoch = start(store, number, "ana")
    store.put_notes(109, epoch, {"summary": b"private"})
    store.put_owner_notes("ana", {"index": b"109"})
    store.fork(109, "copy")
    in_flight = store.begin_turn("first", owner="ana")
    assert store.erase("ana") == 111
    assert not store.save_turn("first", turn(1), epoch=in_flight)
    assert contents(url) == before
    assert "ana" not in repr(contents(url, marks=True))


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_an_owners_listing_uses_the_index(new_url, kind):
    url = new_url(kind)
    with open_store(url) as store, connect(url) as database:
        start(store, "chat", "ana")
        query = sql._LIST.format(owned="AND owner_label = 'ana'")
        explain = "EXPLAIN QUERY PLAN" if kind == "sqlite" else "EXPLAIN"
        plan = database.execute(explain + query.replace(":limit", "20").replace(":offset", "0"))
        assert "ix_tokenwindow_owner" in str(plan.fetchall())


@pytest.mark.parametrize(
    "remove",
    [
        lambda store: store.clear("chat"),
        lambda store: store.erase("ana"),
        lambda store: store.expire(timedelta(microseconds=1)),
        lambda store: store.rewind("chat", 1),
        lambda store: store.delete_turn("chat", 0),
        lambda store: store.update("chat", owner="bob"),
        lambda store: store.update("chat", private=True),
    ],
)
def test_what_is_removed_leaves_the_cache_at_once(own_store, remove):
    start(own_store, "chat", "ana")
    keys = ["chat", ("owner", "ana"), "other", ("owner", "other")]
    keys = [cache_name(own_store, key) for key in keys]
    for key in keys:
        derived.put(key, "text", 4, key)
    start(own_store, "chat", "ana")
    assert [derived.get(key) for key in keys] == ["text"] * 4
    remove(own_store)
    assert [derived.get(key) for key in keys] == [None, None, "text", "text"]


def test_a_regenerate_drops_only_the_owners_entry_from_the_cache(own_store):
    epoch = start(own_store, "chat", "ana")
    keys = [cache_name(own_store, key) for key in ("chat", ("owner", "ana"))]
    for key in keys:
        derived.put(key, "text", 4, key)
    own_store.save_turn("chat", turn(2), epoch=epoch, replace_from=(0, ""))
    assert [derived.get(key) for key in keys] == ["text", None]
