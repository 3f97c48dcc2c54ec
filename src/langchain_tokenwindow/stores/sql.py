"""The statements that SQLite and PostgreSQL share.

Every write begins by writing the conversation's row. That one lock orders turns, notes and
removals, and it spares SQLite the upgrade from a read lock, which fails instead of waiting.

A message from format 1 has no token, and its conversation's epoch stands in for one.
"""

import time
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from langchain_core.utils.iter import batch_iterate

from langchain_tokenwindow.stores.backend import (
    MARK_SECONDS,
    Backend,
    Expected,
    Header,
    Row,
    Rows,
    Write,
    label,
    missing_messages,
)
from langchain_tokenwindow.stores.codec import to_bytes, to_text
from langchain_tokenwindow.stores.schema import Connection

T = TypeVar("T")

_THIS = "FROM tokenwindow_conversations WHERE slot = :slot"
_HEADER = "session_id, epoch, message_count, updated_at, owner, title, coalesce(last_token, epoch)"
# Two things are kept as rows of the notes table, under a name and an epoch that no note can have.
# The first covers no message, so it stays through every edit and is copied to a fork.
_PRIVATE, _MARKS = "!private", "removed"
_IS_PRIVATE = (
    f"EXISTS (SELECT 1 FROM tokenwindow_notes WHERE epoch = this.epoch AND name = '{_PRIVATE}')"
)
_HEADERS = f"{_HEADER}, {_IS_PRIVATE} FROM tokenwindow_conversations AS this"
_TOKEN_BEFORE = """
    SELECT coalesce(token, epoch) FROM tokenwindow_messages
    WHERE epoch = {epoch} AND seq = {position} - 1"""

# One statement, so one snapshot. Subqueries rather than a join, for which PostgreSQL scans the
# whole table when a single conversation fills most of it.
_START = """CASE WHEN :start < 0 THEN message_count + :start
    WHEN :start > message_count THEN message_count ELSE :start END"""
_READ = f"""
    SELECT -1, ({_TOKEN_BEFORE.format(epoch="this.epoch", position=_START)}),
        {_HEADERS} WHERE slot = :slot
    UNION ALL
    SELECT seq, coalesce(token, epoch), body, NULL, created, NULL, NULL, NULL, NULL, NULL
    FROM tokenwindow_messages
    WHERE epoch = (SELECT epoch {_THIS})
      AND seq >= (SELECT {_START} {_THIS})
      AND seq < (SELECT :stop + CASE WHEN :stop < 0 THEN message_count ELSE 0 END {_THIS})"""
# Two of a turn's three reads need no message, and PostgreSQL plans `_READ` anew for each.
_READ_HEADER = f"SELECT -1, '', {_HEADERS} WHERE slot = :slot"
_PICK = """
    SELECT seq, coalesce(token, epoch), created, body FROM tokenwindow_messages
    WHERE epoch = :epoch AND seq IN ({positions})"""

_LOCK = f"""
    UPDATE tokenwindow_conversations SET message_count = message_count
    WHERE slot = :slot RETURNING {_HEADER}"""
_TOKEN = _TOKEN_BEFORE.format(epoch=":epoch", position=":length")
_CREATE = """
    INSERT INTO tokenwindow_conversations AS old
        (slot, session_id, epoch, message_count, updated_at, owner, owner_label, title, last_token)
"""
_CREATE_OR_LOCK = f"""{_CREATE}
    VALUES (:slot, :session_id, :token, 0, :time, NULL, NULL, NULL, NULL)
    ON CONFLICT (slot) DO UPDATE SET message_count = old.message_count RETURNING {_HEADER}"""
_SET_HEADER = f"""
    UPDATE tokenwindow_conversations
    SET message_count = :length, updated_at = :time, last_token = ({_TOKEN}),
        owner = coalesce(:owner, owner), owner_label = coalesce(:owner_label, owner_label),
        title = coalesce(:title, title)
    WHERE slot = :slot"""
_ADD = "INSERT INTO tokenwindow_messages VALUES (:epoch, :seq, :body, :token, :created)"
_CUT = (
    "DELETE FROM tokenwindow_notes WHERE epoch = :epoch AND covers > :start",
    "DELETE FROM tokenwindow_messages WHERE epoch = :epoch AND seq >= :start AND seq < :stop",
)
# The primary key is checked after each row, so messages move by way of negative positions.
_MOVE_UP = (
    "UPDATE tokenwindow_messages SET seq = -seq WHERE epoch = :epoch AND seq >= :stop",
    """UPDATE tokenwindow_messages SET seq = -seq - :stop + :start, token = :token
        WHERE epoch = :epoch AND seq < 0""",
)
_COPY_HEADER = f"""{_CREATE}
    SELECT :new_slot, :session_id, :token, :length, :time, owner, owner_label, title, ({_TOKEN})
    {_THIS} ON CONFLICT (slot) DO NOTHING RETURNING epoch"""
