"""How likely each old message is to be needed: a weighted sum of signals, read as log-odds."""

from dataclasses import dataclass
from itertools import compress
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from langchain_tokenwindow.strategies.base import QUOTE_TOKENS, Past

from . import cues
from .bm25 import Flags, Floats, Match, best_first
from .columns import Columns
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
"""The most messages that are ranked in order."""

_ONE_SUBJECT = 24  # A session of more messages has probably left the subject that it opened with.
_NEARBY_MESSAGES, _NEARBY_TERMS = 5, 16  # How far a topic reaches, and by how many terms.
# Links go from a few best matches, by the rarest terms of their opening text that few others have.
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
    columns = corpus.columns
    named, names = _named_speakers(columns, query)
    dated, phrases = _named_days(past, columns.time, query)
    asides = query.terms.keys() & terms(" ".join([*names, *phrases]))
    asked = query.terms | {term: query.terms[term] * _ASIDE_WEIGHT for term in asides}
    match = columns.words.match(asked)
    asked_about = np.where(columns.by_user, np.float32(query.about), np.float32(-query.about))
    signals: Signals = {
        **_subject_signals(corpus, query, match, similarity),
        "date": dated,
        "speaker": (2 * named - 1) * named.any() + asked_about,
        "novelty": columns.novelty,
        "personal": columns.personal,
        "standing": columns.standing,
        "brevity": -np.log(np.minimum(columns.tokens, past.allowance) + QUOTE_TOKENS),
    }
    worth = weigh(signals)
    bearing = _bearing(corpus, signals, named > 0)
    order = best_first(worth, bearing, CANDIDATES)
    scores = np.exp(np.minimum(worth - worth[order[0]], 0)) if len(order) else worth
    # Asked for what the assistant said, the user's request for it is no substitute.
    answers = bearing & ~(columns.by_user & (query.about < 0))
    return Ranking(order, scores, match.weights, match.coverage() * answers)


def weigh(signals: Signals) -> Floats:
    """Each message's weighted sum."""
    worth = np.zeros(len(signals["match"]), np.float32)
    for name, signal in signals.items():
        worth += np.float32(WEIGHTS[name]) * signal
    return worth


def _bearing(corpus: Corpus, signals: Signals, named: Flags) -> Flags:
    """The rows that have any bearing on the question, without those that a later one repeats."""
    columns = corpus.columns
    alike = np.any([signals[name] >= least for name, least in _BEARING.items()], axis=0)
    good = (signals["match"] >= _GOOD_MATCH) | (signals["meaning"] >= _BEARING["meaning"])
    beside = _shift(good, 1) | _shift(good, 2) | _shift(good, -1) | _shift(good, -2)
    # What users say of themselves can bear on any request, with no word in common.
    personal = columns.standing | columns.by_user & (columns.personal > 0)
    bearing: Flags = (
        alike | beside | personal | named | (signals["date"] >= _NEAR_DATE)
    ) & corpus.quotable

    # A bare "yes" beside a match means something new each time. So does a thing that was said on
    # each of the days that the question names.
    rows = np.flatnonzero(bearing & (alike | ~beside) & columns.repeated)
    days = np.where(signals["date"][rows] == 1, columns.time[rows] // 86_400, 0)
    bearing[_superseded(rows, columns.digest[rows] + days.astype(np.int64).view(np.uint64))] = False
    return bearing


def _subject_signals(
    corpus: Corpus, query: Query, found: Match, similarity: Floats | None
) -> Signals:
    """The signals that follow from which messages are about the question's subject."""
    by_user, asks = corpus.columns.by_user, corpus.columns.asks
    match = _scaled(found.scores * corpus.quotable)
    meaning = np.zeros_like(match) if similarity is None else _scaled(similarity, _CLEAR_SIMILARITY)
    direct = match if similarity is None else (match + meaning) / 2

    starts, sizes = corpus.columns.sessions, corpus.columns.session_sizes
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


def _named_speakers(columns: Columns, query: Query) -> tuple[Floats, list[str]]:
    """How fully the question names each row's speaker, and the words that it does so with."""
    named, names = np.zeros(len(columns), np.float32), list[str]()
    for hits in columns.words.find(query.speakers):
        np.add.at(named, hits.rows, np.float32(1))
        names += compress(query.speakers, hits.sizes.tolist())
    return _scaled(named), [name.removeprefix(cues.SPEAKER) for name in names]


def _named_days(past: Past, times: NDArray[np.float64], query: Query) -> tuple[Floats, list[str]]:
    """How near each row is to the days that the question names, and phrases like "3 days ago"."""
    today = past.now.astimezone(past.timezone).date()
    if np.isnan(times).all() or not (periods := named_periods(query.text, today)):
        return np.zeros(len(times), np.float32), []
    return nearness(times, periods, past.timezone), counting_phrases(query.text)


def _nearby(match: Match) -> Floats:
    """The weight of the terms that each message has, together with the messages around it."""
    weights, size = list(match.weights.values())[:_NEARBY_TERMS], len(match.scores)
    present = np.zeros((len(weights), size + 2 * _NEARBY_MESSAGES), np.uint8)
    for hits in match.hits:
        for flags, rows in zip(present[:, _NEARBY_MESSAGES:], hits.by_term(), strict=False):
            flags[rows] = 1
    # Summing twice counts a message 6 times for itself, 5 times for the next, and so on down to 1.
    run = _NEARBY_MESSAGES + 1
    counts = _running_sums(_running_sums(present, run), run)
    scores = np.zeros(size, np.float32)
    for weight, row in zip(weights, counts, strict=True):
        density = row.astype(np.float32)
        scores += weight * density / (density + run / 2)
    return scores


def _running_sums(values: NDArray[np.uint8], run: int) -> NDArray[np.uint8]:
    """The sum of each `run` neighbours in each row. It is several times as quick as `convolve`."""
    size = values.shape[1] - run + 1
    sums = values[:, :size].copy()
    for start in range(1, run):
        sums += values[:, start : start + size]
    return sums


def _links(corpus: Corpus, query: Query, direct: Floats) -> Floats:
    """A second hop: from "my sister is Noor" to "Noor lives in Leeds"."""
    links, columns = np.zeros_like(direct), corpus.columns
    seeds = (direct >= _GOOD_MATCH) & corpus.quotable
    rows = np.flatnonzero(seeds & columns.repeated)
    seeds[_superseded(rows, columns.digest[rows])] = False
    # Of two matches that are about as good, the shorter has fewer words to lead astray.
    for seed in best_first(direct / (columns.tokens + 4) ** 0.2, seeds, _SEEDS).tolist():
        found = terms(corpus.text(seed)[:_SEED_CHARACTERS])
        fresh = {term: 1.0 for term in found if term not in query.terms}
        shared = columns.words.match(fresh, _SEED_TERMS, found_in=range(2, _MOST_LINKED)).scores
        shared[seed] = 0
        links = np.maximum(links, direct[seed] * _scaled(shared, _CLEAR_LINK))
    return links


def _superseded(rows: Rows, digests: NDArray[np.uint64]) -> Rows:
    """Of some ascending rows, each with a digest, those that a later one repeats."""
    order = np.argsort(digests, kind="stable")
    earlier: Rows = rows[order[:-1][np.diff(digests[order]) == 0]]
    return earlier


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
