"""Runs of messages, with what has been worked out about them, kept from one request to the next.

Hashing or counting a whole list for every request would make each turn slower than the last. So
when the same messages come again, what was derived from them is used again. They may be the same
objects, or equal ones that a checkpointer has just loaded. This is the only place that decides
whether they are the same.
"""

from collections.abc import Callable, Hashable
from enum import IntEnum
from itertools import compress
from operator import itemgetter
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.transcript.messages import copy_data, message_bytes

Column = TypeVar("Column", str, list[Any])

SEGMENT = 512
"""The messages in a segment. Segments start at multiples of this in every process."""

_DERIVED_BYTES = 500  # For each message: its key, its size and the copies that are watched.
_WATCHED = [itemgetter(name) for name in ("content", "name", "additional_kwargs")]
_calls = itemgetter("tool_calls")


class Check(IntEnum):
    """How closely cached messages are looked at. A long conversation has many to look at."""

    OBJECTS = 0
    """That they are the same objects or equal ones, which is enough to find one's way."""
    CONTENT = 1
    """And that their content has not been edited in place."""
    ALL = 2
    """Nor their names, tool calls and extra fields."""


class Segment:
    """Up to `SEGMENT` messages of a transcript, and values that are derived from them.

    Args:
        editable: False if nobody else holds the messages, so that they cannot change.
    """

    def __init__(self, *, editable: bool = True) -> None:
        self._editable = editable
        self.messages: list[BaseMessage] = []
        self._fields: list[dict[str, Any]] = []  # The messages' own dicts, which show any edit.
        self._seen: list[list[Any]] = [[] for _ in _WATCHED]  # Copies, as they were.
        self._has_calls: list[bool] = []
        self._calls: list[Any] = []
        self._bytes: list[int] = []
        self._derived: dict[Hashable, tuple[int, Any]] = {}

    @cached_property
    def nbytes(self) -> int:
        """The memory that this keeps alive."""
        return 1024 + sum(self._bytes) + _DERIVED_BYTES * len(self._bytes)

    def updated(self, messages: list[BaseMessage], check: Check) -> "Segment":
        """The segment for these messages: this one, or a new one that keeps what is still true.

        Other threads may be using this one, so it is never changed.
        """
        same, step = min(len(messages), len(self.messages)), 1
        # One from the middle tells best, as a prompt often makes the first and the last anew.
        are_copies = same > 0 and messages[same // 2] is not self.messages[same // 2]
        while same and not self._starts_like(_first(messages, same), are_copies, check):
            # Most edits are near the end.
            same, step = max(same - step, 0), step * 8
        if same == len(messages) == len(self.messages) and not are_copies:
            return self
        new = Segment(editable=self._editable)
        new.messages = messages
        if self._editable:
            new._watch(self, same)
            if are_copies:  # Or the old texts and pictures would be kept beside the new ones.
                new._seen[0] = copy_data(list(map(_WATCHED[0], new._fields)))
        for name, (length, value) in self._derived.copy().items():
            new._derived[name] = min(length, same), value
        return new

    def recall(self, name: Hashable) -> tuple[int, Any]:
        """What was kept under a name, after the number of leading messages it still holds for."""
        return self._derived.get(name, (0, None))

    def keep(self, name: Hashable, value: Any) -> None:
        """Keep a value that was derived from the messages. It must not be changed afterwards."""
        self._derived[name] = len(self.messages), value

    def column(self, name: Hashable, derive: Callable[[list[BaseMessage]], Column]) -> Column:
        """One value for each message. `derive` is given only the messages that are new."""
        length, known = self.recall(name)
        column: Column = known
        if known is None or not length == len(known) == len(self.messages):
            added = derive(self.messages[length:])
            self.keep(name, column := known[:length] + added if length else added)
        return column

    def was_edited(self, check: Check, length: int | None = None) -> bool:
        """Whether any of the first messages, by default all, has been changed in place."""
        if check is Check.OBJECTS or not self._editable:
            return False
        fields, seen = self._fields, self._seen if check is Check.ALL else self._seen[:1]
        if length is not None and length < len(fields):
            fields, seen = fields[:length], [values[:length] for values in seen]
        if [list(map(field, fields)) for field in _WATCHED[: len(seen)]] != seen:
            return True
        if check is Check.CONTENT:
            return False
        calls = list(map(_calls, compress(fields, self._has_calls)))
        return calls != self._calls[: len(calls)]

    def _starts_like(self, messages: list[BaseMessage], are_copies: bool, check: Check) -> bool:
        own = _first(self.messages, len(messages))
        try:
            # Lists compare the same objects at once. Copies are quicker to compare as dicts.
            equal = _fields(messages) == _fields(own) if are_copies else messages == own
            return equal and not self.was_edited(Check.ALL if are_copies else check, len(own))
        except Exception:  # An artifact may be anything, such as an array that cannot be compared.
            return False

    def _watch(self, old: "Segment", same: int) -> None:
        """Copy what could be edited in place, taking the first `same` copies from `old`."""
        self._fields = _fields(self.messages)
        added = self._fields[same:]
        has_calls = ["tool_calls" in fields for fields in added]
        self._seen = [
            values[:same] + copy_data(list(map(field, added)))
            for field, values in zip(_WATCHED, old._seen, strict=True)
        ]
        self._has_calls = old._has_calls[:same] + has_calls
        self._calls = old._calls[: old._has_calls[:same].count(True)]
        self._calls += copy_data(list(map(_calls, compress(added, has_calls))))
        self._bytes = old._bytes[:same] + list(map(message_bytes, self.messages[same:]))


def _first(messages: list[BaseMessage], length: int) -> list[BaseMessage]:
    """The leading messages. Copying a list touches every object in it, so that is avoided."""
    return messages if length == len(messages) else messages[:length]


def _fields(messages: list[BaseMessage]) -> list[dict[str, Any]]:
    return [message.__dict__ for message in messages]
