import copy
import gc
import pickle
import shutil
import subprocess
import sys
import time
import weakref

import pytest
import redis
import redis.asyncio
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

from langchain_tokenwindow.stores import opening
from langchain_tokenwindow.stores.memory import InMemoryStore
from langchain_tokenwindow.stores.opening import open_store
from langchain_tokenwindow.stores.types import StoreError
from tests.stores.helpers import run_processes, turn
from tests.support.databases import PASSWORD, Redis, free_port, server_or_skip


def python(code, cwd):
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("target", [None, "sqlite://", "sqlite:///:memory:"])
def test_memory_is_private(target):
    store = open_store(target)
    store.append("ana", turn(1))
    assert isinstance(store, InMemoryStore)
    assert open_store(store) is store
    assert open_store(target).read("ana").length == 0


def test_a_url_gives_the_same_store_even_if_nobody_holds_it(url):
    first = weakref.ref(open_store(url))
    gc.collect()
    assert open_store(url) is first()


def test_stores_that_nobody_uses_are_closed(tmp_path):
    for number in range(40):
        open_store(tmp_path / f"{number}.db").append("ana", turn(1))
    assert len(list(tmp_path.glob("*-wal"))) == 16


def test_spellings_of_a_sqlite_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    store = open_store("sqlite:///my chat.db")
    spellings = ["SQLite:///./my chat.db\n", "sqlite+aiosqlite:///my%20chat.db"]
    spellings += ["sqlite:///~/my chat.db", "sqlite:///my chat.db?check_same_thread=false"]
    spellings += [tmp_path / "my chat.db", sqlalchemy.make_url("sqlite:///my chat.db")]
    assert {open_store(spelling) for spelling in spellings} == {store}
    monkeypatch.chdir(tmp_path.parent)
    assert open_store("sqlite:///my chat.db") is not store
    store.append("ana", turn(1))
    assert (tmp_path / "my chat.db").exists()


@pytest.mark.parametrize("pattern", ["chat.db", "chat.db*"])
def test_a_file_that_is_deleted_is_made_anew(tmp_path, pattern):
    store = open_store(tmp_path / "chat.db")
    store.append("ana", turn(1))
    for path in tmp_path.glob(pattern):
        path.unlink()
    assert store.read("ana").length == 0
    store.append("ana", turn(2))
    store.close()
    shutil.copy(tmp_path / "chat.db", tmp_path / "copy.db")
    assert open_store(tmp_path / "copy.db").read("ana").messages == turn(2)


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+asyncpg", "postgresql+psycopg2"])
def test_spellings_of_a_postgres_url(new_url, scheme):
    url = new_url("postgres")
    assert open_store(url.replace("postgresql", scheme)) is open_store(url)
    with open_store(url.replace("postgresql", scheme) + "&ssl=disable") as store:
        assert store.read("ana").length == 0


def test_redis_on_a_unix_socket():
    with (
        server_or_skip(Redis, options=["--unixsocket", "socket"]) as server,
        open_store(f"unix://:{PASSWORD}@{server.directory}/socket") as store,
    ):
        store.append("ana", turn(1))
        assert store.read("ana").messages == turn(1)


def test_redis_as_a_cluster():
    options = ["--cluster-enabled", "yes"]
    options += ["--cluster-port", str(free_port()), "--cluster-announce-ip", "127.0.0.1"]
    with server_or_skip(Redis, options=options) as server, server.connect() as admin:
        admin.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        while b"cluster_state:ok" not in admin.execute_command("CLUSTER", "INFO"):
            time.sleep(0.05)
        with pytest.raises(StoreError, match="is a cluster"):
            open_store(admin).append("ana", turn(0))
        with redis.RedisCluster.from_url(server.url) as cluster:
            open_store(cluster).append("ana", turn(1))
        with open_store(server.url) as store:
            store.append("ana", turn(2))
            assert store.read("ana").messages == turn(1) + turn(2)
            assert [found.length for found in store.conversations()] == [4]

            store.update("ana", owner="first")
            epoch = store.begin_turn("ana", owner="first")
            store.put_derived("ana", epoch, {"key": b"value"}, covers=0, key="")
            store.fork("ana", "copy", 2)
            store.fork("ana", "gift")
            store.update("gift", owner="second")
            store.delete_turn("ana", 0)
            page = store.read("copy")
            assert page.messages == turn(1)
            assert store.get_notes("copy", page.epoch, ["key"]) == [b"value"]
            listed = store.conversations(owner="first")
            assert [found.session_id for found in listed] == ["ana", "copy"]
            assert store.conversations(owner="first", offset=1) == listed[1:]
            store.put_owner_notes("first", {"key": b"value"})
            records = store.export("first")
            assert store.erase("first") == 2
            assert store.get_owner_notes("first", ["key"]) == [None]
            with pytest.raises(ValueError, match="just been removed"):
                store.update("copy", title="Late")
            assert store.restore(records) == 2
            assert store.export("first") == records
            assert [found.session_id for found in store.conversations(owner="second")] == ["gift"]


