"""Finding and saving a conversation's summaries.

A summary is named by a fingerprint of the options that shape it and the key of the messages that
it covers. So wherever it is kept, it is never found for messages that have changed.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.stores import BaseStore
from langchain_core.utils.iter import batch_iterate

from langchain_tokenwindow.bridge import Steps, call
from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.strategies.base import Past
from langchain_tokenwindow.transcript.transcript import Notes

FORMAT_1_NAME = "summary"
"""The one note, or entry of an agent's state, in which format 1 kept a summary."""

_KEPT = 16  # Summaries for each stored conversation.
_LOOKUPS_AT_ONCE = 512

# For conversations that are not in a store. Each strategy has its own entries.
_in_process: SizedCache[bytes] = SizedCache(64 * 2**20)


class Summary(NamedTuple):
    """A summary of a conversation's first messages.

    Attributes:
        covers: How many messages.
        key: The key of those messages.
        text: What the summariser wrote.
        focus: What it was told to dwell on, if anything.
        rank: Decides between two summaries of the same messages. The latest focus wins.
    """

    covers: int = 0
    key: str = ""
    text: str = ""
    focus: str | None = None
    rank: int = 0

    def serves(self, past: Past) -> bool:
        """Whether it reaches the cut, and was written for the turn's focus if that has one."""
        cut = len(past.evicted)
        return self.covers >= cut and not (cut and past.focus and past.focus != self.focus)


def closest(past: Past, *summaries: Summary) -> Summary:
    """The summary that suits the cut best, of those whose messages are unchanged."""
    length = len(past.transcript)
    true = (s for s in summaries if s.covers <= length and s.key == past.transcript.key(s.covers))
    return min(true, key=lambda s: (_distance(s.covers, past), -s.rank), default=Summary())


def _distance(covers: int, past: Past) -> tuple[bool, int]:
    """Sorts the summary that ends at the cut first, then those that end later, then earlier.

    One that ends later repeats a few messages that are still in view, but it spares a call. It
    was written ahead for a cut that then fell short, or for a model with a smaller window.
    """
    cut = len(past.evicted)
    return covers < cut, abs(covers - cut)


@dataclass(frozen=True)
class Summaries:
    """One conversation's saved summaries.

    Those of a stored conversation are in its notes, which the store deletes with their messages.
    One more note, the index, lists the names and lengths of the last 16. It holds no text, so it
    outlives a rewind, and may list summaries that have gone.

    Attributes:
        past: The conversation.
        fingerprint: Stands for the options that shape a summary.
        cache: The user's place for the summaries of a list or an agent's thread.
        strategy_id: Whose entries they are in this process, if there is no such place.
    """

    past: Past
    fingerprint: str
    cache: BaseStore[str, Any] | None
    strategy_id: str

    def find(self, known: Summary) -> Steps[Summary]:
        """The saved summary that suits the cut best, or `known` if that is as good."""
        past, cut = self.past, len(self.past.evicted)
        # Even if `known` reaches the cut, another worker may have rewritten it for a focus.
        best = closest(past, known, (yield from self._first_of([cut])))
        if best.covers >= cut:
            return best
        lengths = sorted(self._lengths(known.covers), key=lambda covers: _distance(covers, past))
        return closest(past, best, (yield from self._first_of(lengths)), self._of_format_1())

    def find_earlier(self) -> Steps[Summary]:
        """The longest saved summary that ends before the cut."""
        cut = len(self.past.evicted)
        return self._first_of(sorted((n for n in self._lengths(0) if n < cut), reverse=True))

    def save(self, summary: Summary) -> Steps[None]:
        """Keep a summary."""
        name = self._name(summary.covers)
        value = json.dumps([summary.text, summary.focus, summary.rank]).encode()
        if notes := self.past.notes:
            notes.put({name: value}, rank=summary.rank, covers=summary.covers)
            version, index = self._index(notes)
            kept = dict([*index.items(), (name, summary.covers)][-_KEPT:])
            listed = json.dumps((version + 1, kept)).encode()
            notes.put({f"summary-index-{self.fingerprint}": listed}, rank=version + 1, covers=0)
            notes.delete([name for name in index if name not in kept])
        elif self.cache is not None:
            yield from call(self.cache.mset, self.cache.amset, [(name, value)])
        else:
            _in_process.put((self.strategy_id, name), value, 512 + len(value))

    def _get(self, names: list[str]) -> Steps[Sequence[bytes | None]]:
        if self.past.notes:
            return self.past.notes.get(names)
        if self.cache is not None:
            return (yield from call(self.cache.mget, self.cache.amget, names))
        return [_in_process.get((self.strategy_id, name)) for name in names]

    def _first_of(self, lengths: list[int]) -> Steps[Summary]:
        for group in batch_iterate(_LOOKUPS_AT_ONCE, lengths):
            values = yield from self._get([self._name(length) for length in group])
            for length, value in zip(group, values, strict=True):
                if value:
                    saved = json.loads(value)
                    fields = [saved] if isinstance(saved, str) else saved  # Format 2 has only text.
                    return Summary(length, self.past.transcript.key(length), *fields)
        return Summary()

    def _lengths(self, above: int) -> Sequence[int]:
        """The lengths above that one for which a summary may have been saved."""
        transcript = self.past.transcript
        if notes := self.past.notes:
            return [n for n in self._index(notes)[1].values() if above < n <= transcript.saved]
        return range(above + 1, len(transcript))

    def _index(self, notes: Notes) -> tuple[int, dict[str, int]]:
        (value,) = notes.get([f"summary-index-{self.fingerprint}"])
        return json.loads(value) if value else (0, {})

    def _of_format_1(self) -> Summary:
        past = self.past
        if past.notes and (value := past.notes.get([FORMAT_1_NAME])[0]):
            old = json.loads(value)
            if (covers := old["covers"]) <= past.transcript.saved:
                return Summary(covers, past.transcript.key(covers), old["text"])
        return Summary()

    def _name(self, covers: int) -> str:
        return f"tokenwindow-summary-{self.fingerprint}-{self.past.transcript.key(covers)}"
