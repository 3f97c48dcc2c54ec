"""Conversations in this process's memory."""

from dataclasses import dataclass, field
from threading import RLock
from typing import Any, NamedTuple

from cachetools import TTLCache

from langchain_tokenwindow.stores.backend import (
    FAR,
    MARK_SECONDS,
    Backend,
    Expected,
    Header,
    Row,
    Rows,
    Write,
    label,
    matches,
)
from langchain_tokenwindow.stores.builtin import BuiltInStore
from langchain_tokenwindow.stores.codec import decode
from langchain_tokenwindow.stores.types import SessionId, session_key
from langchain_tokenwindow.transcript.receipt import from_store


class InMemoryStore(BuiltInStore):
    """Keeps conversations until they are cleared or the process ends.

    Messages are encoded as for any other store. What works here therefore works there, and
    changing a message after adding it does not change the transcript. A pickle holds the
    conversations, and `copy.deepcopy` gives the same store.
    """

    _backend: "_MemoryBackend"

    def __init__(self) -> None:
        self._backend = _MemoryBackend({})

    def save_turn(self, session_id: SessionId, messages: Any, **options: Any) -> bool:
        """As `Store.save_turn`. A subclass that overrides `append` sees the turn there."""
        if type(self).append is BuiltInStore.append:
            return super().save_turn(session_id, messages, **options)
        # `append` knows nothing of a turn's conditions or times. So what it adds is taken back
        # before any other thread can see it, and is then saved as a turn.
        slot = label(session_key(session_id))
        with self._backend.lock:
            epoch, owner = options["epoch"], options.get("owner", ...)
            if not super().save_turn(session_id, [], epoch=epoch, owner=owner):
                return False
            length = self._backend.read(slot).header.length
            try:
                self.append(session_id, messages)
            finally:
                if added := self._backend.read(slot, length, FAR).rows:
                    removal = Write.to(session_id)._replace(remove=range(length, FAR))
                    self._backend.write(removal, None)
            messages = [from_store(decode(row.body)) for row in added]
            return super().save_turn(session_id, messages, **options)

    def __repr__(self) -> str:
        return "InMemoryStore()"


class _Note(NamedTuple):
    rank: int
    covers: int
    value: bytes


@dataclass(slots=True)
class _Conversation:
    header: Header
    rows: list[Row] = field(default_factory=list)
    notes: dict[str, _Note] = field(default_factory=dict)

    def set(self, **fields: Any) -> None:
        """Set fields of the header, and bring it in step with the messages."""
        length = len(self.rows)
        last = self.token_before(length)
        self.header = self.header._replace(length=length, last_token=last, **fields)

    def token_before(self, position: int) -> str:
        return self.rows[position - 1].token if 0 < position <= len(self.rows) else ""

    def notes_within(self, length: int) -> dict[str, _Note]:
        return {name: note for name, note in self.notes.items() if note.covers <= length}

    def copy(self, length: int) -> "_Conversation":
        return _Conversation(self.header, self.rows[:length], self.notes_within(length))


class _MemoryBackend(Backend):
    def __init__(self, conversations: dict[str, _Conversation]) -> None:
        self.lock = RLock()  # `InMemoryStore.save_turn` holds it across several calls.
        self._conversations: dict[str, _Conversation] = {}
        self._by_owner: dict[str | None, dict[str, _Conversation]] = {}
        self._marks: TTLCache[str, None] = TTLCache(FAR, MARK_SECONDS)
        for slot, kept in conversations.items():
            self._add(slot, kept)

    def __reduce__(self) -> tuple[Any, ...]:
        with self.lock:  # Copies, since other threads may write while they are being pickled.
            copies = {slot: kept.copy(FAR) for slot, kept in self._conversations.items()}
        return _MemoryBackend, (copies,)

    def read(self, slot: str, start: int = 0, stop: int = 0) -> Rows:
        with self.lock:
            kept = self._conversations.get(slot)
            if kept is None:
                return Rows()
            before = kept.token_before(range(len(kept.rows))[start:].start)
            return Rows(kept.header, before, kept.rows[start:stop])

    def write(self, write: Write, expected: Expected | None) -> str:
        with self.lock:
            kept = self._conversations.get(write.slot) or _Conversation(Header())
            if expected and not _is_as(expected, kept):
                return ""
            if kept.header.epoch:
                self._unlist(write.slot, kept)
            else:
                kept.set(session_id=write.session_id, epoch=write.token, updated=write.time)
            if write.remove is not None:
                moved = [row._replace(token=write.token) for row in kept.rows[write.remove.stop :]]
                kept.rows[write.remove.start :] = moved
                kept.notes = kept.notes_within(write.remove.start)
            kept.rows += write.rows
            kept.set(updated=write.updated(kept.header), **write.settings)
            self._add(write.slot, kept)
            return kept.header.epoch

    def copy(self, slot: str, expected: Expected, length: int, write: Write) -> bool:
        with self.lock:
            source = self._matching(slot, expected)
            if source is None or write.slot in self._conversations:
                return False
            kept = source.copy(length)
            kept.set(session_id=write.session_id, epoch=write.token, updated=write.time)
            self._add(write.slot, kept)
            return True

    def find(self, before: float, owner: str | None) -> list[Header]:
        with self.lock:
            candidates = self._conversations if owner is None else self._by_owner.get(owner, {})
            # From the last created, so that in a listing few displace those found to be the newest.
            headers = [kept.header for kept in reversed(candidates.values())]
        return [header for header in headers if header.updated < before]

    def remove(self, slots: list[str], before: float, owner: str | None) -> list[Header]:
        removed = []
        with self.lock:
            for slot in slots:
                kept = self._conversations.get(slot)
                if kept and matches(kept.header, before, owner):
                    self._unlist(slot, self._conversations.pop(slot))
                    removed.append(kept.header)
        return removed

    def mark(self, names: list[str]) -> None:
        with self.lock:
            self._marks.update(dict.fromkeys(names))

    def is_marked(self, name: str) -> bool:
        with self.lock:
            return name in self._marks

    def get_notes(self, slot: str, epoch: str, names: list[str]) -> list[bytes | None]:
        with self.lock:
            kept = self._matching(slot, Expected(epoch))
            notes = kept.notes if kept else {}
            return [notes[name].value if name in notes else None for name in names]

    def put_notes(
        self, slot: str, expected: Expected, notes: dict[str, bytes], rank: int, covers: int
    ) -> None:
        with self.lock:
            if kept := self._matching(slot, expected):
                for name, value in notes.items():
                    if name not in kept.notes or kept.notes[name].rank < rank:
                        kept.notes[name] = _Note(rank, min(covers, len(kept.rows)), value)

    def delete_notes(self, slot: str, epoch: str, names: list[str]) -> None:
        with self.lock:
            if kept := self._matching(slot, Expected(epoch)):
                for name in names:
                    kept.notes.pop(name, None)

    def _matching(self, slot: str, expected: Expected) -> _Conversation | None:
        kept = self._conversations.get(slot)
        return kept if kept and _is_as(expected, kept) else None

    def _add(self, slot: str, kept: _Conversation) -> None:
        self._conversations[slot] = self._by_owner.setdefault(kept.header.owner, {})[slot] = kept

    def _unlist(self, slot: str, kept: _Conversation) -> None:
        owner = kept.header.owner
        del self._by_owner[owner][slot]
        if not self._by_owner[owner]:
            del self._by_owner[owner]


def _is_as(expected: Expected, kept: _Conversation) -> bool:
    long_enough = expected.length <= len(kept.rows)
    return long_enough and expected.allows(kept.header, kept.token_before(expected.length))
