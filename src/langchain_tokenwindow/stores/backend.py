"""What the built-in stores share: checking, encoding and naming. They only move bytes."""

import re
import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from operator import index
from secrets import token_hex
from typing import Any, NamedTuple

from langchain_tokenwindow.stores.base import (
    Listing,
    Page,
    SessionId,
    Store,
    StoreError,
    session_key,
)
from langchain_tokenwindow.stores.codec import decode, encode, to_bytes, to_text
from langchain_tokenwindow.transcript.messages import as_messages

FORMAT_VERSION = 1

# Beyond any real position or rank, and exact in the floats that Redis scripts compute with.
_FAR = 2**53
_is_plain = re.compile(r"[\w.:@-]{1,128}", re.ASCII).fullmatch


class Entry(NamedTuple):
    """A conversation in a listing."""

    session_id: bytes
    length: int
    updated: float


def label(name: str) -> str:
    """A name that is short and harmless in any index or key. Ordinary names stay readable."""
    return name if _is_plain(name) else "#" + sha256(to_bytes(name)).hexdigest()


def check_version(found: object, where: str) -> None:
    if str(found) != str(FORMAT_VERSION):
        raise StoreError(
            f"{where} holds conversations in format {found}, and this release reads format "
            f"{FORMAT_VERSION}. Nothing was changed. Upgrade langchain-tokenwindow."
        )


def newest_first(entries: Iterable[Entry], limit: int, offset: int) -> list[Entry]:
    ordered = sorted(entries, key=lambda entry: (-entry.updated, entry.session_id))
    return ordered[offset : offset + limit]


class Backend(Store):
    """A store of encoded messages. A `slot` is the `label` of a session id."""

    def read(self, session_id: SessionId, start: int = 0, stop: int | None = None) -> Page:
        start, stop = _clamp(start), _FAR if stop is None else _clamp(stop)
        epoch, length, bodies = self._read(_slot(session_id), start, stop)
        span = range(length)[start:stop]
        if len(bodies) != len(span):
            raise StoreError(
                f"Some of this conversation is missing from {self!r}. Restore or clear it."
            )
        return Page(epoch, length, span.start, list(map(decode, bodies)))

    def append(self, session_id: SessionId, messages: Any) -> str:
        key = session_key(session_id)
        bodies = list(map(encode, as_messages(messages)))
        if not bodies:
            return self.read(key, 0, 0).epoch
        return self._append(label(key), to_bytes(key), bodies, token_hex(12), time.time())

    def clear(self, session_id: SessionId) -> None:
        self._remove([_slot(session_id)], _FAR)

    def get_notes(
        self, session_id: SessionId, epoch: str, keys: Iterable[str]
    ) -> list[bytes | None]:
        slot, names = _slot(session_id), list(map(label, keys))
        return self._get_notes(slot, epoch, names) if epoch and names else [None] * len(names)

    def put_notes(
        self, session_id: SessionId, epoch: str, values: Mapping[str, bytes], *, rank: int = 0
    ) -> None:
        slot = _slot(session_id)
        if abs(index(rank)) > _FAR:
            raise ValueError(f"A rank must lie within ±2**53, got {rank}.")
        notes = {label(key): bytes(memoryview(value)) for key, value in values.items()}
        if epoch and notes:
            self._put_notes(slot, epoch, notes, index(rank))

    def conversations(self, *, limit: int | None = None, offset: int = 0) -> list[Listing]:
        limit, offset = _FAR if limit is None else _clamp(limit), _clamp(offset)
        if limit < 0 or offset < 0:
            raise ValueError(f"limit and offset cannot be negative, got {min(limit, offset)}.")
        return [
            Listing(to_text(session_id), length, datetime.fromtimestamp(updated, UTC))
            for session_id, length, updated in self._list(limit, offset)
        ]

    def expire(self, idle: timedelta | float) -> int:
        seconds = idle.total_seconds() if isinstance(idle, timedelta) else idle
        if not seconds > 0:
            raise ValueError(f"idle must be a positive time, got {idle!r}.")
        before = max(time.time() - seconds, 0)
        slots = sorted(self._idle(before))  # One order, so that two sweeps cannot deadlock.
        # In batches, so that no turn waits for the whole sweep.
        return sum(self._remove(slots[at : at + 100], before) for at in range(0, len(slots), 100))

    @abstractmethod
    def _read(self, slot: str, start: int, stop: int) -> tuple[str, int, list[bytes]]:
        """The epoch, the length and `bodies[start:stop]`."""

    @abstractmethod
    def _append(
        self, slot: str, session_id: bytes, bodies: list[bytes], token: str, now: float
    ) -> str:
        """Return the epoch. `token` is unique to this call, and is a new conversation's epoch."""

    @abstractmethod
    def _remove(self, slots: list[str], before: float) -> int:
        """Remove those that were last written before that time, and count them."""

    @abstractmethod
    def _idle(self, before: float) -> Iterable[str]:
        """The slots that were last written before that time."""

    @abstractmethod
    def _list(self, limit: int, offset: int) -> list[Entry]: ...

    @abstractmethod
    def _get_notes(self, slot: str, epoch: str, names: list[str]) -> list[bytes | None]: ...

    @abstractmethod
    def _put_notes(self, slot: str, epoch: str, notes: dict[str, bytes], rank: int) -> None: ...


def _slot(session_id: SessionId) -> str:
    return label(session_key(session_id))


def _clamp(position: int) -> int:
    return max(-_FAR, min(index(position), _FAR))
