"""Which rows have which terms, as sorted arrays that are quick to join, filter and save."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from langchain_tokenwindow.cache import cached_property

from .terms import unspaced_terms, word_terms

Rows = NDArray[np.intp]

# A posting is one integer. From the top: the term's hash, the row, and how often the term is there.
_TERM_SHIFT, _ROW_SHIFT = np.uint64(32), np.uint64(5)
_ROW_MASK, _COUNT_MASK = np.uint64(2**27 - 1), np.uint64(2**5 - 1)
_LOW_MASK = np.uint64(2**32 - 1)
_HASH, _SHORT = np.dtype("<u4"), np.dtype("<u2")


def hashes(terms: Iterable[str]) -> bytes:
    """Four bytes for each term. They are the same in every process, so they can be saved."""
    return b"".join([zlib.crc32(term.encode()).to_bytes(4, "little") for term in terms])


class Vocabulary(dict[str, bytes]):
    """The hashes of each word's terms, so that one job of indexing stems each word once."""

    def __missing__(self, word: str) -> bytes:
        found = self[word] = hashes(word_terms(word))
        return found

    def hashes(self, words: list[str], unspaced: str) -> bytes:
        """The hashes of all the terms in what `split` returned."""
        return b"".join(map(self.__getitem__, words)) + hashes(unspaced_terms(unspaced))


class Hits(NamedTuple):
    """One entry for each pair of a term that was looked up and a row that has it."""

    term: Rows
    """The term's place among those that were looked up."""
    row: Rows
    times: NDArray[np.float32]


@dataclass(frozen=True)
class Postings:
    """Sorted postings. They never change, so rows are moved or dropped by a table beside them."""

    packed: NDArray[np.uint64]
    rows: Rows
    """For each row number in `packed`, the row that it is now, or -1 if it was dropped."""

    @classmethod
    def of(cls, documents: Sequence[bytes]) -> Self:
        """Index documents, each given as the `hashes` of its terms."""
        terms = _lowest(b"".join(documents))
        sizes = np.array([len(document) // _HASH.itemsize for document in documents], np.intp)
        rows = np.repeat(np.arange(len(documents), dtype=np.uint64), sizes)
        pairs, counts = np.unique(terms | rows << _ROW_SHIFT, return_counts=True)
        packed = pairs | np.minimum(counts.astype(np.uint64), _COUNT_MASK)
        return cls(packed, np.arange(len(documents)))

    @classmethod
    def merge(cls, parts: Sequence["Postings"]) -> Self:
        """One sorted array with all that the parts have, except for dropped rows."""
        kept = np.concatenate([part.rows for part in parts])
        kept = np.sort(kept[kept >= 0])
        packed = np.concatenate([part._renumbered(kept) for part in parts])
        packed.sort()
        return cls(packed, kept)

    def _renumbered(self, kept: Rows) -> NDArray[np.uint64]:
        """The postings of the rows in `kept`, numbered by their place in it."""
        moves = np.searchsorted(kept, self.rows) - np.arange(len(self.rows))
        steps = moves.astype(np.uint64) << _ROW_SHIFT  # A step back wraps round, as does the sum.
        dropped = self.rows < 0
        if len(steps) and not dropped.any() and (steps == steps[0]).all():
            return self.packed + steps[:1]
        old = _row(self.packed)
        return (self.packed + steps[old])[~dropped[old]]

    def moved(self, by: int) -> Self:
        """The same postings, with every row that much later."""
        return type(self)(self.packed, np.where(self.rows < 0, -1, self.rows + by)) if by else self

    def least_frequencies(self, terms: bytes) -> Rows:
        """For the `hashes` of some terms, a number of rows that is sure to have each."""
        sizes: Rows = np.maximum(self._ranges(_lowest(terms))[1] - self._dropped, 0)
        return sizes

    def find(self, terms: bytes, skip: NDArray[np.bool_]) -> Hits:
        """Look up the `hashes` of some terms, except for those flagged in `skip`."""
        starts, sizes = self._ranges(_lowest(terms))
        sizes[skip] = 0
        term = np.repeat(np.arange(len(sizes)), sizes)
        found = self.packed[np.arange(len(term)) + (starts - sizes.cumsum() + sizes)[term]]
        row = self.rows[_row(found)]
        kept = row >= 0 if self._dropped else slice(None)
        return Hits(term[kept], row[kept], (found[kept] & _COUNT_MASK).astype(np.float32))

    def to_bytes(self) -> bytes:
        """The saved form of at most 2,048 rows, of which none was moved or dropped."""
        terms, sizes = np.unique(self.packed >> _TERM_SHIFT, return_counts=True)
        parts = np.array([len(terms)], _HASH), terms.astype(_HASH), sizes.astype(_SHORT)
        return b"".join(part.tobytes() for part in (*parts, self.packed.astype(_SHORT)))

    @classmethod
    def from_bytes(cls, data: bytes, rows: int) -> Self:
        """Read what `to_bytes` gave. Raises `ValueError` if it is damaged."""
        count = int.from_bytes(data[:4], "little")
        terms = np.frombuffer(data, _HASH, count, offset=4).astype(np.uint64)
        sizes = np.frombuffer(data, _SHORT, count, offset=4 + 4 * count)
        low = np.frombuffer(data, _SHORT, offset=4 + 6 * count)
        if sizes.sum() != len(low) or (low >> _ROW_SHIFT >= rows).any():
            raise ValueError("The postings do not agree with their header.")
        return cls(np.repeat(terms << _TERM_SHIFT, sizes) | low, np.arange(rows))

    def first_uses(self, earlier: Sequence["Postings"]) -> Rows:
        """For each row, how many of its terms are in no row before it, nor in `earlier`."""
        lowest, firsts = np.unique(self.packed & ~_LOW_MASK, return_index=True)
        new = np.ones(len(lowest), np.bool_)
        for part in earlier:
            new &= part._ranges(lowest)[1] == 0
        return np.bincount(_row(self.packed[firsts[new]]), minlength=len(self.rows))

    @cached_property
    def _dropped(self) -> int:
        return int(np.count_nonzero(self.rows < 0))

    def _ranges(self, lowest: NDArray[np.uint64]) -> tuple[Rows, Rows]:
        """Where the postings of each term start, and how many there are."""
        starts = self.packed.searchsorted(lowest)
        return starts, self.packed.searchsorted(lowest | _LOW_MASK, side="right") - starts


def _lowest(terms: bytes) -> NDArray[np.uint64]:
    """The lowest posting that each term could have."""
    return np.frombuffer(terms, _HASH).astype(np.uint64) << _TERM_SHIFT


def _row(packed: NDArray[np.uint64]) -> Rows:
    return (packed >> _ROW_SHIFT & _ROW_MASK).astype(np.intp)
