"""BM25 search over any list of texts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from langchain_tokenwindow.cache import cached_property

from .postings import Hits, Postings, Rows, Vocabulary, frequencies, hashes
from .terms import PART, fold, split

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

_PART_WEIGHT = 0.6
_K1, _B = 1.2, 0.9  # BM25's own: how soon repeats stop counting, and how much length counts.
# Beyond this many times the usual length, a text is scored as if for its best passage.
_LONGEST = 8


@dataclass(frozen=True)
class Match:
    """How well each text of an index matches some terms."""

    weights: dict[str, float]
    """The terms that were used, each weighted by its rarity, the heaviest first."""
    hits: list[Hits]
    """Where those terms are, in each part of the index."""
    scores: Floats
    """BM25."""

    def coverage(self) -> Floats:
        """The weight of the terms that each text has, whatever its length."""
        coverage = np.zeros_like(self.scores)
        weights = np.array(list(self.weights.values()), np.float32)
        for hits in self.hits:
            np.add.at(coverage, hits.rows, weights.repeat(hits.sizes))
        return coverage


@dataclass(frozen=True)
class TextIndex:
    """An inverted index with a row for each text. It holds no text, and never changes.

    Example:
        >>> index = TextIndex.of(["The cat sleeps.", "Dogs bark."])
        >>> index = TextIndex.join([index, TextIndex.of(["A dog barked at the cat."])])
        >>> scores = index.match({"dog": 1.0, "bark": 1.0}).scores
        >>> best_first(scores, scores > 0, 10).tolist()
        [1, 2]
    """

    lengths: Floats
    """The number of terms in each text."""
    parts: tuple[Postings, ...]

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        """Index the texts, in order."""
        vocabulary = Vocabulary()
        return cls.of_hashes([vocabulary.hashes(*split(fold(text))) for text in texts])

    @classmethod
    def of_hashes(cls, documents: Sequence[bytes]) -> Self:
        """Index texts that are given as the `hashes` of their terms."""
        lengths = np.array([len(document) // 4 for document in documents], np.float32)
        return cls(lengths, (Postings.of(documents),))

    @classmethod
    def join(cls, indexes: Sequence["TextIndex"], *, merge: bool = True) -> Self:
        """The rows of one or more indexes, one after another.

        With `merge`, parts of like size become one. An index that grows a text at a time then
        keeps few parts to search, and sorts each posting only a few times.
        """
        parts: list[Postings] = []
        start = 0
        for index in indexes:
            parts += (part.moved(start) for part in index.parts)
            start += len(index)
        lengths = np.concatenate([index.lengths for index in indexes])
        return cls(lengths, _merge_small(parts) if merge else tuple(parts))

    def select(self, rows: Rows) -> Self:
        """An index of these distinct rows, in this order. It scores as if it had seen no others."""
        places = np.full(len(self) + 1, -1)  # The extra one keeps a dropped row at -1.
        places[rows] = np.arange(len(rows))
        parts = tuple(Postings(part.packed, places[part.rows]) for part in self.parts)
        return type(self)(self.lengths[rows], parts)

    def compacted(self) -> Self:
        """The same index in one part, with nothing left of the rows that `select` dropped."""
        return type(self)(self.lengths, (Postings.merge(self.parts),))

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        """The memory that the index takes."""
        parts = sum(part.packed.nbytes + part.rows.nbytes for part in self.parts)
        return 2 * self.lengths.nbytes + parts

    def match(
        self, asked: Mapping[str, float], limit: int = 48, *, found_in: range | None = None
    ) -> Match:
        """Score every text.

        Args:
            asked: Terms, each with its weight before rarity is considered.
            limit: How many to use: those that weigh most once it is.
            found_in: Use only the terms that this many texts have. By default, any number.
        """
        names, found_in = list(asked), found_in or range(1, len(self) + 1)
        wanted = hashes(names)
        located = [(part, part.locate(wanted)) for part in self.parts]
        frequency = sum((frequencies(spans) for _, spans in located), np.zeros(len(names), np.intp))
        rarity = np.log((len(self) + 1) / (frequency + 0.5))
        weights = rarity * [asked[t] * (_PART_WEIGHT if t.startswith(PART) else 1) for t in names]
        usable = np.flatnonzero((frequency >= found_in.start) & (frequency < found_in.stop))
        used = usable[np.argsort(-weights[usable], kind="stable")[:limit]]
        weights = weights[used]

        found = [part.read(spans[used]) for part, spans in located]
        scores = np.zeros(len(self), np.float32)
        for sizes, rows, times in found:
            gains = times / (times + self._damping.take(rows))
            np.add.at(scores, rows, gains * weights.astype(np.float32).repeat(sizes))
        chosen = [names[at] for at in used.tolist()]
        return Match(dict(zip(chosen, weights.tolist(), strict=True)), found, scores)

    def find(self, names: Sequence[str]) -> list[Hits]:
        """Where some terms are, in each part of the index."""
        wanted = hashes(names)
        return [part.read(part.locate(wanted)) for part in self.parts]

    @cached_property
    def _damping(self) -> Floats:
        """BM25's term for each text's length."""
        usual = max(float(self.lengths.sum()) / max(len(self), 1), 1)
        damping: Floats = _K1 * (1 - _B + _B * np.minimum(self.lengths / usual, _LONGEST))
        return damping


def best_first(values: NDArray[np.floating], among: Flags, limit: int) -> Rows:
    """The rows with the highest values, of those flagged. Of equals, the later comes first."""
    rows = np.flatnonzero(among)[::-1]
    if len(rows) > limit > 0:
        found = values[rows]
        rows = rows[found >= np.partition(found, -limit)[-limit]]
    return rows[np.argsort(-values[rows], kind="stable")[:limit]]


def _merge_small(parts: list[Postings]) -> tuple[Postings, ...]:
    """Merge from the first part that is not four times the size of all after it."""
    sizes = [len(part.packed) + len(part.rows) for part in parts]
    for at, size in enumerate(sizes[:-1]):
        if size <= 4 * sum(sizes[at + 1 :]):
            return (*parts[:at], Postings.merge(parts[at:]))
    return tuple(parts)
