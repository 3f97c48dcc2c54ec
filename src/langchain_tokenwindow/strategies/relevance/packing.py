"""Spending an allowance on ranked messages."""

from collections.abc import Hashable

from langchain_tokenwindow.strategies.base import QUOTE_TOKENS, Past, Quote
from langchain_tokenwindow.transcript.quoting import escape

from .bm25 import best_first
from .corpus import Corpus
from .passages import best_passage
from .ranking import Ranking
from .sources import Entry

_SHORTEST_PASSAGE = 24
_LEADS = 2  # How many of the best messages give a passage at once, if they cannot be whole.
_MISSES = 16  # After this many messages that did not fit, the allowance counts as spent.
_READ_AHEAD = 32  # How many messages to fetch from a store at once.
_ROUGHNESS = 2  # No tokenizer is expected to do this many times better than the rough count.


class Packer:
    """Chooses the quotes. It reads and counts only the messages that it is about to quote."""

    def __init__(self, past: Past, corpus: Corpus, ranking: Ranking) -> None:
        self._past, self._corpus, self._ranking = past, corpus, ranking
        self._tokens = corpus.columns.tokens
        self._room = past.allowance
        self._passage_limit = max(past.allowance // 16, 96)
        self._chosen: dict[int, tuple[str | None, int]] = {}
        """For each row, its passage if it is not quoted whole, and the tokens that takes."""
        self._headings: set[Hashable] = set()

    def pack(self) -> list[Quote]:
        """The quotes, best first."""
        self._lead_with_passages()
        too_long: list[int] = []
        order = self._ranking.order
        for place, row in enumerate(order.tolist()):
            if self._room <= QUOTE_TOKENS or len(too_long) == _MISSES:
                break
            if place % _READ_AHEAD == 0:
                rows = order[place : place + _READ_AHEAD]
                self._corpus.load(rows[self._tokens[rows] <= self._room * _ROUGHNESS])
            if not self._take_whole(row):
                too_long.append(row)
                if place < _LEADS:
                    self._take_passage(row)
        for row in too_long:
            self._take_passage(row)
        scores, chosen = self._ranking.scores, self._chosen.items()
        return [self._corpus.quote(row, float(scores[row]), part) for row, (part, _) in chosen]

    def _lead_with_passages(self) -> None:
        """A long message ranks low for its cost, yet a part of it may beat every short one."""
        coverage, long = self._ranking.coverage, self._tokens > 2 * self._passage_limit
        best = float(coverage.max(where=~long, initial=0)) * 1.001  # Rounding must not break a tie.
        for row in best_first(coverage, long & (coverage > best), _LEADS).tolist():
            self._take_passage(row, covering=best)

    def _take_whole(self, row: int) -> bool:
        room = self._room + self._chosen.get(row, (None, 0))[1]
        if self._tokens[row] > room * _ROUGHNESS or not (entry := self._corpus.entry(row)):
            return False
        return self._take(row, entry, None, room)

    def _take_passage(self, row: int, covering: float = 0) -> None:
        """Quote a row's best passage, if its terms weigh at least `covering`."""
        # Cutting a short message would save little and could turn its sense.
        short = self._tokens[row] < self._passage_limit / 2
        if short or self._room < _SHORTEST_PASSAGE or row in self._chosen:
            return
        if not (entry := self._corpus.entry(row)):
            return
        headings = self._new_headings(row, entry)
        markup = self._past.quote_tokens(entry.message) + sum(headings.values())
        if (limit := min(self._passage_limit, self._room - markup)) >= _SHORTEST_PASSAGE:
            weights, count = self._ranking.weights, lambda text: self._past.count(escape(text))
            within = self._corpus.best_chunk(row, weights)
            passage, covered = best_passage(entry.text, weights, limit, count, within)
            if passage and covered >= covering:
                self._take(row, entry, passage, self._room)

    def _take(self, row: int, entry: Entry, passage: str | None, room: int) -> bool:
        """Quote a row, unless the model sees it already. Gives False if it is over `room`."""
        if self._corpus.is_in_view(row):
            return True
        tokens = self._past.quote_tokens(entry.message, passage or entry.text)
        headings = self._new_headings(row, entry)
        if (left := room - tokens - sum(headings.values())) >= 0:
            self._chosen[row], self._room = (passage, tokens), left
            self._headings.update(headings)
        return left >= 0

    def _new_headings(self, row: int, entry: Entry) -> dict[Hashable, int]:
        """The lines for a day or a conversation that no quote before this one has needed."""
        needed = self._past.headings(self._corpus.source(row), self._past.day(entry.time))
        return {name: tokens for name, tokens in needed.items() if name not in self._headings}
