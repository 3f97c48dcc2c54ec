"""Conversations in this process's memory."""

from dataclasses import dataclass, field
from threading import RLock
from typing import Any, NamedTuple

from langchain_tokenwindow.stores.backend import (
    Backend,
    Header,
    Prefix,
    Row,
    Rows,
    Write,
    matches,
    newest_first,
)
from langchain_tokenwindow.stores.builtin import BuiltInStore


class InMemoryStore(BuiltInStore):
    """Keeps conversations until they are cleared or the process ends.

    Messages are encoded as for any other store. What works here therefore works there, and
    changing a message after adding it does not change the transcript. A pickle holds the
    conversations, and `copy.deepcopy` gives the same store.
    """

    def __init__(self) -> None:
        self._backend = _MemoryBackend({})

    def __repr__(self) -> str:
        return "InMemoryStore()"


class _Note(NamedTuple):
    rank: int
    covers: int
    value: bytes


@dataclass(slots=True)
class _Conversation:
    session_id: str
    epoch: str
    updated: float
    owner: str | None = None
    title: str | None = None
    rows: list[Row] = field(default_factory=list)
    notes: dict[str, _Note] = field(default_factory=dict)

    def header(self) -> Header:
        length = len(self.rows)
        last = self.token_before(length)
        return Header(
            self.session_id, self.epoch, length, self.updated, self.owner, self.title, last
        )

    def token_before(self, position: int) -> str:
        return self.rows[position - 1].token if position else ""

    def notes_within(self, length: int) -> dict[str, _Note]:
        return {name: note for name, note in self.notes.items() if note.covers <= length}

    def copy(self, write: Write, length: int) -> "_Conversation":
        rows, notes = self.rows[:length], self.notes_within(length)
        return _Conversation(*write, self.owner, self.title, rows, notes)


class _MemoryBackend(Backend):
    def __init__(self, conversations: dict[str, _Conversation]) -> None:
        self._conversations = conversations
        self._by_owner: dict[str, dict[str, _Conversation]] = {}
        self._lock = RLock()  # The garbage collector may close a stream, and so re-enter.
        for slot, kept in conversations.items():
            self._set_owner(slot, kept.owner)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:  # Copies, since other threads may write while they are being pickled.
            copies = {
                slot: kept.copy(Write(kept.session_id, kept.epoch, kept.updated), len(kept.rows))
                for slot, kept in self._conversations.items()
            }
        return _MemoryBackend, (copies,)

    def read(self, slot: str, start: int, stop: int) -> Rows:
        with self._lock:
            kept = self._conversations.get(slot)
            if kept is None:
                return Rows()
            length = len(kept.rows)
            before = kept.token_before(range(length)[start:].start)
            return Rows(kept.epoch, length, kept.owner, before, tuple(kept.rows[start:stop]))

    def search(self, slot: str, text: bytes, start: int, stop: int) -> list[int]:
        rows = enumerate(self.read(slot, start, stop).rows, start)
        return [position for position, row in rows if text in row.body]

    def write(
        self, write: Write, rows: list[Row], expected: Prefix | None, remove: range | None
    ) -> Header | None:
        with self._lock:
            kept = self._matching(write.slot, expected) if expected else self._create(write)
            if kept is None:
                return None
            if remove is not None:
                moved = [Row(write.token, time, body) for _, time, body in kept.rows[remove.stop :]]
                kept.rows[remove.start :] = moved
                kept.notes = kept.notes_within(remove.start)
            kept.rows += rows
            kept.updated = write.now
            return kept.header()

    def update(self, write: Write, owner: str | None, title: str | None, *, claim: bool) -> Header:
        with self._lock:
            kept = self._create(write)
            if owner is not None and not (claim and kept.owner):
                self._set_owner(write.slot, owner)
            if title is not None:
                kept.title = title
            return kept.header()

    def copy(self, slot: str, expected: Prefix, length: int, write: Write) -> bool:
        with self._lock:
            source = self._matching(slot, expected)
            if source is None or write.slot in self._conversations:
                return False
            self._conversations[write.slot] = source.copy(write, length)
            self._set_owner(write.slot, source.owner)
            return True

    def find(self, before: float, owner: str | None) -> list[str]:
        with self._lock:
            return [slot for slot, kept in self._of(owner).copy().items() if kept.updated < before]

    def remove(self, slots: list[str], before: float, owner: str | None) -> list[Header]:
        removed = []
        with self._lock:
            for slot in slots:
                kept = self._conversations.get(slot)
                if kept and matches(header := kept.header(), before, owner):
                    self._set_owner(slot, None)
                    del self._conversations[slot]
                    removed.append(header)
        return removed

    def headers(self, owner: str | None, limit: int, offset: int) -> list[Header]:
        with self._lock:
            # From the last created, so that few displace those already found to be the newest.
            listed = [kept for kept in [*self._of(owner).values()][::-1] if kept.rows]
            return [kept.header() for kept in newest_first(listed, limit, offset)]

    def get_notes(self, slot: str, epoch: str, names: list[str]) -> list[bytes | None]:
        with self._lock:
            kept = self._matching(slot, Prefix(epoch))
            notes = kept.notes if kept else {}
            return [notes[name].value if name in notes else None for name in names]

    def put_notes(
        self, slot: str, expected: Prefix, notes: dict[str, bytes], rank: int, covers: int
    ) -> None:
        with self._lock:
            if kept := self._matching(slot, expected):
                for name, value in notes.items():
                    if name not in kept.notes or kept.notes[name].rank < rank:
                        kept.notes[name] = _Note(rank, min(covers, len(kept.rows)), value)

    def delete_notes(self, slot: str, epoch: str, names: list[str]) -> None:
        with self._lock:
            if kept := self._matching(slot, Prefix(epoch)):
                for name in names:
                    kept.notes.pop(name, None)

    def _create(self, write: Write) -> _Conversation:
        return self._conversations.setdefault(write.slot, _Conversation(*write))

    def _matching(self, slot: str, expected: Prefix) -> _Conversation | None:
        kept = self._conversations.get(slot)
        if kept is None or kept.epoch != expected.epoch or len(kept.rows) < expected.length:
            return None
        return kept if kept.token_before(expected.length) == expected.token else None

    def _of(self, owner: str | None) -> dict[str, _Conversation]:
        return self._conversations if owner is None else self._by_owner.get(owner, {})

    def _set_owner(self, slot: str, owner: str | None) -> None:
        kept = self._conversations[slot]
        if kept.owner in self._by_owner:
            self._by_owner[kept.owner].pop(slot, None)
            if not self._by_owner[kept.owner]:
                del self._by_owner[kept.owner]
        kept.owner = owner
        if owner is not None:
            self._by_owner.setdefault(owner, {})[slot] = kept
