"""Which lines and names the agent is likeliest to need again. Each list has the best first."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse
from math import fsum
from typing import TypeVar

from langchain_tokenwindow.strategies.digest.events import Event, Line
from langchain_tokenwindow.strategies.digest.layout import Name
from langchain_tokenwindow.strategies.digest.text import lines_of, names_in, without_margin
from langchain_tokenwindow.strategies.digest.unusual import words_of

T = TypeVar("T")

# The ages, in messages, at which weight has halved. A finding stays true; a line in play does not.
_IN_PLAY_HALF_AGE, _LASTING_HALF_AGE = 12, 1024
# An agent repeats what it has itself written far more often than what it has only read.
_SENT, _SAID = 4.0, 2.0  # What a result has weighs 1.
_WORD_WEIGHT = 0.3  # Of a plain word that the agent or the user used, beside a name.
_LEAST_NAME_WEIGHT, _LEAST_LINE_WEIGHT = 0.02, 0.1  # Below these, tokens are better left unspent.
_SHORT_RESULT = 8  # Lines. Each line of such a result is likely to be the answer.
_MOST_NUMBERS = 20
# Weight is divided by length. These are added to that, so that the shortest do not always win.
_NAME_OVERHEAD, _LINE_OVERHEAD = 8, 20
_SHORTEST_LINE = 12  # In bytes. A shorter line of a long text means little alone.


@dataclass(frozen=True)
class Ranking:
    """Ranks what was evicted by what the agent was doing when the cut was made.

    Attributes:
        evicted: The newest events before the cut.
        kept: The events after the cut. What they show need not be repeated.
        question: The user's request in the turn of the cut.
        cut: The position of the cut.
    """

    evicted: Sequence[Event]
    kept: Sequence[Event]
    question: str
    cut: int

    def names(self) -> Iterator[Name]:
        """The names that are not in view, by how often and how lately they came up."""
        weights: dict[str, float] = defaultdict(float)
        seen_at: dict[str, int] = {}
        for event in (*self.evicted, *self.kept):
            recency, returned = self._recency(event), event.names_returned
            for name in event.names_written:
                weights[name] += recency * (_SENT if event.heading.tool else _SAID)
                seen_at[name] = event.heading.position
            for name in _without_series(returned):  # In a long listing, each matters less.
                weights[name] += recency / len(returned) ** 0.5
                seen_at[name] = event.heading.position
        asked = names_in("\n".join(lines_of(self.question)))
        worth = {
            name: weight / (len(name) + _NAME_OVERHEAD)
            for name, weight in weights.items()
            if weight >= _LEAST_NAME_WEIGHT and seen_at[name] < self.cut and name not in asked
        }
        return (Name(name, seen_at[name]) for name in _best_first(worth))

    def lines(self) -> list[Line]:
        """The latest copy of each line that is in play and is not in view."""
        interests = self._interests()
        weights: dict[str, float] = defaultdict(float)
        latest: dict[str, Line] = {}
        for call in self._calls():
            recency, by_order = self._recency(call), _line_weights(call, interests)
            for line in map(call.line, sorted(by_order)):
                bare = without_margin(line.text)
                weights[bare] += recency * by_order[line.order]
                latest[bare] = line
        in_view = {without_margin(text) for e in self.kept for text in (*e.sent, *e.lines)}
        worth = {
            bare: weight / (_size(bare) + _LINE_OVERHEAD) ** 0.5
            for bare, weight in weights.items()
            if weight >= _LEAST_LINE_WEIGHT and bare not in in_view
        }
        return [latest[bare] for bare in _best_first(worth)]

    def lasting(self, scored: Iterable[tuple[Line, float]], least: float = 0) -> list[Line]:
        """The findings or decisions that score at least so much. They fade only slowly."""
        worth = {
            line: score / (1 + (self.cut - line.heading.position) / _LASTING_HALF_AGE)
            for line, score in scored
            if score >= least
        }
        return _best_first(worth)

    def _interests(self) -> dict[str, float]:
        """A weight up to 1 for each name that the agent uses, and each rare word of the moment."""
        uses: dict[str, float] = defaultdict(float)
        for event in (*self.evicted, *self.kept):
            for name in event.names_written:
                uses[name] += 0 if name.isdigit() else self._recency(event)
        written = (line for event in self.kept for line in event.written)
        [words] = words_of([" ".join([*lines_of(self.question), *written])])
        results = (call.vocabulary & words for call in self._calls())
        by_word = {w: _WORD_WEIGHT / n for w, n in Counter(chain.from_iterable(results)).items()}
        return by_word | {name: use / (1 + use) for name, use in uses.items()}

    def _calls(self) -> Iterator[Event]:
        return (event for event in self.evicted if event.heading.tool)

    def _recency(self, event: Event) -> float:
        return 1 / (1 + max(self.cut - event.heading.position, 0) / _IN_PLAY_HALF_AGE)


def _best_first(worth: Mapping[T, float]) -> list[T]:
    return sorted(worth, key=worth.__getitem__, reverse=True)


def _without_series(names: Collection[str]) -> Iterable[str]:
    """A result's names, less its numbers if it has too many for any one to stand out."""
    others = list(filterfalse(str.isdigit, names))
    return others if len(names) - len(others) > _MOST_NUMBERS else names


def _matches(call: Event, interests: Mapping[str, float]) -> dict[int, float]:
    """The interest in each line of a result. That of a term is shared by the lines that have it."""
    shares: dict[int, list[float]] = defaultdict(list)
    names, counts = interests.keys() & call.names_returned, call.telling_words
    if wanted := (interests.keys() & counts.keys()) - names:
        for index, words in enumerate(call.words):
            if found := wanted.intersection(words):
                shares[index] = [interests[word] / counts[word] for word in found]
    for name in names:
        for index in (indexes := call.lines_naming(name)):
            shares[index].append(interests[name] / len(indexes))
    return {index: fsum(parts) for index, parts in shares.items()}


def _line_weights(call: Event, interests: Mapping[str, float]) -> dict[int, float]:
    """Weights by `order` for the lines that were sent, are of a short result or are of interest."""
    weights: dict[int, float] = defaultdict(float)
    for order, text in enumerate(call.sent, -len(call.sent)):
        if _size(text) >= _SHORTEST_LINE:
            weights[order] = _SENT
    for index, match in _matches(call, interests).items():
        if _size(call.lines[index]) >= _SHORTEST_LINE:
            weights[index] = _SAID * match / (1 + match)
    if returned := range(len(call.lines)):  # The end of a result tends to hold its outcome.
        outcome = max(returned[-3:], key=lambda index: call.unusual.get(index, 0))
        weights[outcome] += _SENT * call.unusual.get(outcome, 0)
    if len(returned) <= _SHORT_RESULT:
        for index in returned:
            weights[index] += 1 / len(returned)
    return weights


def _size(text: str) -> int:
    """UTF-8 bytes, which follow tokens in any script more closely than characters do."""
    return len(text.encode(errors="replace"))
