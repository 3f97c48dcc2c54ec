"""A SQLite file, through the standard library: a turn costs a fraction of an engine's."""

import os
import sqlite3
import time
import weakref
from collections.abc import Callable
from threading import Lock
from typing import Any, TypeVar

from langchain_tokenwindow.stores.base import StoreError
from langchain_tokenwindow.stores.forks import ForkAware, watch
from langchain_tokenwindow.stores.sql import Connection, SQLStore, is_set_up, set_up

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


class _Connection(sqlite3.Connection):
    def one(self, sql: str, **values: Any) -> list[Any]:
        return self.execute(sql, values).fetchall()

    def many(self, sql: str, rows: list[dict[str, Any]]) -> None:
        self.executemany(sql, rows)


def _close(connection: _Connection, lock: Lock) -> None:
    with lock:  # At exit a daemon thread may still be writing.
        connection.close()


class SQLiteStore(SQLStore, ForkAware):
    """One connection, which threads take in turn: SQLite has a single writer in any case."""

    _release: "weakref.finalize[..., SQLiteStore]"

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

    def _run(self, work: Callable[[Connection], T], *, write: bool = False) -> T:
        def attempt() -> T:
            # The lock is free between attempts, so reads go on while a write waits.
            with self._lock, self._connect() as connection:
                if write:
                    connection.execute("BEGIN IMMEDIATE")
                return work(connection)

        try:
            return when_unlocked(attempt, self._timeout)
        except (sqlite3.Error, OSError) as error:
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
        known = connection.one("SELECT 1 FROM sqlite_master WHERE name = 'tokenwindow_format'")
        ready = known and is_set_up(connection, repr(self))
        connection.one("PRAGMA journal_mode = WAL")
        connection.one("PRAGMA synchronous = FULL")
        if not ready:
            with connection:
                connection.one("BEGIN IMMEDIATE")
                set_up(connection, "BLOB")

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
