"""Redis: one hash for each conversation, and one script for each operation.

With a single key, eviction takes all of a conversation or none of it, any position is one
look-up away, and a cluster needs nothing special.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Semaphore
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import ExponentialWithJitterBackoff
from redis.client import NEVER_DECODE
from redis.retry import Retry

from langchain_tokenwindow.stores.backend import (
    FORMAT_VERSION,
    Backend,
    Entry,
    check_version,
    newest_first,
)
from langchain_tokenwindow.stores.forks import ForkAware, watch
from langchain_tokenwindow.stores.passwords import failure, unreadable_url

_FORMAT = "tokenwindow:format"
_PREFIX = "tokenwindow:conversation:"
# The client's pool raises when it runs out, so callers beyond this many wait their turn.
_MAX_CONNECTIONS = 16

_READ = """
local head = redis.call('HMGET', KEYS[1], 'epoch', 'length')
local length = tonumber(head[2]) or 0
local function position(given)
    if given < 0 then return math.max(given + length, 0) end
    return math.min(given, length)
end
local reply = {head[1] or '', length}
for seq = position(tonumber(ARGV[1])), position(tonumber(ARGV[2])) - 1 do
    reply[#reply + 1] = redis.call('HGET', KEYS[1], seq) or nil
end
return reply"""

# A client that loses the reply sends the command again. The receipt makes that harmless.
_APPEND = """
local head = redis.call('HMGET', KEYS[1], 'epoch', 'length', 'receipt:' .. ARGV[1])
local epoch, length = head[1] or ARGV[1], tonumber(head[2]) or 0
if head[3] then return epoch end
for i = 4, #ARGV do
    redis.call('HSET', KEYS[1], length + i - 4, ARGV[i])
end
redis.call('HSET', KEYS[1], 'epoch', epoch, 'length', length + #ARGV - 3,
    'session_id', ARGV[2], 'updated', ARGV[3], 'receipt:' .. ARGV[1], '')
return epoch"""

_REMOVE = """
local updated = tonumber(redis.call('HGET', KEYS[1], 'updated'))
if updated and updated < tonumber(ARGV[1]) then return redis.call('UNLINK', KEYS[1]) end
return 0"""

_PUT_NOTES = """
if redis.call('HGET', KEYS[1], 'epoch') ~= ARGV[1] then return 0 end
for i = 3, #ARGV, 2 do
    local rank = tonumber(redis.call('HGET', KEYS[1], 'rank:' .. ARGV[i]))
    if not rank or rank < tonumber(ARGV[2]) then
        redis.call('HSET', KEYS[1], 'rank:' .. ARGV[i], ARGV[2], 'note:' .. ARGV[i], ARGV[i + 1])
    end
end
return 1"""

# Bytes, even from a client that was made with decode_responses=True.
_RAW: dict[str, Any] = {NEVER_DECODE: True}


def open_redis(url: str) -> "RedisStore":
    """A store with a client of its own."""
    try:
        parts = urlsplit(url)
        if parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment:
            raise ValueError
        client = redis.Redis.from_url(
            url,
            socket_connect_timeout=10,
            socket_timeout=60,
            retry=Retry(ExponentialWithJitterBackoff(base=0.05, cap=1), 2),
        )
    except ValueError:
        raise unreadable_url("Redis") from None
    return RedisStore(client, owned=True)


class RedisStore(Backend, ForkAware):
    """Keeps its keys under `tokenwindow:`, and leaves the client's settings as they were."""

    def __init__(self, client: Any, *, owned: bool = False) -> None:
        self._client = client
        self._settings = client.get_connection_kwargs()
        self._owned = owned
        self._ready = False
        self._after_fork(child=True)
        watch(self)
        if owned:
            weakref.finalize(self, client.close)

    def __repr__(self) -> str:
        where = self._settings.get("path") or self._settings.get("host", "")
        return f"<Redis store at {where}/{self._settings.get('db', 0)}>"

    def close(self) -> None:
        self._ready = False
        if self._owned:
            self._client.connection_pool.disconnect(inuse_connections=False)

    def _read(self, slot: str, start: int, stop: int) -> tuple[str, int, list[bytes]]:
        epoch, length, *bodies = self._script(_READ, slot, start, stop)
        return epoch.decode(), length, bodies

    def _append(
        self, slot: str, session_id: bytes, bodies: list[bytes], token: str, now: float
    ) -> str:
        return str(
            self._script(_APPEND, slot, token, session_id, now, *bodies, write=True), "ascii"
        )

    def _remove(self, slots: list[str], before: float) -> int:
        return sum(self._script(_REMOVE, slot, before, write=True) for slot in slots)

    def _idle(self, before: float) -> list[str]:
        return [slot for slot, entry in self._entries().items() if entry.updated < before]

    def _list(self, limit: int, offset: int) -> list[Entry]:
        return newest_first(self._entries().values(), limit, offset)

    def _get_notes(self, slot: str, epoch: str, names: list[str]) -> list[bytes | None]:
        fields = [f"note:{name}" for name in names]
        with self._connected() as client:
            now, *notes = client.execute_command("HMGET", _PREFIX + slot, "epoch", *fields, **_RAW)
        return notes if now == epoch.encode() else [None] * len(names)

    def _put_notes(self, slot: str, epoch: str, notes: dict[str, bytes], rank: int) -> None:
        pairs = [part for note in notes.items() for part in note]
        self._script(_PUT_NOTES, slot, epoch, rank, *pairs)

    def _entries(self) -> dict[str, Entry]:
        with self._connected() as client:
            text = client.get_encoder().decode
            keys = [text(key, force=True) for key in client.scan_iter(f"{_PREFIX}*", count=1000)]
            # A transaction would decode its replies, and cannot span a cluster.
            pipeline = client.pipeline(transaction=False)
            for key in keys:
                pipeline.execute_command("HMGET", key, *Entry._fields, **_RAW)
            heads = pipeline.execute()
        return {
            key.removeprefix(_PREFIX): Entry(session_id, int(length), float(updated))
            for key, (session_id, length, updated) in zip(keys, heads, strict=True)
            if length  # Otherwise it was cleared since the scan.
        }

    def _script(self, script: str, slot: str, *args: Any, write: bool = False) -> Any:
        # EVAL, not EVALSHA: the scripts are short, and a restart cannot make the server forget.
        with self._connected(write=write) as client:
            return client.execute_command("EVAL", script, 1, _PREFIX + slot, *args, **_RAW)

    @contextmanager
    def _connected(self, *, write: bool = False) -> Iterator[Any]:
        sent = False
        try:
            with self._turns:
                if not self._ready:
                    self._prepare()
                sent = write
                yield self._client
        except (redis.RedisError, redis.exceptions.RedisClusterException) as error:
            self._ready = False
            unknown = sent and isinstance(error, redis.ConnectionError | redis.TimeoutError)
            advice = "It may or may not have been written: read before writing again."
            passwords = [self._settings.get("password")]
            raise failure(self, error, passwords, advice if unknown else "") from None

    def _prepare(self) -> None:
        while (version := self._client.execute_command("GET", _FORMAT, **_RAW)) is None:
            self._client.set(_FORMAT, FORMAT_VERSION, nx=True)
        check_version(version.decode(errors="replace"), repr(self))
        self._ready = True

    def _after_fork(self, *, child: bool) -> None:
        # The client's pool looks after its own connections.
        if child:
            pool = getattr(self._client, "connection_pool", None)
            limit = getattr(pool, "max_connections", _MAX_CONNECTIONS)
            self._turns = Semaphore(min(limit, _MAX_CONNECTIONS))
