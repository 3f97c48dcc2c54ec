"""Matching terms against an index."""

import heapq
import math
from collections.abc import Mapping

import numpy as np

from .index import Floats, View
from .terms import PART

_PART_WEIGHT = 0.6
_K1, _B = 1.2, 0.9
# Beyond this many times the usual length, a message is read as if for its best passage.
_LONGEST = 8
_NEARBY = (1 - np.abs(np.arange(-5, 6)) / 6).astype(np.float32)
_NEARBY_TERMS = 16


class Matcher:
    """Scores every message of a view for some weighted terms."""

    def __init__(self, view: View) -> None:
        self._view = view
        relative = view.length / max(float(view.length.mean()), 1)
        self._damping = _K1 * (1 - _B + _B * np.minimum(relative, _LONGEST))

    def rarest(
        self, terms: Mapping[str, float], limit: int = 48, *, least: int = 1
    ) -> dict[str, float]:
        """Weigh by rarity those that `least` messages have, and keep the weightiest, best first."""
        size, weights = self._view.size, {}
        for term, weight in terms.items():
            if (frequency := self._view.frequency(term)) >= least:
                rarity = math.log((size + 1) / (frequency + 0.5))
                weights[term] = weight * rarity * (_PART_WEIGHT if term.startswith(PART) else 1)
        return dict(heapq.nlargest(limit, weights.items(), key=lambda item: item[1]))

    def bm25(self, weights: Mapping[str, float]) -> Floats:
        scores = np.zeros(self._view.size, np.float32)
        for term, weight in weights.items():
            positions, counts = self._view.postings(term)
            scores[positions] += weight * counts / (counts + self._damping[positions])
        return scores

    def coverage(self, weights: Mapping[str, float]) -> Floats:
        """The weight of the terms that each message has, whatever its length."""
        scores = np.zeros(self._view.size, np.float32)
        for term, weight in weights.items():
            scores[self._view.postings(term)[0]] += weight
        return scores

    def nearby(self, weights: Mapping[str, float]) -> Floats:
        """Coverage by each message together with those around it, the nearer the more."""
        size, reach = self._view.size, len(_NEARBY) // 2
        scores = np.zeros(size, np.float32)
        for term, weight in list(weights.items())[:_NEARBY_TERMS]:
            present = np.zeros(size + 2 * reach, np.float32)
            present[self._view.postings(term)[0] + reach] = 1
            density = np.correlate(present, _NEARBY)
            scores += weight * density / (density + 0.5)
        return scores
