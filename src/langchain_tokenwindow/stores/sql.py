"""The tables and statements that SQLite and PostgreSQL share.

Every write begins by writing the conversation's row. That one lock orders turns, notes and
clears, and it spares SQLite the upgrade from a read lock, which fails instead of waiting.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from langchain_tokenwindow.stores.backend import FORMAT_VERSION, Backend, Entry, check_version

T = TypeVar("T")

_TABLES = (
    """CREATE TABLE IF NOT EXISTS tokenwindow_conversations (
        slot TEXT PRIMARY KEY, session_id {bytes} NOT NULL, epoch TEXT NOT NULL,
        length BIGINT NOT NULL, updated DOUBLE PRECISION NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS tokenwindow_messages (
        epoch TEXT NOT NULL, seq BIGINT NOT NULL, body {bytes} NOT NULL,
        PRIMARY KEY (epoch, seq))""",
    """CREATE TABLE IF NOT EXISTS tokenwindow_notes (
        epoch TEXT NOT NULL, name TEXT NOT NULL, rank BIGINT NOT NULL, value {bytes} NOT NULL,
        PRIMARY KEY (epoch, name))""",
    "CREATE TABLE IF NOT EXISTS tokenwindow_format (version INTEGER PRIMARY KEY)",
)
_STAMP = "INSERT INTO tokenwindow_format VALUES (:version) ON CONFLICT DO NOTHING"
_VERSION = "SELECT max(version) FROM tokenwindow_format"

# One statement, so one snapshot. Subqueries rather than a join, for which PostgreSQL scans the
# whole table when a single conversation fills most of it.
_THIS = "FROM tokenwindow_conversations WHERE slot = :slot"
_READ = f"""
    SELECT -1, epoch, length, NULL {_THIS}
    UNION ALL
    SELECT seq, NULL, NULL, body FROM tokenwindow_messages
    WHERE epoch = (SELECT epoch {_THIS})
      AND seq >= (SELECT :start + CASE WHEN :start < 0 THEN length ELSE 0 END {_THIS})
      AND seq < (SELECT :stop + CASE WHEN :stop < 0 THEN length ELSE 0 END {_THIS})"""
_GROW = """
    INSERT INTO tokenwindow_conversations AS old VALUES (:slot, :session_id, :epoch, :added, :now)
    ON CONFLICT (slot) DO UPDATE SET length = old.length + :added, updated = :now
    RETURNING epoch, length"""
_ADD = "INSERT INTO tokenwindow_messages VALUES (:epoch, :seq, :body)"
_REMOVE = f"DELETE {_THIS} AND updated < :before RETURNING epoch"
_IDLE = "SELECT slot FROM tokenwindow_conversations WHERE updated < :before"
_LIST = """
    SELECT session_id, length, updated FROM tokenwindow_conversations
    ORDER BY updated DESC, session_id LIMIT :limit OFFSET :offset"""
_HOLD = """
    UPDATE tokenwindow_conversations SET length = length WHERE slot = :slot AND epoch = :epoch
    RETURNING epoch"""
_PUT_NOTE = """
    INSERT INTO tokenwindow_notes AS old VALUES (:epoch, :name, :rank, :value)
    ON CONFLICT (epoch, name) DO UPDATE SET rank = excluded.rank, value = excluded.value
    WHERE old.rank < excluded.rank"""
_GET_NOTES = f"""
    SELECT name, value FROM tokenwindow_notes
    WHERE epoch = (SELECT epoch {_THIS} AND epoch = :epoch) AND name IN ({{names}})"""
_NOTES_AT_ONCE = 500


class Connection(Protocol):
    """Runs statements that have `:named` parameters."""

    def one(self, sql: str, **values: Any) -> list[Any]:
        """Run it once, and return its rows."""

    def many(self, sql: str, rows: list[dict[str, Any]]) -> None:
        """Run it for each set of values."""


def is_set_up(connection: Connection, where: str) -> bool:
    """Whether the format table, which must exist, is stamped. Refuses any other version."""
    [(version,)] = connection.one(_VERSION)
    if version is not None:
        check_version(version, where)
    return version is not None


def set_up(connection: Connection, bytes_type: str) -> None:
    """Create the tables. The stamp comes last, so an interrupted attempt is done again."""
    for table in _TABLES:
        connection.one(table.format(bytes=bytes_type))
    connection.one(_STAMP, version=FORMAT_VERSION)


class SQLStore(Backend):
    """A store in four tables. Subclasses supply the connection."""

    @abstractmethod
    def _run(self, work: Callable[[Connection], T], *, write: bool = False) -> T:
        """Call `work`, in one transaction if it writes. It may be retried after a rollback."""

    def _read(self, slot: str, start: int, stop: int) -> tuple[str, int, list[bytes]]:
        rows = sorted(self._run(lambda db: db.one(_READ, slot=slot, start=start, stop=stop)))
        if not rows:
            return "", 0, []
        _, epoch, length, _ = rows[0]
        return epoch, length, [row[3] for row in rows[1:]]

    def _append(
        self, slot: str, session_id: bytes, bodies: list[bytes], token: str, now: float
    ) -> str:
        def append(db: Connection) -> str:
            [(epoch, length)] = db.one(
                _GROW, slot=slot, session_id=session_id, epoch=token, added=len(bodies), now=now
            )
            numbered = enumerate(bodies, length - len(bodies))
            db.many(_ADD, [{"epoch": epoch, "seq": seq, "body": body} for seq, body in numbered])
            return str(epoch)

        return self._run(append, write=True)

    def _remove(self, slots: list[str], before: float) -> int:
        def remove(db: Connection) -> int:
            gone = [row for slot in slots for row in db.one(_REMOVE, slot=slot, before=before)]
            if epochs := [{"epoch": epoch} for (epoch,) in gone]:
                db.many("DELETE FROM tokenwindow_messages WHERE epoch = :epoch", epochs)
                db.many("DELETE FROM tokenwindow_notes WHERE epoch = :epoch", epochs)
            return len(gone)

        return self._run(remove, write=True)

    def _idle(self, before: float) -> list[str]:
        return [slot for (slot,) in self._run(lambda db: db.one(_IDLE, before=before))]

    def _list(self, limit: int, offset: int) -> list[Entry]:
        rows = self._run(lambda db: db.one(_LIST, limit=limit, offset=offset))
        return list(map(Entry._make, rows))

    def _get_notes(self, slot: str, epoch: str, names: list[str]) -> list[bytes | None]:
        def get(db: Connection) -> dict[str, bytes]:
            found: dict[str, bytes] = {}
            for at in range(0, len(names), _NOTES_AT_ONCE):
                batch = {f"n{i}": name for i, name in enumerate(names[at : at + _NOTES_AT_ONCE])}
                sql = _GET_NOTES.format(names=", ".join(f":{key}" for key in batch))
                rows = db.one(sql, slot=slot, epoch=epoch, **batch)
                found.update((name, bytes(value)) for name, value in rows)
            return found

        return list(map(self._run(get).get, names))

    def _put_notes(self, slot: str, epoch: str, notes: dict[str, bytes], rank: int) -> None:
        def put(db: Connection) -> None:
            if db.one(_HOLD, slot=slot, epoch=epoch):
                shared = {"epoch": epoch, "rank": rank}
                db.many(_PUT_NOTE, [{"name": n, "value": v, **shared} for n, v in notes.items()])

        self._run(put, write=True)