_COPY_CONTENTS = (
    """INSERT INTO tokenwindow_messages
        SELECT :token, seq, body, coalesce(token, epoch), created FROM tokenwindow_messages
        WHERE epoch = :epoch AND seq < :length""",
    """INSERT INTO tokenwindow_notes
        SELECT :token, name, rank, value, covers FROM tokenwindow_notes
        WHERE epoch = :epoch AND covers <= :length""",
)

_FIND = f"SELECT {_HEADERS} WHERE updated_at < :before {{owned}}"
_REMOVE = f"DELETE {_THIS} AND updated_at < :before {{owned}} RETURNING {_HEADER}"
_LIST = f"""
    SELECT {_HEADERS} WHERE message_count > 0 {{owned}}
    ORDER BY updated_at DESC, session_id LIMIT :limit OFFSET :offset"""

_PUT_NOTE = """
    INSERT INTO tokenwindow_notes AS old VALUES (:epoch, :name, :rank, :value, :covers)
    ON CONFLICT (epoch, name) DO UPDATE
    SET rank = excluded.rank, value = excluded.value, covers = excluded.covers
    WHERE old.rank < excluded.rank"""
_GET_NOTES = f"""
    SELECT name, value FROM tokenwindow_notes
    WHERE epoch = (SELECT epoch {_THIS} AND epoch = :epoch) AND name IN ({{names}})"""
_DELETE_NOTE = "DELETE FROM tokenwindow_notes WHERE epoch = :epoch AND name = :name"
_DROP_MARKS = "DELETE FROM tokenwindow_notes WHERE epoch = :epoch AND covers <= :now"
_IS_MARKED = "SELECT 1 FROM tokenwindow_notes WHERE epoch = :epoch AND name = :name AND rank > :now"
_NOTES_AT_ONCE = 500


