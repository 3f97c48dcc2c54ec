"""The built-in store: it checks input, encodes messages and leaves the bytes to a backend."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from itertools import chain, repeat
from operator import index
from secrets import token_hex
from types import EllipsisType
from typing import Any
from uuid import UUID

from langchain_core.utils.iter import batch_iterate

from langchain_tokenwindow.cache import derived
from langchain_tokenwindow.stores.backend import (
    FAR,
    Backend,
    Expected,
    Header,
    Row,
    Write,
    label,
    owner_slot,
)
from langchain_tokenwindow.stores.base import Store, cache_name
from langchain_tokenwindow.stores.codec import decode
from langchain_tokenwindow.stores.positions import Snapshot
from langchain_tokenwindow.stores.transfer import export, restore
from langchain_tokenwindow.stores.types import (
    Asker,
    HistoryChangedError,
    Listing,
    Page,
    SessionId,
    Settings,
    StoreError,
    check_owner,
    checked_settings,
    not_theirs,
    owner_key,
    prefix_key,
    session_key,
)
from langchain_tokenwindow.transcript.messages import as_messages
from langchain_tokenwindow.transcript.receipt import for_store, from_store
from langchain_tokenwindow.transcript.times import created_at

_REMOVED_AT_ONCE = 100


class BuiltInStore(Store):
    """All of `Store`, on a `Backend`. The methods are documented there."""

    _backend: Backend

    def read(self, session_id: SessionId, start: int = 0, stop: int | None = None) -> Page:
        slot = label(session_key(session_id))
        start, stop = _clamp(start), FAR if stop is None else _clamp(stop)
        header, before, rows = self._backend.read(slot, start, stop)
        first = range(header.length)[start:stop].start
        times = [row.time for row in rows]
        tokens = enumerate([before, *(row.token for row in rows)], first)
        keys = [prefix_key(token, count) for count, token in tokens]
        messages = [from_store(decode(row.body)) for row in rows]
        epoch, length, owner = header.epoch, header.length, header.owner
        return Page(epoch, length, first, messages, times, owner, keys, header.private)

    def pick(self, session_id: str, epoch: str, positions: list[int]) -> dict[int, Row]:
        """Stored messages by position, in one query. `read` any that are left out."""
        if type(self).read is not BuiltInStore.read:  # The subclass must see every read.
            return {}
        return self._backend.pick(label(session_key(session_id)), epoch, positions)

    def append(self, session_id: SessionId, messages: Any) -> str:
        write = _with_messages(Write.to(session_id), messages)
        if not write.rows:
            return self._backend.read(write.slot).header.epoch
        return self._backend.write(write, None)

    def clear(self, session_id: SessionId) -> None:
        name = session_key(session_id)
        if (found := self._backend.read(label(name)).header).epoch:
            self._remove([found], FAR, None)
        self._forget(name, None)  # Another worker may have cleared it first.
        self._backend.scrub()

    def get_notes(
        self, session_id: SessionId, epoch: str, keys: Iterable[str]
    ) -> list[bytes | None]:
        slot, names = label(session_key(session_id)), list(map(label, keys))
        if not (epoch and names):
            return [None] * len(names)
        return self._backend.get_notes(slot, epoch, names)

    def put_notes(
        self, session_id: SessionId, epoch: str, values: Mapping[str, bytes], *, rank: int = 0
    ) -> None:
        self._put_notes(label(session_key(session_id)), Expected(epoch), values, rank, FAR)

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
        self._put_notes(label(session_key(session_id)), expected, values, rank, expected.length)

    def delete_notes(self, session_id: SessionId, epoch: str, keys: Iterable[str]) -> None:
        slot, names = label(session_key(session_id)), list(map(label, keys))
        if epoch and names:
            self._backend.delete_notes(slot, epoch, names)

    def get_owner_notes(self, owner: SessionId, keys: Iterable[str]) -> list[bytes | None]:
        slot = owner_slot(session_key(owner, name="owner"))
        epoch = self._backend.read(slot).header.epoch
        return self._backend.get_notes(slot, epoch, list(map(label, keys)))

    def put_owner_notes(
        self, owner: SessionId, values: Mapping[str, bytes], *, rank: int = 0
    ) -> None:
        name = session_key(owner, name="owner")
        slot = owner_slot(name)
        epoch = self._backend.read(slot).header.epoch
        if not epoch and self._backend.headers(name, 1, 0):
            # It is dated so late that it never expires.
            write = Write("", slot, token_hex(12), FAR - 1, settings={"owner": name})
            epoch = self._backend.write(write, None)
            self._drop_unused_notes(name)  # The owner may have been erased just now.
        self._put_notes(slot, Expected(epoch), values, rank, 0)

    def begin_turn(self, session_id: SessionId, *, owner: Asker = ...) -> str:
        slot, asker = label(session_key(session_id)), owner_key(owner)
        settings = Settings(owner=asker) if isinstance(asker, str) else Settings()
        while True:
            found = self._backend.read(slot).header
            # A conversation with no owner and no messages holds nothing of anyone's. It is what a
            # failed first turn leaves, or a title that is set in advance.
            if found.length or found.owner or (found.epoch and not settings):
                check_owner(session_id, found.owner, asker)
                return found.epoch
            write = Write.to(session_id)._replace(settings=settings)
            if epoch := self._backend.write(write, Expected(found.epoch, owner=None, empty=True)):
                return epoch

    def save_turn(
        self,
        session_id: SessionId,
        messages: Any,
        *,
        epoch: str,
        replace_from: tuple[int, str] | None = None,
        times: Sequence[datetime] = (),
        owner: Asker = ...,
    ) -> bool:
        write = _with_messages(Write.to(session_id), messages, times)
        epoch = epoch or self.begin_turn(session_id, owner=owner)
        expected = Expected(epoch)
        if replace_from:
            expected = _prefix(epoch, *replace_from)
            write = write._replace(remove=range(expected.length, FAR), time=time.time())
        if self._backend.write(write, expected._replace(owner=owner_key(owner))):
            if replace_from:
                # The conversation's own entry stays: its next reader checks it by its keys.
                self._forget(None, self._backend.read(write.slot).header.owner)
                self._backend.scrub()
            return True
        found = self._backend.read(write.slot).header
        if found.epoch != epoch:
            return False
        if not replace_from:
            raise not_theirs(session_id, owner)
        check_owner(session_id, found.owner, owner)
        raise StoreError(
            f"The first {expected.length:,} messages of conversation "
            f"{write.session_id!r:.80} changed during this turn, so it was not stored."
        )

    def locate(self, session_id: SessionId, at: int | str | UUID) -> int:
        while True:
            with suppress(HistoryChangedError):
                return Snapshot(self._backend, session_key(session_id)).cut(at)

    def rewind(self, session_id: SessionId, to: int | str | UUID) -> None:
        self._remove_messages(session_id, lambda found: range(found.cut(to), found.length))

    def delete_turn(self, session_id: SessionId, at: int | str | UUID) -> None:
        self._remove_messages(session_id, lambda found: found.turn(at))

    def fork(
        self, session_id: SessionId, new_id: SessionId, at: int | str | UUID | None = None
    ) -> None:
        source, write = session_key(session_id), Write.to(new_id)
        while not self._backend.read(write.slot).header.epoch:
            with suppress(HistoryChangedError):
                found = Snapshot(self._backend, source)
                if not found.epoch:
                    raise ValueError(f"There is no conversation {source!r:.80} to fork.")
                length = found.length if at is None else found.cut(at)
                if self._backend.copy(label(source), found.expected, length, write):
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
        private: bool | EllipsisType = ...,
    ) -> None:
        settings = checked_settings(owner, title, private)
        write, named = Write.to(session_id)._replace(settings=settings), settings.get("owner")
        while True:
            found = self._backend.read(write.slot).header
            # A title or privacy may come late, from a task that outlived its conversation.
            if settings.keys() - {"owner"}:
                if found.owner and named:
                    check_owner(session_id, found.owner, named)
                is_new = found.owner != named if named else not found.epoch
                if is_new and self._backend.is_marked(_mark(write.slot, named)):
                    raise ValueError(
                        f"Conversation {write.session_id!r:.80} has just been removed, so nothing "
                        "was set. To use its id again, begin it with a turn or with begin_turn()."
                    )
            if self._backend.write(write, Expected(found.epoch, owner=found.owner)):
                break
        if "private" in settings or named not in (None, found.owner):
            self._forget(write.session_id, found.owner)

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
                header.private,
            )
            for header in self._backend.headers(_owner(owner), limit, offset)
        ]

    def session_ids(self, owner: SessionId) -> set[str]:
        found = self._backend.find(FAR, session_key(owner, name="owner"))
        return {header.session_id for header in found} - {""}

    def erase(self, owner: SessionId) -> int:
        name, count = session_key(owner, name="owner"), 0
        # Look again after removing any messages: a fork may have copied them just before.
        while removed := self._remove(self._backend.find(FAR, name), FAR, name):
            count += removed
        self._forget(None, name)
        # Even if nothing was found: an earlier call may have been cut short.
        self._backend.scrub(insist=True, rebuild=count > 0)
        return count

    def expire(self, idle: timedelta) -> int:
        if not isinstance(idle, timedelta):
            raise TypeError(f"idle is a timedelta, such as timedelta(days=30), not {idle!r}.")
        if (seconds := idle.total_seconds()) <= 0:
            raise ValueError(f"idle must be a positive time, got {idle!r}.")
        before = max(time.time() - seconds, 0)
        count = self._remove(self._backend.find(before, None), before, None)
        self._backend.scrub()
        return count

    def export(self, owner: SessionId | EllipsisType) -> list[dict[str, Any]]:
        return list(export(self._backend, _owner(owner)))

    def restore(self, records: Iterable[Mapping[str, Any]]) -> int:
        return restore(self._backend, records)

    def close(self) -> None:
        self._backend.close()

    def _put_notes(
        self, slot: str, expected: Expected, values: Mapping[str, bytes], rank: int, covers: int
    ) -> None:
        if abs(index(rank)) > FAR:
            raise ValueError(f"A rank must lie within ±2**53, got {rank}.")
        notes = {label(key): bytes(memoryview(value)) for key, value in values.items()}
        if expected.epoch and notes:
            self._backend.put_notes(slot, expected, notes, index(rank), covers)

    def _remove_messages(self, session_id: SessionId, choose: Callable[[Snapshot], range]) -> None:
        """Choose positions and remove them, starting over if another removal comes in between.

        An append that comes in between is kept, as if it had come just afterwards.
        """
        write = Write.to(session_id)
        while True:
            with suppress(HistoryChangedError):
                found = Snapshot(self._backend, write.session_id)
                write = write._replace(remove=choose(found))
                if not write.remove or self._backend.write(write, found.expected):
                    break
        self._forget(write.session_id, found.owner)
        self._backend.scrub()

    def _remove(self, found: list[Header], before: float, owner: str | None) -> int:
        """Remove conversations in batches, so that no turn waits for all.

        Returns:
            How many of them had messages.
        """
        count = 0
        # One order, so that two sweeps cannot deadlock.
        for batch in batch_iterate(_REMOVED_AT_ONCE, sorted(header.slot for header in found)):
            # First, so that there is no moment at which a late title could bring one back.
            marks = {_mark(slot, who) for slot in batch for who in (None, owner)}
            self._backend.mark(sorted(marks))
            removed = self._backend.remove(batch, before, owner)
            for header in removed:
                self._forget(header.session_id, header.owner)
                count += bool(header.length)
            for name in {header.owner for header in removed if header.owner}:
                self._drop_unused_notes(name)
        return count

    def _drop_unused_notes(self, owner: str) -> None:
        slot = owner_slot(owner)
        if self._backend.read(slot).header.epoch and not self._backend.headers(owner, 1, 0):
            self._backend.remove([slot], FAR, owner)

    def _forget(self, session_id: str | None, owner: str | None) -> None:
        derived.forget(cache_name(self, session_id))
        derived.forget(cache_name(self, ("owner", owner)))


def _mark(slot: str, owner: str | None) -> str:
    """What is remembered of a removed conversation, and of the owner who was erased with it."""
    return sha256(f"{slot} {label(owner or '')}".encode()).hexdigest()


def _with_messages(write: Write, messages: Any, times: Sequence[datetime] = ()) -> Write:
    """Add messages to a write. Unless they are a live turn's, it takes the time of the newest."""
    given = list(map(for_store, as_messages(messages)))
    now = datetime.fromtimestamp(write.time, UTC)
    fallbacks = chain(times, repeat(now))
    dates = [created_at(message) or time for message, time in zip(given, fallbacks, strict=False)]
    write = write._replace(rows=list(map(Row.of, given, dates, repeat(write.token))))
    return write if times or not dates or max(dates) >= now else write.dated(max(dates))


def _prefix(epoch: str, length: int, key: str) -> Expected:
    """The condition that a key stands for. The key of another length gives one that fails."""
    if index(length) < 0:
        raise ValueError(f"Expected a number of messages, got {length}.")
    return Expected(epoch, _clamp(length), key.removesuffix(f":{length}"))


def _owner(owner: SessionId | EllipsisType) -> str | None:
    return None if owner is ... else session_key(owner, name="owner")


def _clamp(position: int) -> int:
    return max(-FAR, min(index(position), FAR))
