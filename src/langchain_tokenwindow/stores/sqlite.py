"""A SQLite file, through the standard library.

The statements are those of `sql.py`. Only the connection is not SQLAlchemy's, so that SQLite needs
no extra package, and a turn does not pay for an engine.
"""

import os
import sqlite3
import time
import weakref
from collections.abc import Callable
from threading import Lock
from typing import Any, TypeVar

from langchain_tokenwindow.stores.backend import FORMAT_VERSION
from langchain_tokenwindow.stores.forks import ForkAware, watch
from langchain_tokenwindow.stores.schema import migrate, stored_version
from langchain_tokenwindow.stores.sql import SQLBackend
from langchain_tokenwindow.stores.types import StoreError

T = TypeVar("T")

LOCK_TIMEOUT = 30.0


def when_unlocked(attempt: Callable[[], T], timeout: float) -> T:
    """Retry while another process holds the file.

    SQLite's own waiting does not cover a change of journal mode, and it backs off to a tenth of
    a second, so that whoever has waited longest is the least likely to go next.
    """
    began = time.monotonic()
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            waited = time.monotonic() - began
            busy = getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
            if not busy or waited >= timeout:
                raise
        time.sleep(0.001 if waited < 1 else 0.01)


def _rebuild(connection: sqlite3.Connection) -> None:
    # PRAGMA secure_delete would be quicker, but it misses the copies that a row leaves behind when
    # it moves between pages, and whatever was deleted without it.
    connection.execute("VACUUM")


def _empty_log(connection: sqlite3.Connection) -> None:
    [(busy, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    if busy:  # This statement reports a lock in its result, not as an error.
        error = sqlite3.OperationalError(
            "the conversations are removed, but another connection is still reading the log that "
            "holds their text. Call erase() again when it has finished"
        )
        error.sqlite_errorname = "SQLITE_BUSY"
        raise error


SCRUB_STEPS = (_rebuild, _empty_log)
"""What takes removed text out of a file and its write-ahead log. Each step may be retried."""


class _Connection(sqlite3.Connection):
    def run(self, sql: str, **values: Any) -> list[Any]:
        return self.execute(sql, values).fetchall()

    def run_many(self, sql: str, rows: list[dict[str, Any]]) -> None:
        self.executemany(sql, rows)


def _close(connection: _Connection, lock: Lock) -> None:
    with lock:  # At exit a daemon thread may still be writing.
        connection.close()


class SQLiteBackend(SQLBackend, ForkAware):
    """One connection, which threads take in turn: SQLite has a single writer in any case."""

    _release: "weakref.finalize[..., SQLiteBackend]"

    def __init__(self, path: str, timeout: float = LOCK_TIMEOUT) -> None:
        self._path = path
        self._timeout = timeout
        self._lock = Lock()
        self._connection: _Connection | None = None
        self._file: tuple[int, int] | None = None
        watch(self)

    def __repr__(self) -> str:
        return f"<SQLite store at {self._path}>"

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def scrub(self) -> None:
        for step in SCRUB_STEPS:
            self._run(step)

    def _run(self, work: Callable[[_Connection], T], *, write: bool = False) -> T:
        def attempt() -> T:
            # The lock is free between attempts, so reads go on while a write waits.
            with self._lock, self._connect() as connection:
                if write:
                    connection.execute("BEGIN IMMEDIATE")
                return work(connection)

        try:
            return when_unlocked(attempt, self._timeout)
        except (sqlite3.Error, OSError) as error:
            self.close()  # The file may have been restored from a backup in an older format.
            raise StoreError(f"{self!r} failed: {error}") from error

    def _connect(self) -> _Connection:
        # Writes to a file that has been deleted would succeed, and be lost.
        if self._connection and self._release.alive and self._file == self._identify():
            return self._connection
        self._disconnect()
        connection = sqlite3.connect(
            self._path,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            factory=_Connection,
        )
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        self._connection, self._file = connection, self._identify()
        self._release = weakref.finalize(self, _close, connection, self._lock)
        return connection

    def _prepare(self, connection: _Connection) -> None:
        known = connection.run("SELECT 1 FROM sqlite_master WHERE name = 'tokenwindow_format'")
        version = stored_version(connection, repr(self)) if known else 0
        connection.run("PRAGMA journal_mode = WAL")
        connection.run("PRAGMA synchronous = FULL")
        if version < FORMAT_VERSION:
            with connection:
                connection.run("BEGIN IMMEDIATE")
                migrate(connection, "BLOB", repr(self))

    def _identify(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            return None
        return status.st_dev, status.st_ino

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._release.detach()
            self._connection.close()
            self._connection = None

    def _before_fork(self) -> None:
        # A child inherits SQLite's record of its file locks but not the locks, and even its new
        # connections would trust that record. So no connection may be open at the fork.
        self._lock.acquire()
        self._disconnect()

    def _after_fork(self, *, child: bool) -> None:
        self._lock.release()
