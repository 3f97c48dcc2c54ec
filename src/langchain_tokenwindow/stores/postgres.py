"""PostgreSQL from a URL: a pool of our own, whose connections give up on a silent server."""

import math
import time
import weakref
from collections.abc import Generator
from typing import Any, TypeVar

import psycopg
import sqlalchemy
from sqlalchemy.exc import ArgumentError

from langchain_tokenwindow.stores.engine import EngineBackend, EngineConnection
from langchain_tokenwindow.stores.passwords import unreadable_url

T = TypeVar("T")

_DEFAULTS = {"connect_timeout": "10", "keepalives_idle": "30", "tcp_user_timeout": "20000"}


class _TimedConnection(psycopg.Connection[Any]):
    """Closes itself when the server has not answered for `timeout` seconds.

    TCP's own timeouts notice only a dead network. They wait for ever on a host that is frozen, or
    behind a proxy that has lost its server, and so does `statement_timeout`.
    """

    timeout = math.inf

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._timed(gen), *args, **kwargs)

    def _timed(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        # psycopg resumes `steps` when the socket is ready, and ten times a second when it is not.
        heard = time.monotonic()
        try:
            waiting_for = next(steps)
            while True:
                if ready := (yield waiting_for):
                    heard = time.monotonic()
                elif time.monotonic() - heard > self.timeout:
                    self.close()
                    raise psycopg.OperationalError(
                        f"timed out: the server has not answered for {self.timeout:g} seconds"
                    )
                waiting_for = steps.send(ready)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]


class PostgresBackend(EngineBackend):
    """Whatever driver the URL names, psycopg is used."""

    def __init__(self, address: str) -> None:
        url = _parse(address)
        timeout = int(url.normalized_query["tcp_user_timeout"][-1]) / 1000 or math.inf
        engine = sqlalchemy.create_engine(url, pool_size=8, max_overflow=0)

        def connect(_dialect: Any, _record: Any, args: Any, settings: Any) -> _TimedConnection:
            # Prepared statements do not survive a pooler in transaction mode.
            connection = _TimedConnection.connect(*args, **settings, prepare_threshold=None)
            connection.timeout = timeout
            return connection

        sqlalchemy.event.listen(engine, "do_connect", connect)
        super().__init__(engine)
        weakref.finalize(self, engine.dispose)

    def close(self) -> None:
        super().close()
        self._engine.dispose()

    def _migrate(self, db: EngineConnection) -> None:
        # With many notes this takes long. If it timed out, it would do so at every attempt.
        connection = db.driver_connection
        timeout, connection.timeout = connection.timeout, math.inf
        try:
            super()._migrate(db)
        finally:
            connection.timeout = timeout


def _parse(address: str) -> sqlalchemy.URL:
    try:
        url = sqlalchemy.make_url(address)
    except (ArgumentError, ValueError):
        raise unreadable_url("PostgreSQL") from None
    if url.password is not None and address.split(":", 2)[2].count("@") > 1:
        # The password would end at the first, and its rest be reported as a bad host.
        raise unreadable_url("PostgreSQL")
    # "ssl" is asyncpg's name for the setting.
    query = {"sslmode" if key == "ssl" else key: value for key, value in url.query.items()}
    return url.set(drivername="postgresql+psycopg", query={**_DEFAULTS, **query})
