"""What is removed from a SQLite store leaves its files."""

import random
import sqlite3
import threading
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy

from langchain_tokenwindow.stores import sqlite
from langchain_tokenwindow.stores.opening import open_store
from langchain_tokenwindow.stores.types import StoreError
from tests.stores.helpers import turn

REMOVALS = {
    "clear": lambda store: store.clear("chat"),
    "erase": lambda store: store.erase("ana"),
    "expire": lambda store: store.expire(timedelta(microseconds=1)),
    "rewind": lambda store: store.rewind("chat", 0),
    "delete_turn": lambda store: store.delete_turn("chat", 0),
    "replace": lambda store: store.save_turn("chat", "Hi", epoch="", replace_from=(0, "")),
}


@pytest.fixture(params=["url", "engine"])
def store(request, tmp_path, monkeypatch):
    """On a build of SQLite that does not overwrite what is deleted, as most do not."""
    connect = sqlite3.connect

    def careless(*args, **options):
        connection = connect(*args, **options)
        connection.execute("PRAGMA secure_delete = OFF")
        return connection

    for module in (sqlite3, sqlite3.dbapi2):
        monkeypatch.setattr(module, "connect", careless)
    target = f"sqlite:///{tmp_path}/chat.db"
    open_store(target).read("switches to WAL")
    if request.param == "engine":
        target = sqlalchemy.create_engine(target)
        request.addfinalizer(target.dispose)
    with open_store(target) as store:
        yield store


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def add_secret(store):
    store.update("chat", owner="ana")
    epoch = store.append("chat", turn("SECRET " * 2000) + turn("later"))
    store.put_notes("chat", epoch, {"summary": b"SECRET"})


@pytest.mark.parametrize("removal", REMOVALS)
def test_every_removal_scrubs_without_rewriting_the_file(store, tmp_path, monkeypatch, removal):
    monkeypatch.setattr(sqlite, "_SMALL_FILE", 0)
    add_secret(store)
    assert b"SECRET" in on_disk(tmp_path)
    REMOVALS[removal](store)
    assert b"SECRET" not in on_disk(tmp_path)
    with closing(sqlite3.connect(tmp_path / "chat.db")) as database:
        assert database.execute("PRAGMA freelist_count").fetchone()[0] > 0  # VACUUM leaves none.


def test_erased_text_that_lay_among_others_is_in_no_file(store, tmp_path):
    choose = random.Random(0)
    for number in range(60):
        owner = choose.choice(["SECRET", "kept"])
        name = f"{owner} {number % 5}"
        store.update(name, owner=owner, title=f"{owner} {number}")
        epoch = store.append(name, turn(f"{owner} " * choose.randint(1, 2000)))
        store.put_notes(name, epoch, {str(number): owner.encode() * 50})
        if number % 7 == 0:
            store.delete_turn(name, 0)
    store.erase("SECRET")
    assert b"SECRET" not in on_disk(tmp_path)
    assert len(store.conversations(owner="kept")) == 5


def test_a_read_does_not_wait_for_a_removal(store, monkeypatch):
    def read_meanwhile(connection):
        reader = threading.Thread(target=lambda: read.append(store.read("other").length))
        reader.start()
        reader.join(10)

    read = []
    store.append("other", turn(1))
    monkeypatch.setattr(sqlite, "_empty_log", read_meanwhile)
    store.clear("chat")
    assert read == [2]


def test_a_reader_that_keeps_the_text_in_the_log_fails_only_an_erasure(tmp_path, caplog):
    store = open_store(f"sqlite:///{tmp_path}/chat.db?timeout=0.05")
    add_secret(store)
    with closing(sqlite3.connect(tmp_path / "chat.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM tokenwindow_messages")
        assert REMOVALS["replace"](store)
        assert "still using the log" in caplog.text
        with pytest.raises(StoreError, match="Repeat the call"):
            store.erase("ana")
    store.erase("ana")
    assert b"SECRET" not in on_disk(tmp_path)


def test_an_engines_connections_keep_their_settings(tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/chat.db")
    with engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA secure_delete = OFF")
    add_secret(store := open_store(engine))
    store.clear("chat")
    assert b"SECRET" not in on_disk(tmp_path)
    with engine.connect() as connection:
        settings = ("secure_delete", "busy_timeout")
        assert [connection.exec_driver_sql(f"PRAGMA {s}").scalar() for s in settings] == [0, 5000]
    engine.dispose()