class SQLBackend(Backend):
    """Conversations in the tables of `schema.py`. Subclasses supply the connection."""

    @abstractmethod
    def _run(self, work: Callable[[Connection], T], *, write: bool = False) -> T:
        """Call `work`, in one transaction if it writes. It may be retried after a rollback."""

    def read(self, slot: str, start: int = 0, stop: int = 0) -> Rows:
        sql = _READ if start or stop else _READ_HEADER
        found = sorted(self._run(lambda db: db.run(sql, slot=slot, start=start, stop=stop)))
        if not found:
            return Rows()
        header, token_before = _header(found[0][2:]), found[0][1]
        rows = [Row(token, created, bytes(body)) for _, token, body, _, created, *_ in found[1:]]
        if len(rows) != len(range(header.length)[start:stop]):
            raise missing_messages(self)
        return Rows(header, token_before or "", rows)

    def pick(self, slot: str, epoch: str, positions: list[int]) -> dict[int, Row]:
        sql = _PICK.format(positions=", ".join(f"{position:d}" for position in positions))
        found = self._run(lambda db: db.run(sql, epoch=epoch))
        return {seq: Row(token, created, bytes(body)) for seq, token, created, body in found}

    def write(self, write: Write, expected: Expected | None) -> str:
        return self._run(partial(self._write, write, expected), write=True)

    def copy(self, slot: str, expected: Expected, length: int, write: Write) -> bool:
        values = _values(write) | {"epoch": expected.epoch, "length": length}
        values |= {"slot": slot, "new_slot": write.slot}

        def work(db: Connection) -> bool:
            if _lock(db, slot, expected) is None or not db.run(_COPY_HEADER, **values):
                return False
            for sql in _COPY_CONTENTS:
                db.run(sql, **values)
            return True

        return self._run(work, write=True)

    def find(self, before: float, owner: str | None) -> list[Header]:
        return self._run(lambda db: _headers(db, _FIND, owner, before=before))

    def remove(self, slots: list[str], before: float, owner: str | None) -> list[Header]:
        def work(db: Connection) -> list[Header]:
            removed = []
            for slot in slots:
                removed += _headers(db, _REMOVE, owner, slot=slot, before=before)
            epochs = [{"epoch": header.epoch} for header in removed]
            db.executemany("DELETE FROM tokenwindow_messages WHERE epoch = :epoch", epochs)
            db.executemany("DELETE FROM tokenwindow_notes WHERE epoch = :epoch", epochs)
            return removed

        return self._run(work, write=True)

    def mark(self, names: list[str]) -> None:
        def work(db: Connection) -> None:
            db.run(_DROP_MARKS, epoch=_MARKS, now=now)
            mark = {"epoch": _MARKS, "value": b"", "rank": until, "covers": until}
            db.executemany(_PUT_NOTE, [{"name": name, **mark} for name in names])

        now = int(time.time())
        until = now + MARK_SECONDS
        self._run(work, write=True)

    def is_marked(self, name: str) -> bool:
        now = int(time.time())
        return bool(self._run(lambda db: db.run(_IS_MARKED, epoch=_MARKS, name=name, now=now)))

    def headers(self, owner: str | None, limit: int, offset: int) -> list[Header]:
        return self._run(lambda db: _headers(db, _LIST, owner, limit=limit, offset=offset))

    def get_notes(self, slot: str, epoch: str, names: list[str]) -> list[bytes | None]:
        def work(db: Connection) -> dict[str, bytes]:
            found: dict[str, bytes] = {}
            for batch in batch_iterate(_NOTES_AT_ONCE, names):
                values = {f"n{i}": name for i, name in enumerate(batch)}
                sql = _GET_NOTES.format(names=", ".join(f":{key}" for key in values))
                rows = db.run(sql, slot=slot, epoch=epoch, **values)
                found.update((name, bytes(value)) for name, value in rows)
            return found

        return list(map(self._run(work).get, names))

    def put_notes(
        self, slot: str, expected: Expected, notes: dict[str, bytes], rank: int, covers: int
    ) -> None:
        def work(db: Connection) -> None:
            if header := _lock(db, slot, expected):
                same = {"epoch": header.epoch, "rank": rank, "covers": min(covers, header.length)}
                db.executemany(_PUT_NOTE, [dict(same, name=n, value=v) for n, v in notes.items()])

        self._run(work, write=True)

    def delete_notes(self, slot: str, epoch: str, names: list[str]) -> None:
        def work(db: Connection) -> None:
            if _lock(db, slot, Expected(epoch)):
                db.executemany(_DELETE_NOTE, [{"epoch": epoch, "name": name} for name in names])

        self._run(work, write=True)

    def _write(self, write: Write, expected: Expected | None, db: Connection) -> str:
        if expected and expected.epoch:
            old = _lock(db, write.slot, expected)
        else:
            old = _header(db.run(_CREATE_OR_LOCK, **_values(write))[0])
            if expected and old.epoch != write.token:  # It was not this write that created it.
                old = None
        if old is None:
            return ""
        epoch, length, settings = old.epoch, old.length, write.settings
        if write.remove is not None:
            removed = range(length)[write.remove.start : write.remove.stop]
            for sql in _CUT + (_MOVE_UP if removed.stop < length else ()):
                db.run(sql, epoch=epoch, start=removed.start, stop=removed.stop, token=write.token)
            length -= len(removed)
        numbered = enumerate(write.rows, length)
        db.executemany(_ADD, [{"epoch": epoch, "seq": n, **row._asdict()} for n, row in numbered])
        if "private" in settings:
            sql = _PUT_NOTE if settings["private"] else _DELETE_NOTE
            db.run(sql, epoch=epoch, name=_PRIVATE, rank=0, value=b"", covers=0)
        owner, title = settings.get("owner"), settings.get("title")
        db.run(
            _SET_HEADER,
            slot=write.slot,
            epoch=epoch,
            length=length + len(write.rows),
            time=write.updated(old),
            owner=owner and to_bytes(owner),
            owner_label=owner and label(owner),
            title=None if title is None else to_bytes(title),
        )
        return epoch


def _lock(db: Connection, slot: str, expected: Expected) -> Header | None:
    """Lock a conversation and give its header, or `None` if it is not as expected."""
    found = db.run(_LOCK, slot=slot)
    if not found:
        return None
    header, token = _header(found[0]), ""
    if expected.length:
        [(token,)] = db.run(_TOKEN, epoch=header.epoch, length=expected.length) or [(None,)]
    return header if expected.allows(header, token) else None


def _headers(db: Connection, sql: str, owner: str | None, **values: Any) -> list[Header]:
    """Run a statement that gives headers, on one owner's conversations or on everyone's."""
    owned = "" if owner is None else "AND owner_label = :owner"
    rows = db.run(sql.format(owned=owned), owner=owner and label(owner), **values)
    return list(map(_header, rows))


def _values(write: Write) -> dict[str, Any]:
    session_id = to_bytes(write.session_id)
    return {"slot": write.slot, "session_id": session_id, "token": write.token, "time": write.time}


def _header(row: Any) -> Header:
    """From the columns of `_HEADER`, and then `_IS_PRIVATE` where that was asked for."""
    session_id, epoch, length, updated, owner, title, token, *private = row
    owner, title = (to_text(data) if data else None for data in (owner, title))
    return Header(to_text(session_id), epoch, length, updated, owner, title, token, any(private))
