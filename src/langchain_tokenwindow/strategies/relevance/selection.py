"""One turn's recall, from the question to the quotes."""

import logging
import reprlib
from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from langchain_tokenwindow.strategies.base import Past, Recall

from .embedder import Embedder
from .index import Floats, Index, View, digest, quotable_text
from .matching import Matcher
from .packing import Packer
from .query import Query
from .ranking import Ranking, best_first, rank
from .vectors import Vectors

if TYPE_CHECKING:
    from .strategy import Scorer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Answer:
    key: object
    recall: Recall

    @property
    def nbytes(self) -> int:
        return 512 + sum(200 + 2 * len(quote.passage or "") for quote in self.recall.quotes)


def select(past: Past, embedder: Embedder | None, scorer: "Scorer | None") -> Recall:
    """The turn's answer, which is worked out once however many tool rounds ask for it."""
    memo, query = past.memo(), Query.of(past)
    turn = len(past.evicted) + len(past.recent)
    key = (turn, past.settled, past.allowance, digest(repr(query)))
    answer: _Answer | None = memo.get("answer")
    if answer is None or answer.key != key:
        answer = memo["answer"] = _Answer(key, _select(past, memo, query, embedder, scorer))
    return answer.recall


def _select(
    past: Past,
    memo: dict[str, Any],
    query: Query,
    embedder: Embedder | None,
    scorer: "Scorer | None",
) -> Recall:
    @cache
    def read(position: int) -> str:
        return quotable_text(past.evicted[position])

    view = memo.setdefault("index", Index()).view(past.evicted, past.settled)
    if not view.tokens.any():
        return Recall()
    similarity = warning = None
    if embedder and query.text.strip():
        try:
            similarity = _similarity(past, memo, view, query, embedder)
        except Exception as error:
            warning = f"Embedding failed, so messages were recalled by their words alone: {error!r}"
            logger.warning(warning)
    if scorer is None:
        ranking = rank(view, query, read, similarity, past.allowance)
    else:
        ranking = _users_ranking(past, view, query, scorer)
    return Recall(quotes=Packer(past, ranking, view.tokens, read).pack(), warning=warning)


def _similarity(
    past: Past, memo: dict[str, Any], view: View, query: Query, embedder: Embedder
) -> Floats:
    asked = embedder.query(query.text)
    vectors: Vectors | None = memo.get("vectors")
    if vectors is None or vectors.dimensions != len(asked):
        vectors = memo["vectors"] = Vectors(len(asked))
    vectors.catch_up(past.evicted, past.settled, embedder)
    return vectors.similarity(asked, view.tokens > 0)


def _users_ranking(past: Past, view: View, query: Query, scorer: "Scorer") -> Ranking:
    texts = [text for text in map(quotable_text, past.evicted[: view.size]) if text]
    scores = np.zeros(view.size)
    scores[view.tokens > 0] = _checked(scorer(query.text, list(texts)), len(texts))
    weights = Matcher(view).rarest(query.terms)
    return Ranking(best_first(scores, scores > 0), scores, weights, np.zeros_like(view.tokens))


def _checked(result: Any, expected: int) -> Any:
    rule = f"scorer(query, texts) must return one number for each of the {expected} texts"
    try:
        scores = np.array([float(score) for score in result])
    except (TypeError, ValueError) as error:
        raise TypeError(f"{rule}, but it returned {reprlib.repr(result)}.") from error
    if len(scores) != expected or isinstance(result, Mapping | Set | str):
        raise ValueError(f"{rule}, in order, but it returned {reprlib.repr(result)}.")
    if not np.isfinite(scores).all():
        raise ValueError(f"{rule}, but it returned {scores[~np.isfinite(scores)][0]} for one.")
    return scores
