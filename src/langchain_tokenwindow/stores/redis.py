"""Redis: one hash for each conversation, and one script for each operation.

With a single hash, eviction takes all of a conversation or none of it, and any position is one
look-up away. A sorted set for each owner lists their conversations, newest first.
"""

import json
import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Semaphore
from typing import Any
from urllib.parse import urlsplit

import redis
from langchain_core.utils.iter import batch_iterate
from redis.backoff import FullJitterBackoff
from redis.client import NEVER_DECODE
from redis.exceptions import ClusterCrossSlotError, MovedError
from redis.retry import Retry

from langchain_tokenwindow.stores import redis_scripts as scripts
from langchain_tokenwindow.stores.backend import (
    FAR,
    FORMAT_VERSION,
    MARK_SECONDS,
    Backend,
    Expected,
    Header,
    Row,
    Rows,
    Write,
    check_version,
    label,
    matches,
    missing_messages,
    newest_first,
)
from langchain_tokenwindow.stores.codec import to_bytes, to_text
from langchain_tokenwindow.stores.forks import ForkAware, watch
from langchain_tokenwindow.stores.passwords import failure, unreadable_url
from langchain_tokenwindow.stores.types import Settings, StoreError

_FORMAT = "tokenwindow:format"
_CONVERSATION = "tokenwindow:conversation:"
_OWNER = "tokenwindow:owner:"
_MARK = "tokenwindow:removed:"
_ERRORS = (redis.RedisError, redis.exceptions.RedisClusterException)
_slot_in = re.compile(_CONVERSATION + r"([^}]+)").search

# The client's pool raises when it runs out, so callers beyond this many wait their turn.
_MAX_CONNECTIONS = 16

# Bytes, even from a client that was made with decode_responses=True.
_RAW: dict[str, Any] = {NEVER_DECODE: True}


class _ClusterNodeError(StoreError):
    """A client for a single server has reached a node of a cluster."""


def open_redis(url: str) -> "RedisBackend":
    """A backend with a client of its own. This connects, to learn whether it is a cluster."""
    timeouts: dict[str, Any] = {"socket_connect_timeout": 10, "socket_timeout": 60}
    try:
        parts = urlsplit(url)
        if parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment:
            raise ValueError
        client = redis.Redis.from_url(
            url,
            retry=Retry(FullJitterBackoff(base=0.05, cap=1), 2),
            retry_on_error=[redis.ConnectionError, redis.TimeoutError],
            **timeouts,
        )
    except ValueError:
        raise unreadable_url("Redis") from None
    backend = RedisBackend(client, owned=True)
    with suppress(_ClusterNodeError), backend._connected():
        return backend
    try:
        return ClusterBackend(redis.RedisCluster.from_url(url, **timeouts), owned=True)
    except _ERRORS as error:
        passwords = [client.get_connection_kwargs().get("password")]
        raise failure(backend, error, passwords, "The server is part of a cluster.") from None


def borrow_redis(client: Any) -> "RedisBackend":
    """A backend on a user's own client."""
    return (ClusterBackend if isinstance(client, redis.RedisCluster) else RedisBackend)(client)


