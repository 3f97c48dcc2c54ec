"""From whatever `store=` was given to a `Store`, with one store for each database."""

import os
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from urllib.parse import parse_qsl, unquote
from weakref import WeakValueDictionary

from cachetools import LRUCache

from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.stores.forks import registry_lock
from langchain_tokenwindow.stores.memory import InMemoryStore

_URL = re.compile(r"([a-z][a-z0-9]*)(?:\+\w+)?://(.*)", re.IGNORECASE | re.DOTALL)
_EXAMPLES = "'sqlite:///chat.db', 'postgresql://user@host/db' or 'redis://host:6379/0'"

_open: WeakValueDictionary[Hashable, Store] = WeakValueDictionary()
# An app that builds its history object anew for each request holds no store between requests.
# It would reconnect, and read the conversation again, every time.
_recent: LRUCache[Hashable, Store] = LRUCache(16)


def open_store(target: object = None) -> Store:
    """The store for a URL, the path of a SQLite file, a SQLAlchemy engine or a Redis client.

    The same database gives the same store, and nothing connects until it is used. `None` gives
    a new `InMemoryStore`.
    """
    if target is None:
        return InMemoryStore()
    if isinstance(target, Store):
        return target
    if isinstance(target, str):
        return _from_url(target.strip())
    if isinstance(target, os.PathLike):
        return _from_file(os.fsdecode(target))
    return _from_object(target)


def _from_url(url: str) -> Store:
    match = _URL.fullmatch(url)
    if match is None:  # Not quoted, as it may hold a password.
        raise ValueError(f"store= is not a URL. Write one like {_EXAMPLES}.")
    scheme, rest = match[1].lower(), match[2]
    if scheme == "sqlite":
        return _from_sqlite_url(rest)
    if scheme in ("postgresql", "postgres"):
        with _extra("postgres"):
            from langchain_tokenwindow.stores.engine import open_postgres

            url = f"postgresql://{rest}"
            return _shared(url, partial(open_postgres, url))
    if scheme in ("redis", "rediss", "unix"):
        with _extra("redis"):
            from langchain_tokenwindow.stores.redis import open_redis

        url = scheme + url[match.end(1) :]
        return _shared(url, partial(open_redis, url))
    raise ValueError(f"There is no store for {scheme}:// URLs. Use one like {_EXAMPLES}.")


def _from_sqlite_url(rest: str) -> Store:
    path, _, query = rest.partition("?")
    if path in ("", "/", "/:memory:"):
        return InMemoryStore()
    if not path.startswith("/"):
        raise ValueError("A SQLite URL has three slashes before its path: 'sqlite:///chat.db'.")
    options = dict(parse_qsl(query))
    if unknown := options.keys() - {"timeout", "check_same_thread"}:
        raise ValueError(
            f"A SQLite URL takes ?timeout=, not {', '.join(sorted(unknown))}. "
            "For other settings pass a SQLAlchemy engine."
        )
    timeout = float(options["timeout"]) if "timeout" in options else None
    return _from_file(unquote(path[1:]), timeout)


def _from_file(path: str, timeout: float | None = None) -> Store:
    from langchain_tokenwindow.stores.sqlite import LOCK_TIMEOUT, SQLiteStore

    settings = (
        os.path.abspath(os.path.expanduser(path)),
        LOCK_TIMEOUT if timeout is None else timeout,
    )
    return _shared(settings, partial(SQLiteStore, *settings))


def _from_object(target: object) -> Store:
    # By name, so that telling them apart imports neither library.
    kinds = {
        f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(target).__mro__
    }
    if "sqlalchemy.URL" in kinds:
        return _from_url(target.render_as_string(hide_password=False))  # type: ignore[attr-defined]
    if "sqlalchemy.AsyncEngine" in kinds or type(target).__module__.startswith("redis.asyncio"):
        raise TypeError(
            "An async engine or client belongs to one event loop, and a store serves every thread. "
            "Pass its URL or a blocking one: async calls will still not block the loop."
        )
    if "sqlalchemy.Engine" in kinds:
        from langchain_tokenwindow.stores.engine import EngineStore

        return _shared(id(target), partial(EngineStore, target))  # type: ignore[arg-type]
    if kinds & {"redis.Redis", "redis.RedisCluster"}:
        from langchain_tokenwindow.stores.redis import RedisStore

        return _shared(id(target), partial(RedisStore, target))
    raise TypeError(
        f"Expected a Store, a SQLAlchemy engine, a Redis client or a URL like {_EXAMPLES}, "
        f"got {type(target).__module__}.{type(target).__name__}."
    )


def _shared(key: Hashable, make: Callable[[], Store]) -> Store:
    with registry_lock:
        store = _open.get(key)
        if store is None:
            store = _open[key] = make()
        _recent[key] = store
        return store


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This store needs its driver: pip install 'langchain-tokenwindow[{name}]'"
        ) from error
