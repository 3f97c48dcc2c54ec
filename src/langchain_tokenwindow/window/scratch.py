"""The scratch space that strategies keep for a conversation, and how it is found again."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter
from threading import Lock, RLock
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.counting.memo import snapshot
from langchain_tokenwindow.transcript.messages import plain_text

SCRATCH_BYTES = 256 * 2**20
_SIGHTINGS_BYTES = 32 * 2**20


@dataclass
class Scratch:
    key: Hashable
    lock: RLock = field(default_factory=RLock)
    memos: defaultdict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))


@dataclass(frozen=True)
class _Sighting:
    """A list of messages as it was last seen, so that the same objects are not read again."""

    messages: list[BaseMessage] = field(default_factory=list)
    contents: list[Any] = field(default_factory=list)
    nested: list[int] = field(default_factory=list)
    """The positions of messages that can change without getting a new `content`."""
    marks: list[int] = field(default_factory=list)
    """The hash of each of those."""
    keys: list[int] = field(default_factory=lambda: [0])
    """Entry `n` stands for all that a strategy can read in the first `n` messages."""
    nbytes: int = 0


class Scratches:
    """Finds a conversation's scratch space: by its name, or else by its evicted messages."""

    def __init__(self) -> None:
        self._cache: SizedCache[Scratch] = SizedCache(SCRATCH_BYTES)
        self._sightings: SizedCache[_Sighting] = SizedCache(_SIGHTINGS_BYTES)
        self._lock = Lock()

    def find(self, name: str, evicted: Sequence[BaseMessage]) -> Scratch:
        keys: Sequence[Hashable] = [name] if name else self._prefix_keys(list(evicted[:]))
        with self._lock:
            # Taking it from under its old key keeps a fork from extending it differently.
            scratch = next(filter(None, map(self._cache.pop, reversed(keys))), None) or Scratch(0)
            scratch.key = keys[-1]
            self._cache.put(scratch.key, scratch, 1024)
        return scratch

    def resize(self, scratch: Scratch) -> None:
        values = (value for memo in scratch.memos.values() for value in memo.values())
        size = 1024 + sum(getattr(value, "nbytes", 256) for value in values)
        with self._lock:
            self._cache.put(scratch.key, scratch, size)

    def forget(self, name: str) -> None:
        self._cache.pop(name)

    def _prefix_keys(self, messages: list[BaseMessage]) -> list[int]:
        contents = list(map(attrgetter("content"), messages))
        old = self._sightings.get(id(messages[0])) or _Sighting()
        known = len(old.messages)
        if not (
            old.contents == contents[:known]
            and old.messages == messages[:known]
            and old.marks == [_mark(messages[position], position) for position in old.nested]
        ):
            old, known = _Sighting(), 0
        if known == len(messages):
            return old.keys
        added = range(known, len(messages))
        marks = list(map(_mark, messages[known:], added))
        nested = [
            i for i in added if type(contents[i]) is not str or vars(messages[i]).get("tool_calls")
        ]
        new = _Sighting(
            messages,
            contents,
            old.nested + nested,
            old.marks + [marks[position - known] for position in nested],
            old.keys[:-1] + list(accumulate(marks, initial=old.keys[-1])),
            old.nbytes + 1024 * len(added) + 2 * sum(map(len, map(str, contents[known:]))),
        )
        self._sightings.put(id(messages[0]), new, new.nbytes)
        return new.keys


def _mark(message: BaseMessage, position: int) -> int:
    fields = vars(message)  # Twice as quick as a pydantic model's attributes.
    content, calls = fields["content"], fields.get("tool_calls")
    text = content if type(content) is str else plain_text(message)
    return hash(
        (position, fields["type"], fields.get("role"), text, snapshot(calls) if calls else 0)
    )
