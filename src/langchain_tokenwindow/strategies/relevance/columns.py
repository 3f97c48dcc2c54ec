"""What ranking needs to know of the messages whatever the question is."""

import numpy as np
from numpy.typing import NDArray

from .bm25 import Flags, Floats
from .index import MessageIndex

_SESSION_GAP = 30 * 60  # The seconds of silence that end a session.
_ROW_BYTES = 64


class Columns:
    """An array for each of an index's `FACTS`, and what follows from them.

    Making them takes a pass over the whole history, so they are kept until the next cut.

    Args:
        index: The rows of one or more conversations.
        starts: The first row of each conversation.
        key: Stands for those messages, to tell whether the columns are still theirs.

    Attributes:
        words: The rows' terms.
        repeated: The rows whose speaker and text another row may have too.
        sessions: The first row of each session.
        session_sizes: How many rows each session has.
    """

    def __init__(self, index: MessageIndex, starts: list[int], key: object) -> None:
        facts, self.words, self.key = index.facts, index.words, key
        # A field of a structured array is several times slower to compute with than its copy.
        self.time: NDArray[np.float64] = facts["time"].copy()
        self.digest: NDArray[np.uint64] = facts["digest"].copy()
        self.tokens: Floats = facts["tokens"].copy()
        self.personal: Floats = facts["personal"].copy()
        self.novelty: Floats = facts["novelty"].copy()
        self.quotable: Flags = facts["quotable"].copy()
        self.by_user: Flags = facts["by_user"].copy()
        self.asks: Flags = facts["asks"].copy()
        self.standing: Flags = facts["standing"].copy()

        self.repeated = _repeated(self.digest)
        opens = np.abs(np.diff(self.time, prepend=-np.inf)) > _SESSION_GAP
        opens[[start for start in starts if start < len(opens)]] = True
        self.sessions = np.flatnonzero(opens)
        self.session_sizes = np.diff(self.sessions, append=len(opens))

    def __len__(self) -> int:
        return len(self.time)

    @property
    def nbytes(self) -> int:
        """About the memory that this takes, apart from the postings that it shares."""
        return _ROW_BYTES * len(self)


def _repeated(digests: NDArray[np.uint64]) -> Flags:
    """The digests that occur twice, and a few more: only their low bits are looked up."""
    ordered, seen_twice = np.sort(digests), np.zeros(2**16, np.bool_)
    seen_twice[ordered[1:][ordered[1:] == ordered[:-1]].astype(np.uint16)] = True
    return seen_twice.take(digests.astype(np.uint16))
