"""The statements that SQLite and PostgreSQL share.

Every write begins by writing the conversation's row. That one lock orders turns, notes and
removals, and it spares SQLite the upgrade from a read lock, which fails instead of waiting.

A message from format 1 has no token, and its conversation's epoch stands in for one.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from langchain_tokenwindow.stores.backend import Backend, Header, Prefix, Row, Rows, Write, label
from langchain_tokenwindow.stores.codec import to_bytes, to_text
from langchain_tokenwindow.stores.schema import Connection

T = TypeVar("T")

_THIS = "FROM tokenwindow_conversations WHERE slot = :slot"
_HEADER = "session_id, epoch, message_count, updated_at, owner, title, coalesce(last_token, epoch)"
_TOKEN_BEFORE = """
    SELECT coalesce(token, epoch) FROM tokenwindow_messages
    WHERE epoch = {epoch} AND seq = {position} - 1"""

# One statement, so one snapshot. Subqueries rather than a join, for which PostgreSQL scans the
# whole table when a single conversation fills most of it.
_START = """CASE WHEN :start < 0 THEN message_count + :start
    WHEN :start > message_count THEN message_count ELSE :start END"""
_READ = f"""
    SELECT -1, epoch, message_count, owner,
        ({_TOKEN_BEFORE.format(epoch="this.epoch", position=_START)})
    FROM tokenwindow_conversations AS this WHERE slot = :slot
    UNION ALL
    SELECT seq, coalesce(token, epoch), created, body, NULL FROM tokenwindow_messages
    WHERE epoch = (SELECT epoch {_THIS})
      AND seq >= (SELECT {_START} {_THIS})
      AND seq < (SELECT :stop + CASE WHEN :stop < 0 THEN message_count ELSE 0 END {_THIS})"""
_SEARCH = f"""
    SELECT seq FROM tokenwindow_messages
    WHERE epoch = (SELECT epoch {_THIS}) AND seq >= :start AND seq < :stop AND {{place}} > 0"""
_PICK = """
    SELECT seq, coalesce(token, epoch), created, body FROM tokenwindow_messages
    WHERE epoch = :epoch AND seq IN ({positions})"""

_LOCK = """
    UPDATE tokenwindow_conversations SET message_count = message_count
    WHERE slot = :slot AND epoch = :epoch RETURNING message_count"""
_TOKEN = _TOKEN_BEFORE.format(epoch=":epoch", position=":length")
_CREATE = """
    INSERT INTO tokenwindow_conversations AS old
        (slot, session_id, epoch, message_count, updated_at, owner, owner_label, title, last_token)
"""
_CREATE_OR_GROW = f"""{_CREATE}
    VALUES (:slot, :session_id, :token, :added, :now, NULL, NULL, NULL, :token)
    ON CONFLICT (slot) DO UPDATE
    SET message_count = old.message_count + :added, updated_at = :now, last_token = :token
    RETURNING {_HEADER}"""
_RESIZE = f"""
    UPDATE tokenwindow_conversations
    SET message_count = message_count + :added, updated_at = :now, last_token = :token
    WHERE slot = :slot AND epoch = :epoch RETURNING {_HEADER}"""
_ADD = "INSERT INTO tokenwindow_messages VALUES (:epoch, :seq, :body, :token, :created)"
_CUT = (
    "DELETE FROM tokenwindow_notes WHERE epoch = :epoch AND covers > :start",
    "DELETE FROM tokenwindow_messages WHERE epoch = :epoch AND seq >= :start AND seq < :stop",
)
# The primary key is checked after each row, so one UPDATE cannot move them. SQLite goes by way of
# negative positions. PostgreSQL would write each row twice for that, so it deletes all of them,
# which the sort makes sure of, and inserts them again.
_MOVE_UP_IN_SQLITE = (
    "UPDATE tokenwindow_messages SET seq = -seq WHERE epoch = :epoch AND seq >= :stop",
    """UPDATE tokenwindow_messages SET seq = -seq - :stop + :start, token = :token
        WHERE epoch = :epoch AND seq < 0""",
)
_MOVE_UP_IN_POSTGRES = (
    """WITH moved AS (
            DELETE FROM tokenwindow_messages WHERE epoch = :epoch AND seq >= :stop RETURNING *)
        INSERT INTO tokenwindow_messages
        SELECT epoch, seq - :stop + :start, body, :token, created FROM moved ORDER BY seq""",
)
_UPDATE = f"""{_CREATE}
    VALUES (:slot, :session_id, :token, 0, :now, :owner, :owner_label, :title, NULL)
    ON CONFLICT (slot) DO UPDATE SET title = coalesce(excluded.title, old.title),
        owner = coalesce({{first}}.owner, {{second}}.owner),
        owner_label = coalesce({{first}}.owner_label, {{second}}.owner_label)
    RETURNING {_HEADER}"""
_COPY_HEADER = f"""{_CREATE}
    SELECT :new_slot, :session_id, :token, :length, :now, owner, owner_label, title, ({_TOKEN})
    {_THIS} ON CONFLICT (slot) DO NOTHING RETURNING epoch"""
_COPY_CONTENTS = (
    """INSERT INTO tokenwindow_messages
        SELECT :token, seq, body, coalesce(token, epoch), created FROM tokenwindow_messages
        WHERE epoch = :epoch AND seq < :length""",
    """INSERT INTO tokenwindow_notes
        SELECT :token, name, rank, value, covers FROM tokenwindow_notes
        WHERE epoch = :epoch AND covers <= :length""",
)

_FIND = "SELECT slot FROM tokenwindow_conversations WHERE updated_at < :before {owned}"
_REMOVE = f"DELETE {_THIS} AND updated_at < :before {{owned}} RETURNING {_HEADER}"
_LIST = f"""
    SELECT {_HEADER} FROM tokenwindow_conversations WHERE message_count > 0 {{owned}}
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
_NOTES_AT_ONCE = 500


