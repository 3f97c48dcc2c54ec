"""An inverted index of one conversation, which grows a message at a time."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from langchain_core.messages import BaseMessage
from numpy.typing import NDArray

from langchain_tokenwindow.transcript.messages import plain_text, role

from . import cues
from .terms import fold, split, terms_of

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]
Positions = NDArray[np.intp]

_PAGE = 1024
_COUNT_BITS = 5  # A posting is a position and, in its low bits, how often the term is there.
_MAX_COUNT = (1 << _COUNT_BITS) - 1
_NEVER = 2**31 - 1
# What CPython takes for a dictionary entry with its key and value.
_TERM_BYTES, _DIGEST_BYTES = 190, 110


def quotable_text(message: BaseMessage) -> str:
    """A message's text, or nothing if it must not or need not be quoted."""
    text = "" if role(message) == "system" else plain_text(message)
    return "" if text.isspace() else text


def digest(text: str) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def rough_tokens(text: str) -> float:
    """Near enough for ranking. Only what is about to be quoted is really counted."""
    return len(text.encode(errors="replace")) / 4


@dataclass(frozen=True)
class View:
    """The first `size` messages of an index, exactly as if it had seen no others."""

    size: int
    length: Floats
    """In terms."""
    tokens: Floats
    """A rough count, and 0 for what cannot be quoted."""
    by_user: Flags
    asks: Flags
    standing: Flags
    personal: Floats
    """From -1 for a message that is all "you" to 1 for one that is all "I"."""
    novelty: Floats
    """The share of its terms that no earlier message has."""
    repeated: Flags
    """Whether the same speaker says just the same later."""
    _postings: dict[str, "array[int]"]

    def frequency(self, term: str) -> int:
        """How many messages have the term."""
        return bisect_left(self._postings.get(term, ()), self.size << _COUNT_BITS)

    def postings(self, term: str) -> tuple[Positions, Floats]:
        """The messages that have the term, and how often each does."""
        packed = np.frombuffer(self._postings[term][: self.frequency(term)], np.uint32)
        return (packed >> _COUNT_BITS).astype(np.intp), (packed & _MAX_COUNT).astype(np.float32)


class Index:
    """Holds no text, so that a long conversation stays in its store."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._postings: dict[str, array[int]] = {}
        self._traits = [array("f") for _ in range(7)]
        self._said_again = array("i")
        self._last_said: dict[bytes, int] = {}

    def view(self, messages: Sequence[BaseMessage], size: int) -> View:
        """Catch up with the first `size` messages, reading only those that are new."""
        for start in range(len(self._said_again), size, _PAGE):
            for message in messages[start : min(start + _PAGE, size)]:
                self._add(role(message), quotable_text(message))
        length, tokens, by_user, asks, standing, personal, novelty = (
            np.frombuffer(column[:size], np.float32) for column in self._traits
        )
        return View(
            size=size,
            length=length,
            tokens=tokens,
            by_user=by_user > 0,
            asks=asks > 0,
            standing=standing > 0,
            personal=personal,
            novelty=novelty,
            repeated=np.frombuffer(self._said_again[:size], np.int32) < size,
            _postings=self._postings,
        )

    def _add(self, speaker: str, text: str) -> None:
        position = len(self._said_again)
        folded = fold(text)
        words, unspaced = split(folded)
        counts = Counter(found := terms_of(words, unspaced))
        new = self._post(position, counts)
        novelty = new / (len(found) + 5)

        key = digest(f"{speaker}:{text}")
        if (earlier := self._last_said.get(key)) is not None:
            self._said_again[earlier] = position
            novelty = self._traits[-1][earlier]  # The repeat is quoted in the original's place.
        self._last_said[key] = position
        self._said_again.append(_NEVER)

        first, second = cues.persons(words, unspaced)
        traits = (
            len(found),
            rough_tokens(text),
            speaker == "user",
            cues.asks(folded),
            speaker == "user" and cues.is_standing(folded),
            (first - second) / (first + second + 1),
            novelty,
        )
        for column, value in zip(self._traits, traits, strict=True):
            column.append(value)
        self.nbytes += new * _TERM_BYTES + _DIGEST_BYTES + 4 * (len(counts) + len(traits) + 1)

    def _post(self, position: int, counts: Counter[str]) -> int:
        """Returns how many of the terms are new."""
        postings, known, base = self._postings, len(self._postings), position << _COUNT_BITS
        for term, count in counts.items():
            if (row := postings.get(term)) is None:
                row = postings[term] = array("I")
            row.append(base + (count if count < _MAX_COUNT else _MAX_COUNT))
        return len(postings) - known
