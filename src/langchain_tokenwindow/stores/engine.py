"""PostgreSQL, or a user's own SQLite engine, through SQLAlchemy."""

import re
import sqlite3
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from threading import Lock
from typing import Any, TypeVar

import sqlalchemy
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError
from sqlalchemy.pool import SingletonThreadPool, StaticPool

from langchain_tokenwindow.stores.backend import FORMAT_VERSION
from langchain_tokenwindow.stores.forks import ForkAware, watch
from langchain_tokenwindow.stores.passwords import failure, unreadable_url
from langchain_tokenwindow.stores.schema import migrate, stored_version
from langchain_tokenwindow.stores.sql import SQLBackend
from langchain_tokenwindow.stores.sqlite import LOCK_TIMEOUT, when_unlocked

T = TypeVar("T")

_SET_UP_LOCK = int.from_bytes(b"tokenwin")
# Without these, a server that has gone silent holds a turn for many minutes.
_NETWORK = {"connect_timeout": "10", "keepalives_idle": "30", "tcp_user_timeout": "60000"}


def open_postgres(address: str) -> "EngineBackend":
    """A store with a pool of its own. Whatever driver the URL names, psycopg is used."""
    try:
        url = sqlalchemy.make_url(address)
    except (ArgumentError, ValueError):
        raise unreadable_url("PostgreSQL") from None
    if url.password is not None and address.split(":", 2)[2].count("@") > 1:
        # The password would end at the first, and its rest be reported as a bad host.
        raise unreadable_url("PostgreSQL")
    # "ssl" is asyncpg's name for the setting.
    query = {"sslmode" if key == "ssl" else key: value for key, value in url.query.items()}
    engine = sqlalchemy.create_engine(
        url.set(drivername="postgresql+psycopg", query={**_NETWORK, **query}),
        pool_size=8,
        max_overflow=0,
        # Prepared statements do not survive a pooler in transaction mode.
        connect_args={"prepare_threshold": None},
    )
    return EngineBackend(engine, owned=True)


@lru_cache(maxsize=64)
def _statement(sql: str, schema: str | None) -> sqlalchemy.TextClause:
    if schema:
        prefix = schema.replace(":", r"\:") + "."
        sql = re.sub(r"\b(?=tokenwindow_)", lambda _: prefix, sql)
    return sqlalchemy.text(sql)


class _Connection:
    def __init__(self, connection: sqlalchemy.Connection) -> None:
        self.raw = connection
        # An engine that is mapped to a tenant's schema keeps its conversations there.
        schemas = connection.get_execution_options().get("schema_translate_map") or {}
        self.schema = schemas.get(None)
        self._quoted = self.schema and connection.dialect.identifier_preparer.quote(self.schema)

    def run(self, sql: str, **values: Any) -> list[Any]:
        result = self.raw.execute(_statement(sql, self._quoted), values)
        return list(map(tuple, result.all())) if result.returns_rows else []

    def run_many(self, sql: str, rows: list[dict[str, Any]]) -> None:
        self.raw.execute(_statement(sql, self._quoted), rows)


class EngineBackend(SQLBackend, ForkAware):
    """Borrows a connection for each call, and leaves the engine's settings as they were."""

    def __init__(self, engine: sqlalchemy.Engine, *, owned: bool = False) -> None:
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
        self._owned = owned
        self._postgres = engine.name == "postgresql"
        self._ready = False
        self._turn = self._new_turn()
        watch(self)
        if owned:
            weakref.finalize(self, engine.dispose)

    def __repr__(self) -> str:
        url = self._engine.url
        return f"<{self._engine.name} store at {url.host or ''}/{url.database or ''}>"

    def close(self) -> None:
        self._ready = False
        if self._owned:
            self._engine.dispose()

    def _run(self, work: Callable[[_Connection], T], *, write: bool = False) -> T:
        try:
            if not self._ready:
                self._patiently(self._prepare, write=True)
                self._ready = True
            return self._patiently(work, write=write)
        except (SQLAlchemyError, sqlite3.Error) as error:
            self._ready = False  # The database may have been made anew.
            raise self._failure(error) from None

    def _patiently(self, work: Callable[[_Connection], T], *, write: bool) -> T:
        attempt = partial(self._attempt, work, write)
        try:
            return when_unlocked(attempt, LOCK_TIMEOUT)
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
        # A pooled connection had died, as after a restart, and nothing was committed on it.
        return attempt()

    def _attempt(self, work: Callable[[_Connection], T], write: bool) -> T:
        # An engine on autocommit would split turns, and a stricter one would fail them.
        level = "SERIALIZABLE"  # The only transactional level that SQLite has.
        if self._postgres:
            level = "READ COMMITTED" if write else "AUTOCOMMIT"
        committing = False
        try:
            with self._turn, self._engine.connect() as connection:
                result = work(_Connection(connection.execution_options(isolation_level=level)))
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

    def _prepare(self, db: _Connection) -> None:
        if self._postgres:
            # Two sessions can both pass the check in CREATE TABLE IF NOT EXISTS.
            db.run("SELECT pg_advisory_xact_lock(:key)", key=_SET_UP_LOCK)
        known = sqlalchemy.inspect(db.raw).has_table("tokenwindow_format", db.schema)
        if not known or stored_version(db, repr(self)) < FORMAT_VERSION:
            migrate(db, "BYTEA" if self._postgres else "BLOB", repr(self))

    def _failure(self, error: Exception, advice: str = "") -> Exception:
        # The driver's own error: SQLAlchemy's would quote the user's messages.
        url = self._engine.url
        passwords = (url.password, *url.normalized_query.get("password", ()))
        return failure(self, getattr(error, "orig", None) or error, passwords, advice)

    def _new_turn(self) -> AbstractContextManager[Any]:
        shared = not self._postgres or isinstance(self._engine.pool, StaticPool)
        return Lock() if shared else nullcontext()

    def _after_fork(self, *, child: bool) -> None:
        if child:
            self._turn = self._new_turn()
            if self._postgres:
                self._engine.dispose(close=False)