def test_an_engine_is_left_as_it_was(new_url):
    url = new_url("postgres").replace("postgresql", "postgresql+psycopg")
    engine = sqlalchemy.create_engine(url, isolation_level="SERIALIZABLE")
    with open_store(engine) as store:
        store.append("ana", turn(1))
        assert store.read("ana").length == 2
    assert open_store(engine) is store
    assert engine.pool.checkedin() == 1
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SHOW transaction_isolation").scalar() == "serializable"
    engine.dispose()


def test_engines_mapped_to_different_schemas_do_not_mix(postgres_url):
    engine = sqlalchemy.create_engine(postgres_url.replace("postgresql", "postgresql+psycopg"))
    for tenant in ["Tenant A", "tenant :b"]:
        with engine.begin() as connection:
            connection.execute(sqlalchemy.schema.CreateSchema(tenant))
        store = open_store(engine.execution_options(schema_translate_map={None: tenant}))
        store.append("ana", turn(tenant))
        assert store.read("ana").messages == turn(tenant)
    engine.dispose()


async def test_an_engine_with_one_shared_connection():
    engine = sqlalchemy.create_engine(
        "sqlite://", poolclass=sqlalchemy.StaticPool, connect_args={"check_same_thread": False}
    )
    open_store(engine).append("ana", turn(1))
    assert (await open_store(engine).aread("ana")).messages == turn(1)


@pytest.mark.parametrize(
    ("target", "advice"),
    [
        ("chat.db", "sqlite:///chat.db"),
        ("", "not a URL"),
        ("sqlite://chat.db", "three slashes"),
        ("sqlite:///chat.db?mode=ro", "not mode"),
        ("mysql://127.0.0.1/db", "no store for mysql"),
        (42, r"got builtins\.int"),
        (sqlalchemy.create_engine("sqlite://"), "each thread"),
        (create_async_engine("sqlite+aiosqlite://"), "Pass its URL"),
        (create_async_engine("sqlite+aiosqlite://").sync_engine, "Pass its URL"),
        (redis.asyncio.Redis(), "Pass its URL"),
    ],
)
def test_a_target_that_cannot_work_says_what_would(target, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        open_store(target)


def test_a_copy_or_a_pickle_reaches_the_same_database(url):
    store = open_store(url)
    store.append("ana", turn(1))
    assert copy.deepcopy(store) is store

    def another_process(_):
        opening._open.clear()  # It has not opened this database.
        loaded = pickle.loads(pickle.dumps(store))
        assert loaded is not store and loaded.read("ana").length == 2

    run_processes(another_process, 1)


def test_a_pickle_of_memory_holds_the_conversations():
    store = InMemoryStore()
    assert pickle.loads(pickle.dumps(store)).conversations() == []
    store.append("chat", turn(1))
    store.update("chat", owner="ana")
    loaded = pickle.loads(pickle.dumps(store))
    assert copy.deepcopy(store) is store
    assert loaded.conversations(owner="ana") == store.conversations()
    loaded.append("chat", turn(2))
    assert (store.read("chat").length, loaded.read("chat").length) == (2, 4)


def test_a_store_on_an_engine_says_why_it_cannot_be_pickled(tmp_path):
    store = open_store(sqlalchemy.create_engine(f"sqlite:///{tmp_path}/chat.db"))
    assert copy.deepcopy(store) is store
    with pytest.raises(TypeError, match="from a URL"):
        pickle.dumps(store)


def test_opening_on_an_event_loop_blocks_on_nothing_and_imports_no_driver(new_url, tmp_path):
    targets = ["sqlite:///relative.db", new_url("postgres"), new_url("redis")]
    code = f"""
import asyncio, sys
from blockbuster import blockbuster_ctx
from langchain_tokenwindow import open_store

async def main():
    stores = list(map(open_store, {targets!r}))
    assert not {{"sqlalchemy", "psycopg", "redis"}} & sys.modules.keys()
    for store in stores:
        await store.aappend("ana", "Hello")

with blockbuster_ctx():
    asyncio.run(main())
"""
    assert python(code, tmp_path).stderr == ""


def test_sqlite_needs_no_driver_and_missing_ones_name_their_extra(tmp_path):
    done = python(
        """
import atexit, sys
sys.modules.update(sqlalchemy=None, psycopg=None, redis=None)
atexit.register(lambda: open_store("sqlite:///chat.db").append("ana", "Goodbye"))
from langchain_tokenwindow import open_store
open_store("sqlite:///chat.db").append("ana", "Hello")
for url in ["postgresql://127.0.0.1/db", "redis://127.0.0.1"]:
    try:
        open_store(url)
    except ImportError as error:
        print(error)
""",
        tmp_path,
    )
    assert done.stderr == ""
    assert "[postgres]" in done.stdout
    assert "[redis]" in done.stdout
    assert open_store(tmp_path / "chat.db").read("ana").length == 2
