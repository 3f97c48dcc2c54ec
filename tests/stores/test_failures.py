"""Servers that restart, connections that drop, and databases that refuse."""

import socket
import sqlite3
import traceback
from contextlib import closing, suppress
from threading import Thread, Timer
from urllib.parse import urlsplit

import pytest
import redis
import sqlalchemy
from redis.backoff import NoBackoff
from redis.retry import Retry

from langchain_tokenwindow.stores.opening import open_store
from langchain_tokenwindow.stores.types import StoreError
from tests.stores.helpers import turn, turns_in
from tests.support.databases import PASSWORD, Postgres, Redis, server_or_skip


class Relay:
    """Passes traffic to one of our servers, and can lose a reply or go silent."""

    def __init__(self, url):
        self.port = urlsplit(url).port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self.port}/", f":{self.listener.getsockname()[1]}/")
        self.lose_reply_to = None
        self.silent_from = None
        self.silent = False
        Thread(target=self.accept, daemon=True).start()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def accept(self):
        with suppress(OSError):
            while True:
                client = self.listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self.port))
                doomed = []
                Thread(target=self.requests, args=(client, server, doomed), daemon=True).start()
                Thread(target=self.replies, args=(client, server, doomed), daemon=True).start()

    def requests(self, client, server, doomed):
        with suppress(OSError), server:
            while data := client.recv(65536):
                if self.lose_reply_to and self.lose_reply_to in data:
                    self.lose_reply_to = None
                    doomed.append(True)
                if self.silent_from and self.silent_from in data:
                    self.silent = True
                if not self.silent:
                    server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def replies(self, client, server, doomed):
        with suppress(OSError), client:
            while (data := server.recv(65536)) and not doomed:
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)


def logged(raised):
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("kind", [Postgres, Redis])
def test_a_server_that_crashes_and_returns_loses_nothing(kind):
    with server_or_skip(kind, durable=kind is Redis) as server, open_store(server.url) as store:
        epoch = store.append("ana", turn(1))
        server.crash()
        server.start()
        assert store.append("ana", turn(2)) == epoch
        server.crash()
        with pytest.raises(StoreError, match=r"127\.0\.0\.1") as raised:
            store.append("ana", turn("refused"))
        assert PASSWORD not in logged(raised)
        server.start()
        store.append("ana", turn(3))
        assert turns_in(store.read("ana").messages) == ["1", "2", "3"]


@pytest.mark.parametrize("kind", ["postgres", "redis"])
def test_a_lost_reply_is_retried_without_a_duplicate(new_url, kind):
    with closing(Relay(new_url(kind))) as relay, open_store(relay.url) as store:
        store.append("ana", turn(1))
        relay.lose_reply_to = b"A 2"
        store.append("ana", turn(2))
        assert relay.lose_reply_to is None
        assert turns_in(store.read("ana").messages) == ["1", "2"]


@pytest.mark.parametrize(("kind", "last_word"), [("postgres", b"COMMIT\0"), ("redis", b"A 2")])
def test_a_write_whose_fate_is_unknown_says_so(new_url, kind, last_word):
    with closing(Relay(new_url(kind))) as relay:
        never_retries = {"retry": Retry(NoBackoff(), 0)}
        target = redis.from_url(relay.url, **never_retries) if kind == "redis" else relay.url
        with open_store(target) as store:
            store.append("ana", turn(1))
            relay.lose_reply_to = last_word
            with pytest.raises(StoreError, match="may or may not"):
                store.append("ana", turn(2))
            assert turns_in(store.read("ana").messages) == ["1", "2"]


