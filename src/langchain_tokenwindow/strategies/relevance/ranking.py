"""How likely each old message is to be needed: a weighted sum of signals, read as log-odds."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from langchain_tokenwindow.strategies.base import QUOTE_TOKENS, Past

from . import cues
from .bm25 import Flags, Floats, Match, best_first
from .corpus import Corpus
from .dates import counting_phrases, named_periods, nearness
from .postings import Rows
from .query import Query
from .terms import terms

T = TypeVar("T", bound=np.generic)
Signals = dict[str, Floats | Flags]

WEIGHTS = {
    "match": 3.0,  # It has the question's words.
    "meaning": 3.0,  # Its embedding is near the question's.
    "date": 3.0,  # It is from the days that the question names.
    "speaker": 1.0,  # It is by the one whom the question is about.
    "topic": 1.75,  # The messages around it have the question's words.
    "session": 2.25,  # A message of the same session matches.
    "opening": 2.25,  # It opens such a session, which is when people give their news.
    "exchange": 0.75,  # It answers a match, or is what a match answers.
    "link": 1.75,  # It shares rare words with the best matches.
    "latest": 0.5,  # It is its speaker's last word on the subject, and may overrule the rest.
    "novelty": 2.25,  # It brought something new.
    "personal": 1.0,  # Its speaker tells of themselves.
    "standing": 1.25,  # It states a lasting rule or taste of the user's.
    "brevity": 1.5,  # It leaves room for others.
}
CANDIDATES = 1024

_SESSION_GAP = 30 * 60  # The seconds of silence that end a session.
_ONE_SUBJECT = 24  # A session of more messages has probably left the subject that it opened with.
_NEARBY = (1 - np.abs(np.arange(-5, 6)) / 6).astype(np.float32)
_NEARBY_TERMS = 16
_SEEDS, _SEED_TERMS, _SEED_CHARACTERS, _MOST_LINKED = 3, 12, 2000, 1000
_ASIDE_WEIGHT = 0.3  # Of the words that say who or when: a message seldom has those itself.
# The least of each signal that gives a message any bearing on the question.
_BEARING = {"match": 0.08, "meaning": 0.4, "link": 0.2}
_GOOD_MATCH, _NEAR_BEST, _NEAR_DATE = 0.25, 0.75, 0.3
# Below these, even the best is weak, so it is not scaled up to 1.
_CLEAR_SIMILARITY, _CLEAR_LINK = 0.35, 2.0


@dataclass(frozen=True)
class Ranking:
    """The result of ranking.

    Attributes:
        order: The rows that are worth quoting, best first.
        scores: A score for each row.
        weights: The terms by which to choose a passage.
        coverage: How much of `weights` each row has, if it could hold the answer.
    """

    order: Rows
    scores: NDArray[np.floating]
    weights: dict[str, float]
    coverage: Floats


def rank(past: Past, corpus: Corpus, query: Query, similarity: Floats | None) -> Ranking:
    """Rank the messages by their worth for the tokens that they take."""
    facts = corpus.index.facts
    named, names = _named_speakers(corpus, query)
    dated, phrases = _named_days(past, facts["time"], query)
    asides = query.terms.keys() & terms(" ".join([*names, *phrases]))
    asked = query.terms | {term: query.terms[term] * _ASIDE_WEIGHT for term in asides}
    match = corpus.index.words.match(asked)
    signals = _subject_signals(corpus, query, match, similarity) | {
        "date": dated,
        "speaker": (2 * named - 1) * named.any() + (2 * facts["by_user"] - 1) * query.about,
        "novelty": facts["novelty"],
        "personal": facts["personal"],
        "standing": facts["standing"],
        "brevity": -np.log(np.minimum(facts["tokens"], past.allowance) + QUOTE_TOKENS),
    }
    worth = weigh(signals)
    bearing = _bearing(corpus, signals, named > 0)
    order = best_first(worth, bearing, CANDIDATES)
    scores = np.exp(np.minimum(worth - worth[order[0]], 0)) if len(order) else worth
    # Asked for what the assistant said, the user's request for it is no substitute.
    answers = bearing & ~(facts["by_user"] & (query.about < 0))
    return Ranking(order, scores, match.weights, match.coverage() * answers)


def weigh(signals: Signals) -> Floats:
    """Each message's weighted sum."""
    worth = np.zeros(len(signals["match"]), np.float32)
    for name, signal in signals.items():
        worth += np.float32(WEIGHTS[name]) * signal
    return worth


