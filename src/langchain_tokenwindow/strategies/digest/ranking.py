"""Which lines and names the agent is likeliest to need again. Each list has the best first."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from langchain_tokenwindow.strategies.digest.events import Event, Line
from langchain_tokenwindow.strategies.digest.layout import Name
from langchain_tokenwindow.strategies.digest.text import lines_of, names_in
from langchain_tokenwindow.strategies.digest.unusual import words_in

# The ages, in messages, at which weight has halved. A finding stays true; a line in play does not.
_IN_PLAY_HALF_AGE, _LASTING_HALF_AGE = 12, 1024
# An agent repeats what it has itself written far more often than what it has only read.
_WEIGHTS = {"sent": 4.0, "said": 2.0, "returned": 1.0}
_WORD_WEIGHT = 0.3  # Of a plain word that the agent or the user used, beside a name.
_LEAST_NAME_WEIGHT, _LEAST_LINE_WEIGHT = 0.02, 0.1  # Below these, tokens are better left unspent.
_SHORT_RESULT = 8  # Lines. Each line of such a result is likely to be the answer.
_MOST_NUMBERS = 20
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

    def names(self) -> list[Name]:
        """The names that are not in view, by how often and how lately they came up."""
        weights: dict[str, float] = defaultdict(float)
        seen_at: dict[str, int] = {}
        for event in (*self.evicted, *self.kept):
            for source, names in event.names.items():
                weight = self._recency(event) * _WEIGHTS[source]
                if source == "returned":  # One of a long listing is unlikely to be the one.
                    weight /= len(names) ** 0.5 or 1
                for name in _without_series(names) if source == "returned" else names:
                    weights[name] += weight
                    seen_at[name] = event.heading.position
        asked = {name for line in lines_of(self.question) for name in names_in(line)}
        worth = {
            Name(name, seen_at[name]): weight / (len(name) + 8)
            for name, weight in weights.items()
            if weight >= _LEAST_NAME_WEIGHT and seen_at[name] < self.cut and name not in asked
        }
        return sorted(worth, key=worth.__getitem__, reverse=True)

    def lines(self) -> list[Line]:
        """The latest copy of each line that is in play and is not in view."""
        interests = self._interests()
        weights: dict[str, float] = defaultdict(float)
        latest: dict[str, Line] = {}
        for event in self.evicted:
            recency, own = self._recency(event), _line_weights(event, interests)
            for line, bare, _ in event.contents:
                if line in own:
                    weights[bare] += recency * own[line]
                    latest[bare] = line
        in_view = {content.bare for event in self.kept for content in event.contents}
        worth = {
            latest[bare]: weight / (_size(bare) + 20) ** 0.5
            for bare, weight in weights.items()
            if weight >= _LEAST_LINE_WEIGHT and bare not in in_view
        }
        return sorted(worth, key=worth.__getitem__, reverse=True)

    def lasting(self, scored: Iterable[tuple[Line, float]], least: float) -> list[Line]:
        """The findings or decisions that score at least so much. They fade only slowly."""
        worth = {
            line: score / (1 + (self.cut - line.heading.position) / _LASTING_HALF_AGE)
            for line, score in scored
            if score >= least
        }
        return sorted(worth, key=worth.__getitem__, reverse=True)

    def _interests(self) -> dict[str, float]:
        """A weight up to 1 for each name that the agent uses, and each rare word of the moment."""
        uses: dict[str, float] = defaultdict(float)
        for event in (*self.evicted, *self.kept):
            for name in {**event.names.get("said", {}), **event.names.get("sent", {})}:
                uses[name] += 0 if name.isdigit() else self._recency(event)
        own = (line.text for e in self.kept for line in e.lines if line.source != "returned")
        words = words_in(" ".join([*lines_of(self.question), *own]))
        results = (event.vocabulary & words for event in self.evicted if event.heading.tool)
        by_word = {w: _WORD_WEIGHT / n for w, n in Counter(chain.from_iterable(results)).items()}
        return by_word | {name: use / (1 + use) for name, use in uses.items()}

    def _recency(self, event: Event) -> float:
        return 1 / (1 + max(self.cut - event.heading.position, 0) / _IN_PLAY_HALF_AGE)


def _without_series(names: Collection[str]) -> Iterable[str]:
    """A result's names, less its numbers if it has too many for any one to stand out."""
    others = [name for name in names if not name.isdigit()]
    return others if len(names) - len(others) > _MOST_NUMBERS else names


def _line_weights(event: Event, interests: Mapping[str, float]) -> dict[Line, float]:
    """The lines that were sent, those of a short result, and those with a term of interest."""
    matches: dict[Line, float] = defaultdict(float)
    for term in sorted(interests.keys() & event.lines_with.keys()):
        for line in (lines := event.lines_with[term]):
            matches[line] += interests[term] / len(lines)
    weights = {line: _WEIGHTS["said"] * m / (1 + m) for line, m in matches.items()}
    weights |= {line: _WEIGHTS["sent"] for line in event.lines if line.source == "sent"}
    weights = {line: w for line, w in weights.items() if _size(line.text) >= _SHORTEST_LINE}
    returned = [line for line in event.lines if line.source == "returned"]
    if returned:  # The end of a result tends to hold its outcome.
        outcome = max(returned[-3:], key=lambda line: event.unusual.get(line, 0))
        weights[outcome] = weights.get(outcome, 0) + _WEIGHTS["sent"] * event.unusual.get(
            outcome, 0
        )
    if len(returned) <= _SHORT_RESULT:
        weights |= {line: weights.get(line, 0) + 1 / len(returned) for line in returned}
    return weights


def _size(text: str) -> int:
    """UTF-8 bytes, which follow tokens in any script more closely than characters do."""
    return len(text.encode(errors="replace"))