class SQLBackend(Backend):
    """Conversations in the tables of `schema.py`. Subclasses supply the connection."""

    _postgres = False

    @abstractmethod
    def _run(self, work: Callable[[Connection], T], *, write: bool = False) -> T:
        """Call `work`, in one transaction if it writes. It may be retried after a rollback."""

    def read(self, slot: str, start: int, stop: int) -> Rows:
        found = sorted(self._run(lambda db: db.run(_READ, slot=slot, start=start, stop=stop)))
        if not found:
            return Rows()
        _, epoch, length, owner, token_before = found[0]
        rows = tuple(Row(token, created, bytes(body)) for _, token, created, body, _ in found[1:])
        return Rows(epoch, length, _text(owner), token_before or "", rows)

    def pick(self, slot: str, epoch: str, positions: list[int]) -> dict[int, Row]:
        sql = _PICK.format(positions=", ".join(f"{position:d}" for position in positions))
        found = self._run(lambda db: db.run(sql, epoch=epoch))
        return {seq: Row(token, created, bytes(body)) for seq, token, created, body in found}

    def search(self, slot: str, text: bytes, start: int, stop: int) -> list[int]:
        place = "position(:text IN body)" if self._postgres else "instr(body, :text)"
        sql = _SEARCH.format(place=place)
        found = self._run(lambda db: db.run(sql, slot=slot, text=text, start=start, stop=stop))
        return [position for (position,) in found]

    def write(
        self, write: Write, rows: list[Row], expected: Prefix | None, remove: range | None
    ) -> Header | None:
        def work(db: Connection) -> Header | None:
            values = _values(write) | {"added": len(rows)}
            if expected and remove is not None:
                length = _lock(db, write.slot, expected)
                if length is None:
                    return None
                removed = range(length)[remove.start : remove.stop]
                self._cut(db, expected.epoch, removed, length, write.token)
                values["added"] -= len(removed)
                if not rows:
                    values["token"] = _token_before(db, expected.epoch, length - len(removed))
            if expected:
                found = db.run(_RESIZE, epoch=expected.epoch, **values)
            else:
                found = db.run(_CREATE_OR_GROW, **values)
            header = _header(found[0]) if found else None
            if header and rows:
                numbered = enumerate(rows, header.length - len(rows))
                epoch = header.epoch
                db.run_many(_ADD, [{"epoch": epoch, "seq": n, **r._asdict()} for n, r in numbered])
            return header

        return self._run(work, write=True)

    def update(self, write: Write, owner: str | None, title: str | None, *, claim: bool) -> Header:
        first, second = ("old", "excluded") if claim else ("excluded", "old")
        sql = _UPDATE.format(first=first, second=second)
        values = _values(write) | {"owner": _bytes(owner), "title": _bytes(title)}
        values["owner_label"] = owner and label(owner)
        return _header(self._run(lambda db: db.run(sql, **values), write=True)[0])

    def copy(self, slot: str, expected: Prefix, length: int, write: Write) -> bool:
        values = _values(write) | {"epoch": expected.epoch, "length": length}
        values |= {"slot": slot, "new_slot": write.slot}

        def work(db: Connection) -> bool:
            if _lock(db, slot, expected) is None or not db.run(_COPY_HEADER, **values):
                return False
            for sql in _COPY_CONTENTS:
                db.run(sql, **values)
            return True

        return self._run(work, write=True)

    def find(self, before: float, owner: str | None) -> list[str]:
        found = self._run(lambda db: _for_owner(db, _FIND, owner, before=before))
        return [slot for (slot,) in found]

    def remove(self, slots: list[str], before: float, owner: str | None) -> list[Header]:
        def work(db: Connection) -> list[Header]:
            removed = [
                _header(row)
                for slot in slots
                for row in _for_owner(db, _REMOVE, owner, slot=slot, before=before)
            ]
            if epochs := [{"epoch": header.epoch} for header in removed]:
                db.run_many("DELETE FROM tokenwindow_messages WHERE epoch = :epoch", epochs)
                db.run_many("DELETE FROM tokenwindow_notes WHERE epoch = :epoch", epochs)
            return removed

        return self._run(work, write=True)

    def headers(self, owner: str | None, limit: int, offset: int) -> list[Header]:
        found = self._run(lambda db: _for_owner(db, _LIST, owner, limit=limit, offset=offset))
        return list(map(_header, found))

    def get_notes(self, slot: str, epoch: str, names: list[str]) -> list[bytes | None]:
        def work(db: Connection) -> dict[str, bytes]:
            found: dict[str, bytes] = {}
            for at in range(0, len(names), _NOTES_AT_ONCE):
                batch = {f"n{i}": name for i, name in enumerate(names[at : at + _NOTES_AT_ONCE])}
                sql = _GET_NOTES.format(names=", ".join(f":{key}" for key in batch))
                rows = db.run(sql, slot=slot, epoch=epoch, **batch)
                found.update((name, bytes(value)) for name, value in rows)
            return found

        return list(map(self._run(work).get, names))

    def put_notes(
        self, slot: str, expected: Prefix, notes: dict[str, bytes], rank: int, covers: int
    ) -> None:
        def work(db: Connection) -> None:
            if (length := _lock(db, slot, expected)) is not None:
                same = {"epoch": expected.epoch, "rank": rank, "covers": min(covers, length)}
                db.run_many(_PUT_NOTE, [{"name": n, "value": v, **same} for n, v in notes.items()])

        self._run(work, write=True)

    def delete_notes(self, slot: str, epoch: str, names: list[str]) -> None:
        def work(db: Connection) -> None:
            if _lock(db, slot, Prefix(epoch)) is not None:
                db.run_many(_DELETE_NOTE, [{"epoch": epoch, "name": name} for name in names])

        self._run(work, write=True)

    def _cut(self, db: Connection, epoch: str, removed: range, length: int, token: str) -> None:
        move_up = _MOVE_UP_IN_POSTGRES if self._postgres else _MOVE_UP_IN_SQLITE
        for sql in _CUT + (move_up if removed.stop < length else ()):
            db.run(sql, epoch=epoch, start=removed.start, stop=removed.stop, token=token)


