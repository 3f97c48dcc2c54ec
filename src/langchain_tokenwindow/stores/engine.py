"""PostgreSQL or SQLite through a SQLAlchemy engine."""

import math
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from threading import Lock
from typing import Any, TypeVar

import sqlalchemy
from sqlalchemy.exc import DBAPIError, ProgrammingError, SQLAlchemyError
from sqlalchemy.pool import SingletonThreadPool, StaticPool

from langchain_tokenwindow.stores.backend import FORMAT_VERSION
from langchain_tokenwindow.stores.forks import ForkAware, watch
from langchain_tokenwindow.stores.passwords import failure
from langchain_tokenwindow.stores.schema import migrate, migration_script, stored_version
from langchain_tokenwindow.stores.sql import SQLBackend
from langchain_tokenwindow.stores.sqlite import LOCK_TIMEOUT, scrub, when_unlocked

T = TypeVar("T")

_MIGRATION_LOCK = int.from_bytes(b"tokenwin")
_INSUFFICIENT_PRIVILEGE = "42501"


class EngineConnection:
    """A `Connection` on SQLAlchemy. An engine that is mapped to a schema keeps its tables there."""

    def __init__(self, connection: sqlalchemy.Connection) -> None:
        self._connection = connection
        schemas = connection.get_execution_options().get("schema_translate_map") or {}
        self._schema = schemas.get(None)
        quote = connection.dialect.identifier_preparer.quote
        self.prefix = f"{quote(self._schema)}." if self._schema else ""
        self.driver_connection: Any = connection.connection.driver_connection

    def run(self, sql: str, **values: Any) -> list[Any]:
        result = self._connection.execute(_statement(sql, self.prefix), values)
        return list(map(tuple, result.all())) if result.returns_rows else []

    def executemany(self, sql: str, rows: list[dict[str, Any]]) -> None:
        if rows:  # SQLAlchemy takes an empty list for one run without values.
            self._connection.execute(_statement(sql, self.prefix), rows)

    def has_table(self, name: str) -> bool:
        return sqlalchemy.inspect(self._connection).has_table(name, self._schema)


@lru_cache(maxsize=128)
def _statement(sql: str, prefix: str) -> sqlalchemy.TextClause:
    return sqlalchemy.text(_in_schema(sql, prefix.replace(":", r"\:")))


def _in_schema(sql: str, prefix: str) -> str:
    return re.sub(r"\b(?=tokenwindow_)", lambda _: prefix, sql)


