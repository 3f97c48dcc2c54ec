"""The stored format, as docs/storage-format.md describes it, and the data around it."""

from datetime import UTC, datetime, timedelta

import pytest
import redis

from langchain_tokenwindow.stores.opening import open_store
from langchain_tokenwindow.stores.types import Listing, StoreError
from tests.stores.helpers import turn
from tests.stores.raw import connect, contents, without_generated_ids, write_version_1
from tests.stores.samples import EVERYTHING


def test_version_1_is_read_and_continued(url):
    write_version_1(url)
    store = open_store(url)
    written = datetime(2026, 1, 1, 0, 0, 0, 500_000, UTC)
    assert store.conversations() == [
        Listing("ana", 8, written),
        Listing("会話 1", 2, written),
    ]
    assert without_generated_ids(store.read("会話 1").messages) == turn(1)
    epoch = store.append("ana", turn(2))
    store.put_notes("ana", epoch, {"summary": b"no newer"}, rank=3)
    page = store.read("ana")
    assert without_generated_ids(page.messages) == EVERYTHING + turn(2)
    assert [time is None for time in page.times] == [True] * 8 + [False] * 2
    assert store.get_notes("ana", epoch, ["summary"]) == [b"\x00short"]


def test_a_newer_format_is_refused_untouched(url, tmp_path):
    write_version_1(url)
    if url.startswith("redis"):
        redis.from_url(url).set("tokenwindow:format", 3)
    else:
        with connect(url) as database:
            database.execute("UPDATE tokenwindow_format SET version = 3")
    before = contents(url), {path: path.read_bytes() for path in tmp_path.iterdir()}
    store = open_store(url)
    for use in (store.read, store.clear, lambda name: store.append(name, turn(1))):
        with pytest.raises(StoreError, match=r"format 3.*Upgrade"):
            use("ana")
    assert (contents(url), {path: path.read_bytes() for path in tmp_path.iterdir()}) == before


def test_clearing_leaves_nothing_behind(url):
    store = open_store(url)
    store.append("bob", turn(1))
    before = contents(url)
    epoch = store.append("ana", EVERYTHING)
    store.update("ana", owner="ana", title="Private")
    store.put_notes("ana", epoch, {"summary": b"private"})
    store.clear("ana")
    store.put_notes("ana", epoch, {"summary": b"late"})
    assert contents(url) == before


def test_the_users_own_data_is_left_alone(url):
    store = open_store(url)

    def use():
        store.append("*", turn(1))
        store.append("messages", turn(1))
        store.clear("*")
        assert store.expire(timedelta(microseconds=1)) == 1

    if url.startswith("redis"):
        with redis.from_url(url) as client:
            client.set("messages", "mine")
            use()
            assert set(contents(url)) == {b"messages", b"tokenwindow:format"}
    else:
        with connect(url) as database:
            database.execute("CREATE TABLE messages AS SELECT 'mine' AS body")
            use()
            assert database.execute("SELECT * FROM messages").fetchall() == [("mine",)]


def test_a_gap_in_a_transcript_is_reported(url):
    store = open_store(url)
    store.append("ana", turn(1) + turn(2))
    if url.startswith("redis"):
        redis.from_url(url).hdel("tokenwindow:2:{tokenwindow:conversation:ana}", "1")
    else:
        with connect(url) as database:
            database.execute("DELETE FROM tokenwindow_messages WHERE seq = 1")
    with pytest.raises(StoreError, match="missing"):
        store.read("ana")
