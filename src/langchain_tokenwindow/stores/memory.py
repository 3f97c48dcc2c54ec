"""Conversations in this process's memory."""

from dataclasses import dataclass, field
from threading import Lock

from langchain_tokenwindow.stores.backend import Backend, Entry, newest_first


@dataclass(slots=True)
class _Kept:
    session_id: bytes = b""
    epoch: str = ""
    updated: float = 0
    bodies: list[bytes] = field(default_factory=list)
    notes: dict[str, tuple[int, bytes]] = field(default_factory=dict)


class InMemoryStore(Backend):
    """Keeps conversations until they are cleared or the process ends.

    Messages are encoded as for any other store. What works here therefore works there, and
    changing a message after adding it does not change the transcript.
    """

    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}
        self._lock = Lock()

    def __repr__(self) -> str:
        return "InMemoryStore()"

    def _read(self, slot: str, start: int, stop: int) -> tuple[str, int, list[bytes]]:
        with self._lock:
            kept = self._kept.get(slot) or _Kept()
            return kept.epoch, len(kept.bodies), kept.bodies[start:stop]

    def _append(
        self, slot: str, session_id: bytes, bodies: list[bytes], token: str, now: float
    ) -> str:
        with self._lock:
            kept = self._kept.setdefault(slot, _Kept(session_id, token))
            kept.bodies += bodies
            kept.updated = now
            return kept.epoch

    def _remove(self, slots: list[str], before: float) -> int:
        with self._lock:
            idle = [s for s in slots if s in self._kept and self._kept[s].updated < before]
            for slot in idle:
                del self._kept[slot]
        return len(idle)

    def _idle(self, before: float) -> list[str]:
        with self._lock:
            return [slot for slot, kept in self._kept.items() if kept.updated < before]

    def _list(self, limit: int, offset: int) -> list[Entry]:
        with self._lock:
            entries = [Entry(k.session_id, len(k.bodies), k.updated) for k in self._kept.values()]
        return newest_first(entries, limit, offset)

    def _get_notes(self, slot: str, epoch: str, names: list[str]) -> list[bytes | None]:
        with self._lock:
            notes = self._notes(slot, epoch)
            return [notes[name][1] if name in notes else None for name in names]

    def _put_notes(self, slot: str, epoch: str, notes: dict[str, bytes], rank: int) -> None:
        with self._lock:
            kept = self._notes(slot, epoch)
            for name, value in notes.items():
                if name not in kept or kept[name][0] < rank:
                    kept[name] = (rank, value)

    def _notes(self, slot: str, epoch: str) -> dict[str, tuple[int, bytes]]:
        """The conversation's notes, or a throwaway for an epoch that is over."""
        kept = self._kept.get(slot)
        return kept.notes if kept and kept.epoch == epoch else {}