class EngineBackend(SQLBackend, ForkAware):
    """Borrows a connection for each call, and leaves the engine's settings as they were."""

    def __init__(self, engine: sqlalchemy.Engine) -> None:
        if engine.name not in ("postgresql", "sqlite"):
            raise ValueError(f"A store needs a PostgreSQL or SQLite engine, got {engine.name}.")
        if engine.dialect.is_async:
            raise TypeError("This engine has an async driver. Pass its URL or a blocking engine.")
        if isinstance(engine.pool, SingletonThreadPool):
            raise ValueError(
                "This engine gives each thread a database of its own, so turns would be lost. "
                "Use a file, InMemoryStore() or poolclass=StaticPool."
            )
        self._engine = engine
        self._postgres = engine.name == "postgresql"
        self._ready = False
        self._lock = Lock()
        watch(self)

    def __repr__(self) -> str:
        url = self._engine.url
        return f"<{self._engine.name} store at {url.host or ''}/{url.database or ''}>"

    def close(self) -> None:
        self._ready = False

    def scrub(self, *, insist: bool = False, rebuild: bool = False) -> None:
        def run(step: Callable[[sqlite3.Connection], None], wait: float) -> None:
            # Past SQLAlchemy, which may begin a transaction.
            self._run(lambda db: step(db.driver_connection), write=True, wait=wait)

        if not self._postgres:
            scrub(run, insist, rebuild)

    def _run(
        self, work: Callable[[EngineConnection], T], *, write: bool = False, wait: float = math.inf
    ) -> T:
        try:
            if not self._ready:
                self._retrying(self._prepare, True, wait)
                self._ready = True
            return self._retrying(work, write, wait)
        except (SQLAlchemyError, sqlite3.Error) as error:
            self._ready = False  # The database may have been made anew, or restored.
            raise self._failure(error) from None

    def _retrying(self, work: Callable[[EngineConnection], T], write: bool, wait: float) -> T:
        attempt = partial(self._attempt, work, write)
        try:
            return when_unlocked(attempt, min(wait, LOCK_TIMEOUT))
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
        # A pooled connection had died, as after a restart, and nothing was committed on it.
        return attempt()

    def _attempt(self, work: Callable[[EngineConnection], T], write: bool) -> T:
        # An engine on autocommit would split turns, and a stricter one would fail them.
        level = "SERIALIZABLE"  # The only transactional level that SQLite has.
        if self._postgres:
            level = "READ COMMITTED" if write else "AUTOCOMMIT"
        # Threads take turns where there is one writer, or one connection.
        sqlite_write, committing = write and not self._postgres, False
        lock = self._lock if sqlite_write or isinstance(self._engine.pool, StaticPool) else None
        try:
            with lock or nullcontext(), self._engine.connect() as connection:
                db = EngineConnection(connection.execution_options(isolation_level=level))
                with _as_our_own(db.driver_connection) if sqlite_write else nullcontext():
                    result = work(db)
                committing = write
                connection.commit()
                return result
        except DBAPIError as error:
            if committing and error.connection_invalidated:
                raise self._failure(
                    error, "It may or may not have committed: read before writing again."
                ) from None
            if isinstance(error.orig, sqlite3.Error):
                raise error.orig from None
            raise

    def _prepare(self, db: EngineConnection) -> None:
        version = stored_version(db, repr(self)) if db.has_table("tokenwindow_format") else 0
        if version == FORMAT_VERSION:
            return
        try:
            self._migrate(db)
        except ProgrammingError as error:
            # psycopg and psycopg2 have different names for the error's code.
            codes = (getattr(error.orig, name, None) for name in ("sqlstate", "pgcode"))
            if _INSUFFICIENT_PRIVILEGE not in codes:
                raise
            raise self._failure(error, _what_to_run(version, db.prefix)) from None

    def _migrate(self, db: EngineConnection) -> None:
        if self._postgres:
            # Two sessions can both pass the check in CREATE TABLE IF NOT EXISTS.
            db.run("SELECT pg_advisory_xact_lock(:key)", key=_MIGRATION_LOCK)
        migrate(db, "BYTEA" if self._postgres else "BLOB", repr(self))

    def _failure(self, error: Exception, advice: str = "") -> Exception:
        # The driver's own error: SQLAlchemy's would quote the user's messages.
        url = self._engine.url
        passwords = (url.password, *url.normalized_query.get("password", ()))
        return failure(self, getattr(error, "orig", None) or error, passwords, advice)

    def _after_fork(self, *, child: bool) -> None:
        if child:
            self._lock = Lock()
            if self._postgres:
                self._engine.dispose(close=False)


@contextmanager
def _as_our_own(connection: sqlite3.Connection) -> Iterator[None]:
    """For one write, zero what is deleted, and leave the waiting to `when_unlocked`."""
    [(zeroes,)] = connection.execute("PRAGMA secure_delete")
    [(timeout,)] = connection.execute("PRAGMA busy_timeout")
    connection.execute("PRAGMA secure_delete = ON")
    connection.execute("PRAGMA busy_timeout = 0")
    try:
        yield
    finally:
        connection.execute(f"PRAGMA secure_delete = {('OFF', 'ON', 'FAST')[zeroes]}")
        connection.execute(f"PRAGMA busy_timeout = {timeout}")


def _what_to_run(version: int, prefix: str) -> str:
    need = f"upgraded from format {version}" if version else "created"
    return (
        f"The tables must be {need}, which this role may not do. Nothing was changed. Once, as a "
        "role that owns the schema and its tables, run\n"
        'python -c "from langchain_tokenwindow import open_store; '
        "open_store('<its URL>').conversations(limit=0)\"\n"
        f"or this SQL:\n{_in_schema(migration_script(version), prefix)}"
    )