def _bearing(corpus: Corpus, signals: Signals, named: Flags) -> Flags:
    """The rows that have any bearing on the question, without those that a later one repeats."""
    facts = corpus.index.facts
    alike = np.any([signals[name] >= least for name, least in _BEARING.items()], axis=0)
    good = (signals["match"] >= _GOOD_MATCH) | (signals["meaning"] >= _BEARING["meaning"])
    beside = _shift(good, 1) | _shift(good, 2) | _shift(good, -1) | _shift(good, -2)
    # What users say of themselves can bear on any request, with no word in common.
    personal = facts["standing"] | facts["by_user"] & (facts["personal"] > 0)
    bearing = (
        alike | beside | personal | named | (signals["date"] >= _NEAR_DATE)
    ) & corpus.quotable

    # A bare "yes" beside a match means something new each time. So does a thing that was said on
    # each of the days that the question names.
    digests, in_period = facts["digest"].copy(), signals["date"] == 1
    digests[in_period] += (facts["time"][in_period] // 86_400).astype(np.int64).view(np.uint64)
    kept: Flags = bearing & ~_repeats(digests, bearing & (alike | ~beside))
    return kept


def _subject_signals(
    corpus: Corpus, query: Query, found: Match, similarity: Floats | None
) -> Signals:
    """The signals that follow from which messages are about the question's subject."""
    by_user, asks = corpus.index.facts["by_user"], corpus.index.facts["asks"]
    match = _scaled(found.scores * corpus.quotable)
    meaning = np.zeros_like(match) if similarity is None else _scaled(similarity, _CLEAR_SIMILARITY)
    direct = match if similarity is None else (match + meaning) / 2

    opens = np.abs(np.diff(corpus.index.facts["time"], prepend=-np.inf)) > _SESSION_GAP
    opens[[start for start in corpus.starts if start < len(opens)]] = True
    starts = np.flatnonzero(opens)
    sizes = np.diff(starts, append=len(opens))
    best, opening = np.maximum.reduceat(direct, starts), np.zeros_like(direct)
    opening[starts] = best * np.minimum(_ONE_SUBJECT / sizes, 1)
    near_best = direct > _NEAR_BEST * direct.max()
    return {
        "match": match,
        "meaning": meaning,
        "topic": _scaled(_nearby(found)),
        "session": np.repeat(best, sizes),
        "opening": opening,
        "exchange": np.maximum(_shift(direct * asks, 1), _shift(direct, -1) * by_user),
        "link": _links(corpus, query, direct),
        "latest": _last(near_best & by_user) | _last(near_best & ~by_user),
    }


def _named_speakers(corpus: Corpus, query: Query) -> tuple[Floats, list[str]]:
    """How fully the question names each row's speaker, and the words that it does so with."""
    hits = corpus.index.words.find(query.speakers)
    named = np.bincount(hits.row, minlength=len(corpus.index)).astype(np.float32)
    names = (query.speakers[at] for at in np.flatnonzero(np.bincount(hits.term)))
    return _scaled(named), [name.removeprefix(cues.SPEAKER) for name in names]


def _named_days(past: Past, times: NDArray[np.float64], query: Query) -> tuple[Floats, list[str]]:
    """How near each row is to the days that the question names, and phrases like "3 days ago"."""
    today = past.now.astimezone(past.timezone).date()
    if np.isnan(times).all() or not (periods := named_periods(query.text, today)):
        return np.zeros(len(times), np.float32), []
    return nearness(times, periods, past.timezone), counting_phrases(query.text)


def _nearby(match: Match) -> Floats:
    """The weight of the terms that each message has, together with the messages around it."""
    scores, reach = np.zeros_like(match.scores), len(_NEARBY) // 2
    among = np.flatnonzero(match.hits.term < _NEARBY_TERMS)
    found, rows = match.hits.term[among], match.hits.row[among]
    for term, weight in enumerate(list(match.weights.values())[:_NEARBY_TERMS]):
        present = np.zeros_like(scores)
        present[rows[found == term]] = 1
        density = np.convolve(present, _NEARBY)[reach:-reach]
        density /= density + 0.5
        scores += np.multiply(density, weight, out=density)
    return scores


def _links(corpus: Corpus, query: Query, direct: Floats) -> Floats:
    """A second hop: from "my sister is Noor" to "Noor lives in Leeds"."""
    links, facts = np.zeros_like(direct), corpus.index.facts
    seeds = (direct >= _GOOD_MATCH) & corpus.quotable
    seeds &= ~_repeats(facts["digest"], seeds)
    for seed in best_first(direct / (facts["tokens"] + 4) ** 0.2, seeds, _SEEDS).tolist():
        found = terms(corpus.text(seed)[:_SEED_CHARACTERS])
        fresh = {term: 1.0 for term in found if term not in query.terms}
        shared = corpus.index.words.match(
            fresh, _SEED_TERMS, found_in=range(2, _MOST_LINKED)
        ).scores
        shared[seed] = 0
        links = np.maximum(links, direct[seed] * _scaled(shared, _CLEAR_LINK))
    return links


def _repeats(digests: NDArray[np.uint64], among: Flags) -> Flags:
    """The flagged rows that a later flagged row repeats."""
    rows = np.flatnonzero(among)
    order = np.argsort(digests[rows])
    ordered = digests[rows[order]]
    repeats = among.copy()
    if len(rows):
        groups = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
        repeats[np.maximum.reduceat(rows[order], groups)] = False
    return repeats


def _scaled(values: Floats, least: float = 1e-9) -> Floats:
    """As shares of the highest, or of `least` if none reaches it."""
    return values / np.float32(max(values.max(), least))


def _last(flags: Flags) -> Flags:
    last = np.zeros_like(flags)
    last[np.flatnonzero(flags)[-1:]] = True
    return last


def _shift(values: NDArray[T], by: int) -> NDArray[T]:
    """Give each message the value of the one that is `by` places before it."""
    shifted = np.zeros_like(values)
    if by > 0:
        shifted[by:] = values[:-by]
    else:
        shifted[:by] = values[-by:]
    return shifted
