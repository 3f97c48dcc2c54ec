"""How likely each old message is to be needed: a weighted sum of signals, read as log-odds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from langchain_tokenwindow.strategies.base import QUOTE_TOKENS

from .index import Flags, Floats, Positions, View
from .matching import Matcher, around
from .query import Query
from .terms import terms

T = TypeVar("T", bound=np.generic)

WEIGHTS = {
    "match": 3.0,  # It has the question's words.
    "meaning": 2.5,  # Its embedding is near the question's.
    "topic": 3.0,  # The messages around it have the question's words.
    "exchange": 1.5,  # It answers a match, or is what a match answers.
    "link": 2.5,  # It shares rare words with the best matches.
    "latest": 2.0,  # It is its speaker's last word on the subject, and may overrule the rest.
    "speaker": 1.0,  # It is by the one whom the question is about.
    "novelty": 2.0,  # It brought something new.
    "personal": 0.75,  # Its speaker tells of themselves.
    "standing": 1.5,  # It states a lasting rule or taste of the user's.
    "brevity": 1.5,  # It leaves room for others.
}

_SEEDS, _SEED_TERMS, _SEED_CHARACTERS = 3, 12, 2000
# The least of each signal that gives a message any bearing on the question.
_SOME_MATCH, _SOME_LINK, _SOME_MEANING, _GOOD_MATCH = 0.08, 0.2, 0.4, 0.25
# Below these, even the best is weak, so it is not scaled up to 1.
_CLEAR_SIMILARITY, _CLEAR_LINK = 0.35, 2.0
_NEAR_BEST = 0.75


@dataclass(frozen=True)
class Ranking:
    order: Positions
    """The messages with any bearing, best first."""
    scores: NDArray[np.floating]
    weights: dict[str, float]
    """The terms by which to choose a passage."""
    coverage: Floats
    """How much of `weights` each message has, if it could hold the answer."""
    confidence: float = 1
    """The share of the allowance that is worth spending."""


def rank(
    view: View, query: Query, read: Callable[[int], str], similarity: Floats | None, allowance: int
) -> Ranking:
    """Rank by worth for the tokens. `read` gives the text at a position."""
    matcher = Matcher(view)
    weights = matcher.rarest(query.terms)
    match = _fair_to_speakers(matcher.bm25(weights), view.by_user)
    meaning = np.zeros_like(match) if similarity is None else _scaled(similarity, _CLEAR_SIMILARITY)
    direct = match if similarity is None else (match + meaning) / 2
    link = _links(matcher, view, query, direct, read)
    near_best = direct > _NEAR_BEST * direct.max()
    signals = {
        "match": match,
        "meaning": meaning,
        "topic": (2 * _scaled(matcher.nearby(weights)) + _scaled(around(direct**2))) / 3,
        "exchange": np.maximum(_shift(direct * view.asks, 1), _shift(direct, -1) * view.by_user),
        "link": link,
        "latest": _last(near_best & view.by_user) | _last(near_best & ~view.by_user),
        "speaker": np.where(view.by_user, np.float32(query.about), np.float32(-query.about)),
        "novelty": view.novelty,
        "personal": view.personal,
        "standing": view.standing,
        "brevity": -np.log(np.minimum(view.tokens, allowance) + QUOTE_TOKENS),
    }
    worth = np.zeros_like(match)
    for name, signal in signals.items():
        worth += np.float32(WEIGHTS[name]) * signal

    good = (match >= _GOOD_MATCH) | (meaning >= _SOME_MEANING)
    alike = good | (match >= _SOME_MATCH) | (link >= _SOME_LINK)
    if not query.terms and query.about > 0:
        alike |= view.by_user & (view.personal > 0)
    beside = _shift(good, 1) | _shift(good, 2) | _shift(good, -1) | _shift(good, -2)
    # A bare "yes" means something new each time. Any other repeat is quoted once, at its latest.
    bearing = np.where(alike, ~view.repeated, beside) & (view.tokens > 0)
    order = best_first(worth, bearing)
    scores = np.exp(worth - worth[order[0]]) if len(order) else worth
    # Something always comes top, even for a new subject that shares one stray word with the past.
    familiarity = max(matcher.familiarity(query.terms), float(meaning.max()), query.personal)
    # Asked for what the assistant said, the user's request for it is no substitute.
    answers = bearing & ~view.by_user if query.about < 0 else bearing
    return Ranking(order, scores, weights, matcher.coverage(weights) * answers, familiarity**3)


def best_first(values: NDArray[np.floating], among: Flags, limit: int = 1024) -> Positions:
    """The positions of the highest values. Of equals, the newer comes first."""
    positions = np.flatnonzero(among)[::-1]
    if len(positions) > limit:
        found = values[positions]
        positions = positions[found >= np.partition(found, -limit)[-limit]]
    return positions[np.argsort(-values[positions], kind="stable")[:limit]]


def _fair_to_speakers(scores: Floats, by_user: Flags) -> Floats:
    """Meet halfway with the speaker's own best, or wordy replies drown out what the user said."""
    own = _scaled(scores * by_user) + _scaled(scores * ~by_user)
    return np.sqrt(_scaled(scores) * own)


def _links(
    matcher: Matcher, view: View, query: Query, direct: Floats, read: Callable[[int], str]
) -> Floats:
    """A second hop: from "my sister is Noor" to "Noor lives in Leeds"."""
    links = np.zeros_like(direct)
    seeds = (direct >= _GOOD_MATCH) & ~view.repeated
    for seed in best_first(direct / (view.tokens + 4) ** 0.2, seeds, _SEEDS).tolist():
        fresh = {
            term: 1.0 for term in terms(read(seed)[:_SEED_CHARACTERS]) if term not in query.terms
        }
        shared = matcher.bm25(matcher.rarest(fresh, _SEED_TERMS, least=2))
        shared[seed] = 0
        links = np.maximum(links, direct[seed] * _scaled(shared, _CLEAR_LINK))
    return links


def _scaled(values: Floats, least: float = 1e-9) -> Floats:
    """As shares of the highest, or of `least` if none reaches it."""
    return values / np.float32(max(values.max(), least))


def _last(flags: Flags) -> Flags:
    last = np.zeros_like(flags)
    last[np.flatnonzero(flags)[-1:]] = True
    return last


def _shift(values: NDArray[T], by: int) -> NDArray[T]:
    """Give each message the value of the one that is `by` places before it."""
    shifted = np.roll(values, by)
    shifted[slice(by) if by > 0 else slice(by, None)] = 0
    return shifted
