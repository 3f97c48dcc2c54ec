"""One turn's recall, from the question to the quotes."""

import logging
import math
import reprlib
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.cache import size_of
from langchain_tokenwindow.strategies.base import Past, Recall

from .bm25 import Floats, best_first
from .corpus import Corpus
from .embedder import Embedder
from .index import digest
from .owner import Owner
from .packing import Packer
from .query import Query
from .ranking import CANDIDATES, Ranking, rank
from .sources import ChangedError, Evicted, Stored
from .vectors import Vectors, similarity

if TYPE_CHECKING:
    from .strategy import Relevance, Scorer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Answer:
    """The last answer, with all that it depended on."""

    key: object
    recall: Recall

    @property
    def nbytes(self) -> int:
        quotes = self.recall.quotes
        held = [part for quote in quotes for part in (quote.passage, quote.message) if part]
        return 512 + 200 * len(quotes) + size_of(held)


def select(strategy: "Relevance", past: Past, embedder: Embedder | None) -> Steps[Recall]:
    """The turn's answer, which is worked out once however many tool rounds ask for it."""
    owner = None
    if strategy.scope == "owner" and past.store is not None and past.owner is not None:
        owner = Owner(past.store, past.owner, past.session_id)
    # Quotes from other conversations are kept with the owner, so they go when one is deleted.
    memo, query, size = owner.memo if owner else past.memo(), Query.of(past), Evicted(past).size
    conversation = past.session_id, past.key(size), past.asked_at, list(past.pinned)
    today = past.day(past.now), past.timezone
    key = strategy, conversation, past.allowance, today, digest(repr(query))

    answer: _Answer | None = memo.get("answer")
    try:
        if answer is None or answer.key != key:
            recall = yield from _select(past, owner, query, embedder, strategy.scorer)
            answer = memo["answer"] = _Answer(key, recall)
    finally:
        if owner:
            owner.report_size()
    return answer.recall


def _select(
    past: Past,
    owner: Owner | None,
    query: Query,
    embedder: Embedder | None,
    scorer: "Scorer | None",
) -> Steps[Recall]:
    corpus = Corpus(past, owner)
    if not corpus.quotable.any():
        return Recall()
    near = warning = None
    if embedder and query.text.strip():
        try:
            near, warning = yield from _similarity(past, owner, corpus, query, embedder)
        except Exception as error:
            warning = f"Embedding failed, so messages were recalled by their words alone: {error!r}"
        if warning:
            logger.warning(warning)
    if scorer is None:
        ranking = rank(past, corpus, query, near)
    else:
        ranking = yield from _users_ranking(corpus, query, scorer)
    return Recall(quotes=Packer(past, corpus, ranking).pack(), warning=warning)


def _similarity(
    past: Past, owner: Owner | None, corpus: Corpus, query: Query, embedder: Embedder
) -> Steps[tuple[Floats, str | None]]:
    """How near each row is to the question in meaning, and a warning if some have no vector yet."""
    memo, name = past.memo(), digest(query.text)
    if memo.get("asked", [None])[0] != name:  # A long turn's question is the same at every cut.
        memo["asked"] = name, (yield from embedder.query(query.text)).tobytes()
    asked = np.frombuffer(memo["asked"][1], np.float32)

    tables: list[Vectors] = []
    deadline, waiting = monotonic() + (embedder.timeout or math.inf), 0
    for source in reversed(corpus.sources):
        home: dict[Any, Any] = memo
        key: object = "vectors"
        if owner and isinstance(source, Stored):
            home, key = owner.vectors, (source.listing.session_id, embedder.cache)
        if (vectors := home.get(key)) is None or vectors.dimensions != len(asked):
            vectors = home[key] = Vectors(len(asked))
        tables.append(vectors)
        # An owner's backlog may take hours, so each turn does a part, newest first.
        with suppress(ChangedError):
            while vectors.lacks(source) and (home is memo or monotonic() < deadline):
                yield from vectors.add_batch(source, embedder)
            waiting += vectors.lacks(source)

    pairs = zip(reversed(tables), corpus.sources, strict=True)
    blocks = [block for vectors, source in pairs for block in vectors.blocks(source.size)]
    verb = "is" if waiting == 1 else "are"
    warning = f"{waiting} of the owner's conversations {verb} not embedded yet. Later turns go on."
    return similarity(blocks, asked) * corpus.quotable, warning if waiting else None


def _users_ranking(corpus: Corpus, query: Query, scorer: "Scorer") -> Steps[Ranking]:
    texts: dict[int, str] = {}
    for start, source in zip(corpus.starts, corpus.sources, strict=True):
        with suppress(ChangedError):
            entries = enumerate(source.read(0, source.size), start)
            texts |= {row: text for row, entry in entries if (text := entry.text)}
    scores = np.zeros(len(corpus.columns))
    scores[list(texts)] = yield from bridge.in_thread(_score, scorer, query.text, [*texts.values()])
    order = best_first(scores, (scores > 0) & corpus.quotable, CANDIDATES)
    weights = corpus.columns.words.match(query.terms).weights
    return Ranking(order, scores, weights, np.zeros(len(scores), np.float32))


def _score(scorer: "Scorer", query: str, texts: list[str]) -> Any:
    """Call the user's scorer, and check what it returns."""
    expected = len(texts)
    result = scorer(query, texts)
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