@pytest.mark.parametrize(
    ("last_word", "error"),
    [(b"A 2", "timeout expired"), (b"COMMIT\0", "(?s)timed out.*may or may")],
)
def test_a_postgres_host_that_is_alive_but_silent_times_out(new_url, last_word, error):
    url = new_url("postgres") + "&tcp_user_timeout=500&connect_timeout=2"
    with closing(Relay(url)) as relay, open_store(relay.url) as store:
        store.append("ana", turn(1))
        relay.silent_from = last_word
        with pytest.raises(StoreError, match=error):
            store.append("ana", turn(2))
        relay.silent_from, relay.silent = None, False
        store.append("ana", turn(3))
        assert turns_in(store.read("ana").messages) == ["1", "3"]


@pytest.mark.parametrize("kind", ["postgres", "redis"])
@pytest.mark.parametrize("edit", ["delete_turn", "fork"])
def test_an_edit_whose_reply_is_lost_happens_once(new_url, kind, edit):
    with closing(Relay(new_url(kind))) as relay, open_store(relay.url) as store:
        store.append("ana", turn(1) + turn(2) + turn(3))
        relay.lose_reply_to = b"local function upgrade" if kind == "redis" else b"RETURNING"
        if edit == "fork":
            store.fork("ana", "copy", 4)
        else:
            store.delete_turn("ana", -1)
        assert relay.lose_reply_to is None
        assert turns_in(store.read("copy" if edit == "fork" else "ana").messages) == ["1", "2"]


@pytest.mark.parametrize("kind", ["postgres", "redis"])
@pytest.mark.parametrize("joint", ["", "%40", "@", "/", "#", "?", ":", "[", "@x/", "@x?y="])
def test_errors_never_show_a_password(new_url, kind, joint):
    halves = "Left7", "Right9"
    url = new_url(kind).replace(PASSWORD, joint.join(halves))
    with pytest.raises((StoreError, ValueError)) as raised:
        open_store(url).read("ana")
    assert not any(half.lower() in logged(raised).lower() for half in halves)


def test_a_store_does_not_print_its_password(url):
    assert PASSWORD not in repr(open_store(url))


@pytest.mark.parametrize("borrowed", [False, True])
def test_a_turn_that_fails_halfway_leaves_nothing(tmp_path, borrowed):
    url = f"sqlite:///{tmp_path}/chat.db"
    target = sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT") if borrowed else url
    store = open_store(target)
    store.append("ana", turn(1))
    with closing(sqlite3.connect(tmp_path / "chat.db")) as database:
        database.execute(
            "CREATE TRIGGER disk BEFORE INSERT ON tokenwindow_messages WHEN NEW.seq = 3 "
            "BEGIN SELECT RAISE(FAIL, 'no room'); END"
        )
    with pytest.raises(StoreError, match="no room"):
        store.append("ana", turn(2))
    assert store.read("ana").messages == turn(1)


def test_a_locked_file_is_waited_for_and_then_reported(tmp_path):
    url = f"sqlite:///{tmp_path}/chat.db"
    hasty = open_store(f"{url}?timeout=0.05")
    hasty.append("ana", turn(1))
    with closing(sqlite3.connect(tmp_path / "chat.db", check_same_thread=False)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="locked"):
            hasty.append("ana", turn("refused"))
        assert hasty.read("ana").length == 2
        Timer(0.1, holder.rollback).start()
        open_store(url).append("ana", turn(2))
    assert turns_in(hasty.read("ana").messages) == ["1", "2"]


def test_a_path_that_is_no_database_is_named_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("Dear diary" * 100)
    for name in ["notes.txt", "absent/chat.db"]:
        with pytest.raises(StoreError, match=name):
            open_store(tmp_path / name).append("ana", turn(1))
    assert (tmp_path / "notes.txt").read_text() == "Dear diary" * 100


def test_a_full_redis_refuses_whole_turns_and_can_still_be_read_and_cleared():
    with server_or_skip(Redis) as server, open_store(server.url) as store:
        store.append("ana", turn(1))
        server.connect().config_set("maxmemory", 1)
        with pytest.raises(StoreError, match="maxmemory"):
            store.append("ana", turn(2))
        assert store.read("ana").messages == turn(1)
        store.clear("ana")
        assert store.read("ana").length == 0