class RedisBackend(Backend, ForkAware):
    """Keeps its keys under `tokenwindow:`, and leaves the client's settings as they were."""

    _index_prefix = _OWNER
    _headers_at_once = 1000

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

    def read(self, slot: str, start: int = 0, stop: int = 0) -> Rows:
        fields, before, *values = self._script(scripts.READ, [slot], start, stop)
        header = _header(_parse(fields))
        if len(values) != len(range(header.length)[start:stop]):
            raise missing_messages(self)
        return Rows(header, before.decode(), [_row(value, header.epoch) for value in values])

    def pick(self, slot: str, epoch: str, positions: list[int]) -> dict[int, Row]:
        values = zip(positions, self._script(scripts.GET, [slot], epoch, *positions), strict=True)
        return {position: _row(value, epoch) for position, value in values if value}

    def write(self, write: Write, expected: Expected | None) -> str:
        epoch, length, token, owner, empty = expected or Expected("*")
        owner_label = "*" if owner is ... else label(owner) if owner else ""
        span = ("", "") if write.remove is None else (write.remove.start, write.remove.stop)
        settings = _fields(write.settings)
        args = (*_arguments(write), epoch, length, token, owner_label, int(empty), *span)
        args += (len(settings), *settings, *map(_value, write.rows))
        return to_text(self._script(scripts.WRITE, [write.slot], *args, write=True))

    def copy(self, slot: str, expected: Expected, length: int, write: Write) -> bool:
        args = (*_arguments(write), *expected[:3], length)
        return bool(self._script(scripts.COPY, [slot, write.slot], *args, write=True))

    def find(self, before: float, owner: str | None) -> list[Header]:
        slots = self._all_slots() if owner is None else self._indexed(owner, 0)
        return self._matching(slots, before, owner)

    def remove(self, slots: list[str], before: float, owner: str | None) -> list[Header]:
        args = (before, to_bytes(owner or ""))
        commands = [(*self._command(scripts.REMOVE, [slot]), *args) for slot in slots]
        replies = self._pipelined(commands, write=True)
        return [_header(_parse(reply)) for reply in replies if reply]

    def mark(self, names: list[str]) -> None:
        with self._connected() as client:
            pipeline = client.pipeline(transaction=False)
            for name in names:
                pipeline.set(_MARK + name, "", ex=MARK_SECONDS)
            with suppress(redis.ResponseError):  # A server that is full must still let data go.
                pipeline.execute()

    def is_marked(self, name: str) -> bool:
        with self._connected() as client:
            return bool(client.exists(_MARK + name))

    def headers(self, owner: str | None, limit: int, offset: int) -> list[Header]:
        if owner is None or not self._index_prefix:
            return super().headers(owner, limit, offset)
        # The score is minus the time, or 0 for an empty conversation.
        slots = self._indexed(owner, "(0", "LIMIT", offset, limit)
        return newest_first(self._matching(slots, FAR, owner), limit, 0)

    def get_notes(self, slot: str, epoch: str, names: list[str]) -> list[bytes | None]:
        notes = self._script(scripts.GET, [slot], epoch, *(f"note:{name}" for name in names))
        return [note if isinstance(note, bytes) else None for note in notes]

    def put_notes(
        self, slot: str, expected: Expected, notes: dict[str, bytes], rank: int, covers: int
    ) -> None:
        pairs = [part for note in notes.items() for part in note]
        self._script(scripts.PUT_NOTES, [slot], *expected[:3], rank, covers, *pairs)

    def delete_notes(self, slot: str, epoch: str, names: list[str]) -> None:
        self._script(scripts.DELETE_NOTES, [slot], epoch, *names)

    def _all_slots(self) -> list[str]:
        with self._connected() as client:
            text = client.get_encoder().decode
            keys = client.scan_iter("tokenwindow:*conversation:*", count=1000)
            found = (_slot_in(text(key, force=True)) for key in keys)
            return list({match[1] for match in found if match})

    def _indexed(self, owner: str, *up_to: Any) -> list[str]:
        command = ("ZRANGEBYSCORE", _OWNER + label(owner), "-inf", *up_to)
        with self._connected() as client:
            return [slot.decode() for slot in client.execute_command(*command, **_RAW)]

    def _matching(self, slots: list[str], before: float, owner: str | None) -> list[Header]:
        batches = batch_iterate(self._headers_at_once, slots)
        replies = self._pipelined([self._command(scripts.HEADERS, batch) for batch in batches])
        headers = (_header(fields) for reply in replies for fields in _parse(reply))
        # A conversation may have been cleared, or have changed hands, since its slot was found.
        return [header for header in headers if header.epoch and matches(header, before, owner)]

    def _pipelined(self, commands: list[tuple[Any, ...]], *, write: bool = False) -> Any:
        """The replies to several commands, in one round trip."""
        with self._connected(write=write) as client:
            # A transaction would decode its replies, and cannot span a cluster.
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command, **_RAW)
            return pipeline.execute()

    def _script(self, script: str, slots: list[str], *args: Any, write: bool = False) -> Any:
        with self._connected(write=write) as client:
            return client.execute_command(*self._command(script, slots), *args, **_RAW)

    def _command(self, script: str, slots: list[str]) -> tuple[Any, ...]:
        # The braces put a conversation's two keys on the same node of a cluster.
        old_keys = [_CONVERSATION + slot for slot in slots]
        keys = [key for old in old_keys for key in (f"tokenwindow:2:{{{old}}}", old)]
        # EVAL, not EVALSHA: a restart cannot make the server forget the script.
        return "EVAL", script, len(keys), *keys, self._index_prefix

    @contextmanager
    def _connected(self, *, write: bool = False) -> Iterator[Any]:
        sent = False
        try:
            with self._connections:
                if not self._ready:
                    self._prepare()
                sent = write
                yield self._client
        except _ERRORS as error:
            self._ready = False
            unknown = sent and isinstance(error, redis.ConnectionError | redis.TimeoutError)
            advice = "It may or may not have been written: read before writing again."
            passwords = [self._settings.get("password")]
            raise failure(self, error, passwords, advice if unknown else "") from None

    def _prepare(self) -> None:
        try:
            self._client.exists(_FORMAT, _OWNER)  # One node cannot take these keys together.
        except redis.ResponseError as error:
            # Older clients have no classes for these two errors, and keep the server's code.
            is_typed = isinstance(error, ClusterCrossSlotError | MovedError)
            if not (is_typed or str(error).startswith(("CROSSSLOT", "MOVED"))):
                raise
            raise _ClusterNodeError(
                f"{self!r} is a cluster. Pass its URL or a redis.RedisCluster as the store."
            ) from None
        stamp = self._client.execute_command("GET", _FORMAT, **_RAW) or b"1"
        if check_version(stamp.decode(errors="replace"), repr(self)) < FORMAT_VERSION:
            # The stamp is all: each conversation is upgraded by the script that next writes it.
            self._client.set(_FORMAT, FORMAT_VERSION)
        self._ready = True

    def _after_fork(self, *, child: bool) -> None:
        # The client's pool looks after its own connections.
        if child:
            pool = getattr(self._client, "connection_pool", None)
            limit = getattr(pool, "max_connections", _MAX_CONNECTIONS)
            self._connections = Semaphore(min(limit, _MAX_CONNECTIONS))