def _lock(db: Connection, slot: str, expected: Prefix) -> int | None:
    """Lock a conversation and give its length, or `None` if it is not as expected."""
    found = db.run(_LOCK, slot=slot, epoch=expected.epoch)
    if not found or _token_before(db, expected.epoch, expected.length) != expected.token:
        return None
    return int(found[0][0])


def _token_before(db: Connection, epoch: str, position: int) -> str | None:
    if position == 0:
        return ""
    found = db.run(_TOKEN, epoch=epoch, length=position)
    return found[0][0] if found else None


def _for_owner(db: Connection, sql: str, owner: str | None, **values: Any) -> list[Any]:
    """Run a statement on one owner's conversations, or on everyone's."""
    if owner is None:
        return db.run(sql.format(owned=""), **values)
    return db.run(sql.format(owned="AND owner_label = :owner"), owner=label(owner), **values)


def _values(write: Write) -> dict[str, Any]:
    return write._asdict() | {"slot": write.slot, "session_id": to_bytes(write.session_id)}


def _header(row: Any) -> Header:
    session_id, epoch, length, updated, owner, title, token = row
    return Header(to_text(session_id), epoch, length, updated, _text(owner), _text(title), token)


def _text(data: bytes | None) -> str | None:
    return None if data is None else to_text(data)


def _bytes(text: str | None) -> bytes | None:
    return None if text is None else to_bytes(text)
