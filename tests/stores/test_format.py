"""The stored format, as docs/storage-format.md describes it, and the data around it."""

import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import psycopg
import pytest
import redis

from langchain_tokenwindow.stores import Listing, StoreError, open_store
from tests.stores.helpers import turn
from tests.stores.samples import EVERYTHING

VERSION_1 = Path(__file__).with_name("version_1.sql").read_text(encoding="utf-8")
TABLES = [f"tokenwindow_{name}" for name in ("conversations", "messages", "notes", "format")]


def connect(url):
    if url.startswith("sqlite"):
        return closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None))
    return psycopg.connect(url, autocommit=True)


def write_version_1(url):
    """The fixture's rows, laid out as that kind of database keeps them."""
    with connect("sqlite:///:memory:") as fixture:
        fixture.executescript(VERSION_1)
        rows = {table: fixture.execute(f"SELECT * FROM {table}").fetchall() for table in TABLES}
    if url.startswith("sqlite"):
        with connect(url) as database:
            database.executescript(VERSION_1)
    elif url.startswith("postgres"):
        with connect(url) as database:
            for create in re.findall("^CREATE .*", VERSION_1, re.MULTILINE):
                database.execute(create.replace("BLOB", "BYTEA"))
            for table in TABLES:
                marks = ", ".join(["%s"] * len(rows[table][0]))
                database.cursor().executemany(f"INSERT INTO {table} VALUES ({marks})", rows[table])
    else:
        conversations, messages, notes, _ = rows.values()
        with redis.from_url(url) as client:
            client.set("tokenwindow:format", 1)
            for slot, *head in conversations:
                fields = dict(zip(["session_id", "epoch", "length", "updated"], head, strict=True))
                fields |= {seq: body for epoch, seq, body in messages if epoch == fields["epoch"]}
                for epoch, name, rank, value in notes:
                    if epoch == fields["epoch"]:
                        fields |= {f"rank:{name}": rank, f"note:{name}": value}
                client.hset(f"tokenwindow:conversation:{slot}", mapping=fields)


def contents(url):
    if url.startswith("redis"):
        with redis.from_url(url) as client:
            return {key: client.dump(key) for key in client.scan_iter()}
    with connect(url) as database:
        return {table: database.execute(f"SELECT * FROM {table}").fetchall() for table in TABLES}


def test_version_1_is_read_and_continued(url):
    write_version_1(url)
    store = open_store(url)
    written = datetime(2026, 1, 1, 0, 0, 0, 500_000, UTC)
    assert store.conversations() == [
        Listing("ana", 8, written),
        Listing("会話 1", 2, written),
    ]
    assert store.read("会話 1").messages == turn(1)
    epoch = store.append("ana", turn(2))
    store.put_notes("ana", epoch, {"summary": b"no newer"}, rank=3)
    assert store.read("ana").messages == EVERYTHING + turn(2)
    assert store.get_notes("ana", epoch, ["summary"]) == [b"\x00short"]


def test_a_newer_format_is_refused_untouched(url, tmp_path):
    write_version_1(url)
    if url.startswith("redis"):
        redis.from_url(url).set("tokenwindow:format", 2)
    else:
        with connect(url) as database:
            database.execute("UPDATE tokenwindow_format SET version = 2")
    before = contents(url), {path: path.read_bytes() for path in tmp_path.iterdir()}
    store = open_store(url)
    for use in (store.read, store.clear, lambda name: store.append(name, turn(1))):
        with pytest.raises(StoreError, match=r"format 2.*Upgrade"):
            use("ana")
    assert (contents(url), {path: path.read_bytes() for path in tmp_path.iterdir()}) == before


def test_clearing_leaves_nothing_behind(url):
    store = open_store(url)
    store.append("bob", turn(1))
    before = contents(url)
    epoch = store.append("ana", EVERYTHING)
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
        assert store.expire(1e-6) == 1

    if url.startswith("redis"):
        with redis.from_url(url) as client:
            client.set("messages", "mine")
            use()
            assert set(client.keys()) == {b"messages", b"tokenwindow:format"}
    else:
        with connect(url) as database:
            database.execute("CREATE TABLE messages AS SELECT 'mine' AS body")
            use()
            assert database.execute("SELECT * FROM messages").fetchall() == [("mine",)]


def test_a_gap_in_a_transcript_is_reported(url):
    store = open_store(url)
    store.append("ana", turn(1) + turn(2))
    if url.startswith("redis"):
        redis.from_url(url).hdel("tokenwindow:conversation:ana", "1")
    else:
        with connect(url) as database:
            database.execute("DELETE FROM tokenwindow_messages WHERE seq = 1")
    with pytest.raises(StoreError, match="missing"):
        store.read("ana")


def test_a_role_that_cannot_create_tables_can_use_them(postgres_server):
    url = postgres_server.new_url()
    write_version_1(url)
    schema = url.rpartition("%3D")[2]
    with postgres_server.connect() as admin:
        admin.execute("CREATE ROLE app LOGIN PASSWORD 'app-password'")
        admin.execute(f"GRANT USAGE ON SCHEMA {schema} TO app")
        admin.execute(
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO app"
        )
    with open_store(re.sub("//.*@", "//app:app-password@", url)) as store:
        store.append("ana", turn(1))
        assert store.read("ana").length == 10
