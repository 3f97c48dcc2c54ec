"""Upgrading from format 1, beside a worker that runs the last release of that format."""

import io
import os
import re
import signal
import sqlite3
import subprocess
import sys
import zipfile
from itertools import count
from pathlib import Path

import pytest
import sqlalchemy

from langchain_tokenwindow.stores import engine, schema, sqlite
from langchain_tokenwindow.stores.opening import open_store
from langchain_tokenwindow.stores.types import StoreError
from tests.stores.helpers import fork, run_processes, turn, turns_in
from tests.stores.raw import connect, contents, without_generated_ids, write_version_1
from tests.stores.samples import EVERYTHING

LAST_OF_FORMAT_1 = "b84c314"
OLD_WORKER = """
import sys
from langchain_core.messages import AIMessage, HumanMessage
from langchain_tokenwindow import open_store
from redis import backoff

backoff.ExponentialWithJitterBackoff = backoff.FullJitterBackoff  # redis 5 lacks the first.

def turn(name):
    return [HumanMessage(f"Q {name}"), AIMessage(f"A {name}")]

for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except Exception as error:
        print(repr(error), flush=True)
"""


@pytest.fixture(scope="module")
def old_worker(tmp_path_factory):
    """Calls a method of a store in a process that runs the old release, and gives the repr."""
    folder = tmp_path_factory.mktemp("format-1")
    command = ["git", "archive", "--format=zip", LAST_OF_FORMAT_1, "src"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("the old release is not in this copy's git history")
    with zipfile.ZipFile(io.BytesIO(archive.stdout)) as files:
        files.extractall(folder)
    with subprocess.Popen(
        [sys.executable, "-c", OLD_WORKER],
        env=os.environ | {"PYTHONPATH": str(folder / "src")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def call(url, method):
            print(f"open_store({url!r}).{method}", file=process.stdin, flush=True)
            return process.stdout.readline().strip().strip("'")

        yield call
        process.terminate()  # Forked children hold its input open.


def test_what_the_old_release_wrote_can_be_edited(url, old_worker):
    epoch = old_worker(url, "append('ana', turn(1) + turn(2) + turn(3))")
    old_worker(url, f"put_notes('ana', {epoch!r}, {{'summary': b'of turn 1'}}, rank=2)")
    old_worker(url, f"put_notes('ana', {epoch!r}, {{'vector': b'of any turn'}})")
    store, names = open_store(url), ["summary", "vector"]
    before = store.read("ana")
    assert (before.epoch, before.times, before.owner) == (epoch, [None] * 6, None)
    assert store.conversations()[0].key == before.keys[-1]

    store.fork("ana", "copy", 4)
    copy = store.read("copy")
    assert (copy.messages, copy.times, copy.keys) == (
        turn(1) + turn(2),
        [None] * 4,
        before.keys[:5],
    )
    assert store.get_notes("copy", copy.epoch, names) == [b"of turn 1", None]

    store.update("ana", owner="ana")
    assert store.begin_turn("ana", owner="ana") == epoch
    store.append("ana", turn(4))
    store.rewind("ana", 6)
    assert store.get_notes("ana", epoch, names) == [b"of turn 1", b"of any turn"]
    assert store.conversations(owner="ana")[0].key == before.keys[-1]
    store.delete_turn("ana", 2)
    after = store.read("ana")
    assert (after.messages, after.times) == (turn(1) + turn(3), [None] * 4)
    assert [key in before.keys for key in after.keys] == [True, True, True, False, False]
    assert store.get_notes("ana", epoch, names) == [b"of turn 1", None]
    store.rewind("ana", 1)
    assert store.get_notes("ana", epoch, names) == [None, None]


@pytest.mark.parametrize(
    "method",
    [
        "append('ana', turn('old'))",
        "append('new', turn('old'))",
        "read('ana')",
        "clear('ana')",
        "expire(1e-6)",
        "put_notes('ana', EPOCH, {'summary': b'of removed text'}, rank=9)",
    ],
)
def test_an_old_worker_that_is_still_running_fails_and_changes_nothing(url, old_worker, method):
    epoch = old_worker(url, "append('ana', turn(1) + turn(2))")
    store = open_store(url)
    store.rewind("ana", 2)
    store.append("new", turn(1))
    before = contents(url)
    assert old_worker(url, method.replace("EPOCH", repr(epoch))).startswith("StoreError")
    assert contents(url) == before
    old_worker(url, "close()")
    assert "Upgrade langchain-tokenwindow" in old_worker(url, "read('ana')")


def test_workers_that_open_it_together_upgrade_it_once(url):
    write_version_1(url)
    run_processes(lambda number: open_store(url).append("会話 1", turn(number + 2)), 8)
    store = open_store(url)
    messages = without_generated_ids(store.read("会話 1").messages)
    assert sorted(turns_in(messages)) == list("123456789")
    assert without_generated_ids(store.read("ana").messages) == EVERYTHING


@pytest.mark.parametrize("kind", ["sqlite", "sqlite-engine", "postgres"])
def test_an_upgrade_that_is_killed_at_any_step_changes_nothing(new_url, kind):
    """On Redis the upgrade is one script, which the server runs whole."""
    url = new_url(kind.removesuffix("-engine"))
    write_version_1(url)
    before = contents(url)

    def upgrade(last_step):
        steps = count()

        def migrate(db, *args):
            run = db.run

            def run_then_die(sql):
                rows = run(sql)
                if next(steps) == last_step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return rows

            db.run = run_then_die
            schema.migrate(db, *args)
            db.run = run

        sqlite.migrate = engine.migrate = migrate
        open_store(sqlalchemy.create_engine(url) if "engine" in kind else url).read("ana")

    for last_step in count():
        process = fork.Process(target=upgrade, args=(last_step,))
        process.start()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            break
        assert contents(url) == before
    assert (process.exitcode, last_step > 10) == (0, True)
    with open_store(url) as store:
        assert without_generated_ids(store.read("ana").messages) == EVERYTHING


def test_a_format_1_backup_that_is_restored_under_a_worker_is_upgraded(tmp_path):
    old, live = (f"sqlite:///{tmp_path}/{name}.db" for name in ("old", "live"))
    write_version_1(old)
    store = open_store(live)
    store.append("ana", turn(1))
    store.read("connects the reader")
    with connect(old) as backup, connect(live) as database:
        sqlite3.Connection.backup(backup, database)
    with pytest.raises(StoreError):
        store.read("ana")
    assert without_generated_ids(store.read("ana").messages) == EVERYTHING


@pytest.mark.parametrize("driver", ["url", "psycopg2"])
@pytest.mark.parametrize("version", [0, 1])
def test_a_role_that_may_not_alter_tables_is_told_what_to_run(postgres_server, version, driver):
    url = postgres_server.new_url()
    if version:
        write_version_1(url)
    name = url.rpartition("%3D")[2]
    grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {name} TO {name}"
    # A password that is also in the advice must not garble it.
    target = re.sub("//.*@", f"//{name}:tokenwindow@", url)
    if driver != "url":
        target = sqlalchemy.create_engine(target.replace("postgresql", f"postgresql+{driver}"))
    with connect(url) as admin, open_store(target) as store:
        admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'tokenwindow'")
        admin.execute(f"GRANT USAGE ON SCHEMA {name} TO {name}; {grant}")
        with pytest.raises(StoreError, match="this role may not") as raised:
            store.append("ana", turn(1))
        admin.execute(str(raised.value).partition("or this SQL:")[2])
        admin.execute(grant)
        store.append("ana", turn(1))
        store.update("ana", owner="ana")
        store.fork("ana", "copy")
        assert without_generated_ids(store.read("copy").messages) == (
            EVERYTHING if version else []
        ) + turn(1)
        assert store.erase("ana") == 2
