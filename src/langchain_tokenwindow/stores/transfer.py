"""Conversations as JSON values and back, for `Store.export` and `Store.restore`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from langchain_tokenwindow.stores.backend import (
    FAR,
    Backend,
    Expected,
    Header,
    Row,
    Write,
    matches,
)
from langchain_tokenwindow.stores.codec import decode, to_bytes, to_text
from langchain_tokenwindow.stores.types import StoreError, checked_settings
from langchain_tokenwindow.stores.withheld import ANY_WITHHELD, note_name
from langchain_tokenwindow.transcript.receipt import as_sent


def export(backend: Backend, owner: str | None) -> Iterator[dict[str, Any]]:
    """A record for each conversation of one owner, or of any. Messages keep their stored form."""
    for slot in sorted(found.slot for found in backend.find(FAR, owner)):
        header, _, rows = backend.read(slot, 0, FAR)
        # It may have changed hands since it was found.
        if (rows or header.title or header.private) and matches(header, FAR, owner):
            yield {
                "session_id": header.session_id,
                "owner": header.owner,
                "title": header.title or None,
                "private": header.private,
                "updated_at": datetime.fromtimestamp(header.updated, UTC).isoformat(),
                "messages": [json.loads(to_text(row.body)) for row in rows],
                "times": [row.time and row.time.isoformat() for row in rows],
                "forgotten": _forgotten(backend, header, rows),
            }


def _forgotten(backend: Backend, header: Header, rows: Sequence[Row]) -> list[int]:
    """The positions of the withheld messages. Unlike other notes, theirs cannot be made again."""
    notes = partial(backend.get_notes, header.slot, header.epoch)
    if notes([ANY_WITHHELD]) == [None]:
        return []
    return [position for position, note in enumerate(notes([*map(_note_name, rows)])) if note]


def _note_name(row: Row) -> str:
    return note_name(as_sent(decode(row.body)), row.time)


def restore(backend: Backend, records: Iterable[Any]) -> int:
    """Create the conversations that have no messages yet, and count them."""
    count, taken = 0, []
    for write, withheld in map(_as_write, records):
        while True:
            found = backend.read(write.slot).header
            if (found.length or found.owner) and found.owner != write.settings.get("owner"):
                taken.append(write.session_id)
                break
            if found.length or (found.epoch and not write.rows):
                break
            if found.private:  # It was made private in advance.
                write.settings["private"] = True
            expected = Expected(found.epoch, owner=found.owner, empty=True)
            if withheld and not found.epoch:  # The notes go in first, and need a conversation.
                empty = Write.to(write.session_id)._replace(settings=write.settings)
                backend.write(empty, expected)
                continue
            if withheld:
                notes = dict.fromkeys([ANY_WITHHELD, *withheld], b"1")
                backend.put_notes(write.slot, Expected(found.epoch), notes, 0, 0)
            if backend.write(write, expected):
                count += 1
                break
    if taken:
        raise PermissionError(
            f"These ids are in use with another owner, and were not restored: {taken!r:.200}. "
            "Give their records new ids. The others were restored."
        )
    return count


def _as_write(record: Any) -> tuple[Write, list[str]]:
    """The write that creates a record's conversation, and the notes that withhold messages."""
    try:
        write = Write.to(record["session_id"]).dated(_time(record["updated_at"]))
        rows = []
        for fields, time in zip(record["messages"], record["times"], strict=True):
            message = decode(to_bytes(json.dumps(fields, ensure_ascii=False)))
            rows.append(Row.of(message, None if time is None else _time(time), write.token))
        owner = ... if record["owner"] is None else record["owner"]
        settings = checked_settings(owner, record["title"], record["private"])
        withheld = [_note_name(rows[position]) for position in record.get("forgotten", ())]
    except (LookupError, OverflowError, StoreError, TypeError, ValueError) as error:
        raise ValueError(f"restore() takes a list of records from export(): {error!r}") from None
    return write._replace(rows=rows, settings=settings), withheld


def _time(text: str) -> datetime:
    time = datetime.fromisoformat(text)
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
