"""Spending an allowance on ranked messages."""

from collections.abc import Callable

from langchain_tokenwindow.strategies.base import QUOTE_TOKENS, Past, Quote

from .index import Floats
from .passages import best_passage
from .ranking import Ranking, best_first

_SHORTEST_PASSAGE = 24
_LEAST_ROOM = 160
_LEADS = 2
_MISSES = 16
# No tokenizer is expected to do this many times better than the rough count.
_ROUGHNESS = 3


class Packer:
    """Reads and counts only the messages that it is about to quote."""

    def __init__(
        self, past: Past, ranking: Ranking, tokens: Floats, read: Callable[[int], str]
    ) -> None:
        self._ranking, self._tokens, self._read, self._count = ranking, tokens, read, past.count
        self._room = min(max(int(past.allowance * ranking.confidence), _LEAST_ROOM), past.allowance)
        self._pinned = past.pinned
        self._limit = max(past.allowance // 16, 96)
        self._chosen: dict[int, tuple[str | None, int]] = {}

    def pack(self) -> list[Quote]:
        self._lead_with_passages()
        too_long: list[int] = []
        for place, position in enumerate(self._ranking.order.tolist()):
            if self._room <= QUOTE_TOKENS or len(too_long) == _MISSES:
                break
            if position not in self._pinned and not self._take_whole(position):
                too_long.append(position)
                if place < _LEADS:
                    self._take_passage(position)
        for position in too_long:
            self._take_passage(position)
        scores = self._ranking.scores
        return [Quote(at, float(scores[at]), passage) for at, (passage, _) in self._chosen.items()]

    def _lead_with_passages(self) -> None:
        """A long message ranks low for its cost, yet a part of it may beat every short one."""
        coverage, long = self._ranking.coverage, self._tokens > 2 * self._limit
        best = float(coverage.max(where=~long, initial=0)) * 1.001
        for position in best_first(coverage, long & (coverage > best), _LEADS).tolist():
            self._take_passage(position, covering=best)

    def _take_whole(self, position: int) -> bool:
        room = self._room + self._chosen.get(position, (None, 0))[1]
        if self._tokens[position] > room * _ROUGHNESS:
            return False
        cost = self._count(self._read(position)) + QUOTE_TOKENS
        if cost <= room:
            self._chosen[position], self._room = (None, cost), room - cost
        return cost <= room

    def _take_passage(self, position: int, covering: float = 0) -> None:
        limit = min(self._limit, self._room - QUOTE_TOKENS)
        # Cutting a short message would save little and could turn its sense.
        short = self._tokens[position] < self._limit / 2
        if (
            short
            or limit < _SHORTEST_PASSAGE
            or position in self._chosen
            or position in self._pinned
        ):
            return
        text, weights = self._read(position), self._ranking.weights
        passage, covered = best_passage(text, weights, limit, self._count)
        if passage and covered >= covering:
            cost = self._count(passage) + QUOTE_TOKENS
            self._chosen[position] = (passage, cost)
            self._room -= cost
