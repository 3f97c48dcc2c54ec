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
_MOST, _SEVERAL = 0.6, 1.1  # Of the terms' weight, and of the rarest possible term's.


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

    def familiarity(self, terms: Mapping[str, float]) -> float:
        """From 0 to 1, how surely the conversation has touched on what the terms are about.

        It has if it knows most of them, or if one message has more than a rare word's worth.
        """
        whole = {term: weight for term, weight in terms.items() if not term.startswith(PART)}
        if not (known := self.rarest(whole)):
            return 0
        rarest = math.log((self._view.size + 1) / 0.5)
        unknown = sum(weight for term, weight in whole.items() if not self._view.frequency(term))
        share = sum(known.values()) / (sum(known.values()) + unknown * rarest)
        return min(max(share / _MOST, float(self.coverage(known).max()) / (_SEVERAL * rarest)), 1)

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
        """Coverage by each message together with those around it."""
        scores = np.zeros(self._view.size, np.float32)
        for term in list(weights)[:_NEARBY_TERMS]:
            density = around(self.coverage({term: 1}))
            scores += weights[term] * density / (density + 0.5)
        return scores


def around(values: Floats) -> Floats:
    """Each message's value plus those of the messages around it, the nearer the more."""
    reach = len(_NEARBY) // 2
    return np.convolve(values, _NEARBY)[reach:-reach]