class ClusterBackend(RedisBackend):
    """Redis Cluster, where a script can reach only one conversation.

    The client keeps each owner's index, so that it holds at least their conversations, in no
    order. Whoever reads it checks the owner in each conversation's own hash.
    """

    _index_prefix = ""
    _headers_at_once = 1

    def close(self) -> None:
        self._ready = False
        for node in self._client.get_nodes() if self._owned else ():
            if node.redis_connection:
                node.redis_connection.connection_pool.disconnect(inuse_connections=False)

    def write(self, write: Write, expected: Expected | None) -> str:
        with self._indexing(write.settings.get("owner"), write.slot):
            return super().write(write, expected)

    def copy(self, slot: str, expected: Expected, length: int, write: Write) -> bool:
        fields = self._script(scripts.EXPORT, [slot], *expected[:3], length)
        if not fields:
            return False
        owner = dict(zip(fields[::2], fields[1::2], strict=True)).get(b"owner")
        with self._indexing(owner and to_text(owner), write.slot):
            args = (*_arguments(write), *fields)
            if not self._script(scripts.IMPORT, [write.slot], *args, write=True):
                return False
        if self.read(slot).header.epoch == expected.epoch:
            return True
        self.remove([write.slot], FAR, None)  # The source was erased between the two scripts.
        return False

    def remove(self, slots: list[str], before: float, owner: str | None) -> list[Header]:
        removed = super().remove(slots, before, owner)
        for header in removed:
            if header.owner:
                slot = header.slot
                with self._connected() as client:
                    client.zrem(_OWNER + label(header.owner), slot)
                if self.read(slot).header.owner == header.owner:  # Just begun anew.
                    self._index(header.owner, slot)
        return removed

    @contextmanager
    def _indexing(self, owner: str | None, slot: str) -> Iterator[None]:
        """Index before, in case this process dies, and after, in case a removal came between."""
        self._index(owner, slot)
        yield
        self._index(owner, slot)

    def _index(self, owner: str | None, slot: str) -> None:
        if owner is not None:
            with self._connected(write=True) as client:
                client.zadd(_OWNER + label(owner), {slot: 0})


def _arguments(write: Write) -> tuple[Any, ...]:
    return write.slot, to_bytes(write.session_id), write.token, write.time


def _fields(settings: Settings) -> list[str | bytes]:
    """Settings as the names and values of a hash's fields."""
    fields: list[str | bytes] = []
    if "owner" in settings:
        fields += "owner", to_bytes(settings["owner"]), "owner_label", label(settings["owner"])
    if "title" in settings:
        fields += "title", to_bytes(settings["title"])
    if "private" in settings:
        fields += "private", "1" if settings["private"] else ""
    return fields


def _value(row: Row) -> bytes:
    return f"{row.token} {'' if row.created is None else row.created} ".encode() + row.body


def _row(value: bytes, epoch: str) -> Row:
    if value.startswith(b"{"):  # From format 1: only a body.
        return Row(epoch, None, value)
    token, _, rest = value.partition(b" ")
    created, _, body = rest.partition(b" ")
    return Row(token.decode(errors="replace"), int(created) if created else None, body)


def _parse(reply: bytes) -> Any:
    return json.loads(to_text(reply))


def _header(fields: Sequence[Any]) -> Header:
    session_id, epoch, length, updated, owner, title, token, private = fields
    if not epoch:
        return Header()
    owner, title, token = owner or None, title or None, token or epoch
    return Header(
        session_id, epoch, int(length), float(updated), owner, title, token, bool(private)
    )
