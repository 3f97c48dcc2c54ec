"""The built-in store: it checks input, encodes messages and leaves the bytes to a backend."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from operator import index
from secrets import token_hex
from types import EllipsisType
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.stores.backend import FAR, Backend, Prefix, Row, Write, label
from langchain_tokenwindow.stores.base import Store, cache_of
from langchain_tokenwindow.stores.codec import decode, encode
from langchain_tokenwindow.stores.positions import ChangedError, Snapshot, missing_messages
from langchain_tokenwindow.stores.types import (
    MAX_NAME_LENGTH,
    Listing,
    Page,
    SessionId,
    StoreError,
    prefix_key,
    session_key,
)
from langchain_tokenwindow.transcript.messages import as_messages
from langchain_tokenwindow.transcript.times import created_at

_1970 = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_REMOVED_AT_ONCE = 100


@dataclass
class _Turn:
    """The conditions of a turn that is being saved."""

    store: Store
    session_id: str
    expected: Prefix
    remove: range | None
    times: Iterator[datetime]


class _EpochOverError(StoreError):
    """The conversation was cleared before its turn could be saved."""


# `save_turn` writes through `append`, so that a subclass which overrides `append` sees every turn.
# That method has only two arguments, so the turn's conditions reach it this way.
_saving: ContextVar[_Turn | None] = ContextVar("tokenwindow_saving", default=None)


class BuiltInStore(Store):
    """All of `Store`, on a `Backend`. The methods are documented there."""

    _backend: Backend

    def read(self, session_id: SessionId, start: int = 0, stop: int | None = None) -> Page:
        start, stop = _clamp(start), FAR if stop is None else _clamp(stop)
        epoch, length, owner, before, rows = self._backend.read(_slot(session_id), start, stop)
        span = range(length)[start:stop]
        if len(rows) != len(span):
            raise missing_messages(self._backend)
        times = list(map(_time, rows))
        tokens = enumerate([before, *(row.token for row in rows)], span.start)
        keys = [prefix_key(token, count) for count, token in tokens]
        messages = [decode(row.body) for row in rows]
        return Page(epoch, length, span.start, messages, times, owner, keys)

    def pick(
        self, session_id: str, epoch: str, positions: list[int]
    ) -> dict[int, tuple[BaseMessage, datetime | None]]:
        """Messages and their times by position, in one query. `read` any that are left out."""
        if type(self).read is not BuiltInStore.read:  # The subclass must see every read.
            return {}
        rows = self._backend.pick(_slot(session_id), epoch, positions)
        return {position: (decode(row.body), _time(row)) for position, row in rows.items()}

    def append(self, session_id: SessionId, messages: Any) -> str:
        write = _new_write(session_id)
        turn, given = _saving.get(), as_messages(messages)
        if turn and turn.store is self and turn.session_id == write.session_id:
            rows = [_row(message, write, next(turn.times, None)) for message in given]
            return self._append_turn(write, rows, turn)
        rows = [_row(message, write) for message in given]
        header = self._backend.write(write, rows, None, None) if rows else None
        return header.epoch if header else self._epoch(write.slot)

    def clear(self, session_id: SessionId) -> None:
        self._remove([_slot(session_id)], FAR, None)
        self._forget(session_key(session_id), None)  # Another worker may have cleared it first.

    def get_notes(
        self, session_id: SessionId, epoch: str, keys: Iterable[str]
    ) -> list[bytes | None]:
        slot, names = _slot(session_id), list(map(label, keys))
        if not (epoch and names):
            return [None] * len(names)
        return self._backend.get_notes(slot, epoch, names)

    def put_notes(
        self, session_id: SessionId, epoch: str, values: Mapping[str, bytes], *, rank: int = 0
    ) -> None:
        self._put_notes(session_id, Prefix(epoch), values, rank, FAR)

    def put_derived(
        self,
        session_id: SessionId,
        epoch: str,
        values: Mapping[str, bytes],
        *,
        covers: int,
        key: str,
        rank: int = 0,
    ) -> None:
        expected = _prefix(epoch, covers, key)
        self._put_notes(session_id, expected, values, rank, expected.length)

    def delete_notes(self, session_id: SessionId, epoch: str, keys: Iterable[str]) -> None:
        slot, names = _slot(session_id), list(map(label, keys))
        if epoch and names:
            self._backend.delete_notes(slot, epoch, names)

    def begin_turn(self, session_id: SessionId, *, owner: SessionId | None = None) -> str:
        asking = None if owner is None else session_key(owner, name="owner")
        epoch, _, actual, _, _ = self._backend.read(_slot(session_id), 0, 0)
        if not epoch or (asking and not actual):
            header = self._backend.update(_new_write(session_id), asking, None, claim=True)
            epoch, actual = header.epoch, header.owner
        if asking and asking != actual:
            # The real owner is not named, since this message may reach the one who asked.
            raise PermissionError(
                f"Conversation {session_key(session_id)!r:.80} does not belong to {asking!r:.80}."
            )
        return epoch

    def save_turn(
        self,
        session_id: SessionId,
        messages: Any,
        *,
        epoch: str,
        replace_from: tuple[int, str] | None = None,
        times: Sequence[datetime] = (),
    ) -> bool:
        expected = _prefix(epoch or self.begin_turn(session_id), *(replace_from or (0, "")))
        remove = range(expected.length, FAR) if replace_from else None
        outer = _saving.set(_Turn(self, session_key(session_id), expected, remove, iter(times)))
        try:
            self.append(session_id, messages)
        except _EpochOverError:
            return False
        finally:
            _saving.reset(outer)
        return True

    def locate(self, session_id: SessionId, at: int | str | UUID) -> int:
        while True:
            with suppress(ChangedError):
                return Snapshot(self._backend, session_key(session_id)).cut(at)

    def rewind(self, session_id: SessionId, to: int | str | UUID) -> None:
        self._remove_messages(session_id, lambda found: range(found.cut(to), found.length))

    def delete_turn(self, session_id: SessionId, at: int | str | UUID) -> None:
        self._remove_messages(session_id, lambda found: found.turn(at))

    def fork(
        self, session_id: SessionId, new_id: SessionId, at: int | str | UUID | None = None
    ) -> None:
        source, write = session_key(session_id), _new_write(new_id)
        while not self._epoch(write.slot):
            with suppress(ChangedError):
                found = Snapshot(self._backend, source)
                if not found.epoch:
                    raise ValueError(f"There is no conversation {source!r:.80} to fork.")
                length = found.length if at is None else found.cut(at)
                if self._backend.copy(label(source), found.prefix, length, write):
                    return
        raise ValueError(
            f"Conversation {write.session_id!r:.80} already exists. Fork to an id that is not in "
            "use, or clear that one first."
        )

    def update(
        self,
        session_id: SessionId,
        *,
        owner: SessionId | EllipsisType = ...,
        title: str | EllipsisType | None = ...,
    ) -> None:
        write = _new_write(session_id)
        new_owner, new_title = _owner(owner), _title(title)
        old_owner = new_owner and self._backend.read(write.slot, 0, 0).owner
        self._backend.update(write, new_owner, new_title, claim=False)
        if old_owner != new_owner:
            self._forget(write.session_id, old_owner)

    def conversations(
        self, *, owner: SessionId | EllipsisType = ..., limit: int | None = None, offset: int = 0
    ) -> list[Listing]:
        limit, offset = FAR if limit is None else _clamp(limit), _clamp(offset)
        if limit < 0 or offset < 0:
            raise ValueError(f"limit and offset cannot be negative, got {min(limit, offset)}.")
        return [
            Listing(
                header.session_id,
                header.length,
                datetime.fromtimestamp(header.updated, UTC),
                header.owner,
                header.title or None,
                header.epoch,
                prefix_key(header.last_token, header.length),
            )
            for header in self._backend.headers(_owner(owner), limit, offset)
        ]

    def erase(self, owner: SessionId) -> int:
        name, count = session_key(owner, name="owner"), 0
        # Look again after removing any messages: a fork may have copied them just before.
        while lengths := self._remove(self._backend.find(FAR, name), FAR, name):
            count += sum(map(bool, lengths))
            if not any(lengths):
                break
        cache_of(self).pop(("owner", name))
        self._backend.scrub()  # Even if nothing was found: an earlier call may have been cut short.
        return count

    def expire(self, idle: timedelta | float) -> int:
        seconds = idle.total_seconds() if isinstance(idle, timedelta) else idle
        if not seconds > 0:
            raise ValueError(f"idle must be a positive time, got {idle!r}.")
        before = max(time.time() - seconds, 0)
        return sum(map(bool, self._remove(self._backend.find(before, None), before, None)))

    def close(self) -> None:
        self._backend.close()

    def _epoch(self, slot: str) -> str:
        return self._backend.read(slot, 0, 0).epoch

    def _append_turn(self, write: Write, rows: list[Row], turn: _Turn) -> str:
        epoch = turn.expected.epoch
        if not rows and turn.remove is None and self._epoch(write.slot) == epoch:
            return epoch
        header = self._backend.write(write, rows, turn.expected, turn.remove)
        if header is None and self._epoch(write.slot) != epoch:
            raise _EpochOverError("The conversation was cleared, so this turn was not stored.")
        if header is None:
            raise StoreError(
                f"The first {turn.expected.length:,} messages of conversation "
                f"{write.session_id!r:.80} changed during this turn, so it was not stored."
            )
        if turn.remove is not None:
            self._forget(write.session_id, header.owner)
        turn.expected, turn.remove = Prefix(epoch), None  # A subclass may append in several calls.
        return epoch

    def _put_notes(
        self,
        session_id: SessionId,
        expected: Prefix,
        values: Mapping[str, bytes],
        rank: int,
        covers: int,
    ) -> None:
        slot = _slot(session_id)
        if abs(index(rank)) > FAR:
            raise ValueError(f"A rank must lie within ±2**53, got {rank}.")
        notes = {label(key): bytes(memoryview(value)) for key, value in values.items()}
        if expected.epoch and notes:
            self._backend.put_notes(slot, expected, notes, index(rank), covers)

    def _remove_messages(self, session_id: SessionId, choose: Callable[[Snapshot], range]) -> None:
        """Choose positions and remove them, starting over if another removal comes in between.

        An append that comes in between is kept, as if it had come just afterwards.
        """
        write = _new_write(session_id)
        while True:
            with suppress(ChangedError):
                found = Snapshot(self._backend, write.session_id)
                positions = choose(found)
                if not positions or self._backend.write(write, [], found.prefix, positions):
                    return self._forget(write.session_id, found.owner)

    def _remove(self, slots: Iterable[str], before: float, owner: str | None) -> list[int]:
        """Remove conversations in batches, so that no turn waits for all. Gives their lengths."""
        ordered, lengths = sorted(slots), []  # One order, so that two sweeps cannot deadlock.
        for at in range(0, len(ordered), _REMOVED_AT_ONCE):
            for header in self._backend.remove(ordered[at : at + _REMOVED_AT_ONCE], before, owner):
                self._forget(header.session_id, header.owner)
                lengths.append(header.length)
        return lengths

    def _forget(self, session_id: str, owner: str | None) -> None:
        cache_of(self).pop(session_id)
        cache_of(self).pop(("owner", owner))


def _slot(session_id: SessionId) -> str:
    return label(session_key(session_id))


def _new_write(session_id: SessionId) -> Write:
    return Write(session_key(session_id), token_hex(12), time.time())


def _row(message: BaseMessage, write: Write, time: datetime | None = None) -> Row:
    created = created_at(message) or time or datetime.fromtimestamp(write.now, UTC)
    return Row(write.token, (created - _1970) // _MICROSECOND, encode(message))


def _time(row: Row) -> datetime | None:
    return None if row.created is None else _1970 + row.created * _MICROSECOND


def _prefix(epoch: str, length: int, key: str) -> Prefix:
    """The condition that a key stands for. The key of another length gives one that fails."""
    if index(length) < 0:
        raise ValueError(f"Expected a number of messages, got {length}.")
    return Prefix(epoch, _clamp(length), key.removesuffix(f":{length}"))


def _owner(owner: SessionId | EllipsisType) -> str | None:
    return None if owner is ... else session_key(owner, name="owner")


def _title(title: str | EllipsisType | None) -> str | None:
    """A title as a backend takes it: `None` leaves the old one, and `""` is no title."""
    if title is ...:
        return None
    if not isinstance(title, str | None):
        raise TypeError(f"A title must be a string or None, got {type(title).__name__}.")
    if title and len(title) > MAX_NAME_LENGTH:
        raise ValueError(f"A title has at most {MAX_NAME_LENGTH:,} characters: {len(title):,}.")
    return str.__str__(title or "")


def _clamp(position: int) -> int:
    return max(-FAR, min(index(position), FAR))
