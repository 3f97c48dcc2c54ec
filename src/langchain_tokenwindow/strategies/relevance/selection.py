"""One turn's recall, from the question to the quotes."""

import logging
import math
import reprlib
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

import numpy as np

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.stores.types import HistoryChangedError
from langchain_tokenwindow.strategies.base import Past, Recall

from .bm25 import Floats, best_first
from .corpus import Corpus
from .embedder import Embedder, decode
from .index import text_hash
from .owner import Owner
from .packing import Packer
from .query import Query
from .ranking import CANDIDATES, Ranking, rank
from .sources import ListingChangedError, Stored
from .vectors import Vectors, similarity

logger = logging.getLogger(__name__)

_Scorer = Callable[[str, list[str]], Any]


def recall(
    past: Past, owner: Owner | None, embedder: Embedder | None, scorer: _Scorer | None
) -> Steps[Recall]:
    """Choose the quotes for one request.

    Args:
        past: What the strategy was given.
        owner: The owner's other conversations, if they are to be recalled from too.
        embedder: Adds similarity of meaning to the ranking.
        scorer: The user's replacement for the ranking.
    """
    corpus, query = Corpus(past, owner), Query.of(past)
    if not corpus.quotable.any():
        return Recall()
    # A turn is ranked once, however many tool rounds it has. Its quotes are read in each round,
    # since one may have been withheld meanwhile.
    messages = corpus.columns.key, past.asked_at, set(past.pinned)
    options = embedder and embedder.cache, scorer, past.allowance
    key = messages, options, past.day(past.now), past.timezone, text_hash(repr(query))
    ranking: Ranking | None = corpus.memo.get("ranking")
    if ranking is None or ranking.key != key:
        near, warning = yield from _meaning(past, corpus, query, embedder)
        if scorer:
            ranking = yield from _users_ranking(past, corpus, query, scorer)
        else:
            ranking = rank(past, corpus, query, near)
        ranking = corpus.memo["ranking"] = replace(ranking, key=key, warning=warning)
        if warning:
            logger.warning(warning)
    return Recall(quotes=Packer(past, corpus, ranking).pack(), warning=ranking.warning)


def _meaning(
    past: Past, corpus: Corpus, query: Query, embedder: Embedder | None
) -> Steps[tuple[Floats | None, str | None]]:
    """How near each row is to the question in meaning, if that can be had, and any warning."""
    if not (embedder and query.text.strip()):
        return None, None
    try:
        return (yield from _similarity(past, corpus, query, embedder))
    except HistoryChangedError:
        raise
    except Exception as error:
        past.check()  # It may be this that raised, for a change of owner.
        return None, f"Embedding failed, so messages were recalled by words alone: {error!r}"


def _similarity(
    past: Past, corpus: Corpus, query: Query, embedder: Embedder
) -> Steps[tuple[Floats, str | None]]:
    """Embed what has no vector yet, and compare. It warns if some had to wait."""
    memo, name = past.memo(), text_hash(query.text)
    if memo.get("asked", [None])[0] != name:  # A long turn's question is the same at every cut.
        memo["asked"] = name, (yield from embedder.query(query.text))
    asked = decode(memo["asked"][1])

    blocks: list[Floats] = []
    deadline, waiting = monotonic() + (embedder.timeout or math.inf), 0
    for source in reversed(corpus.sources):
        home: dict[Any, Any] = memo
        key: object = "vectors"
        if corpus.owner and isinstance(source, Stored):
            home, key = corpus.owner.known.vectors, (source.listing.session_id, embedder.cache)
        if (vectors := home.get(key)) is None or vectors.dimensions != len(asked):
            vectors = home[key] = Vectors(len(asked))
        # An owner's backlog may take hours, so each turn does a part, newest first.
        with suppress(ListingChangedError):
            while vectors.size < source.size and (home is memo or monotonic() < deadline):
                yield from vectors.add_batch(source, embedder)
            waiting += vectors.size < source.size
        blocks[:0] = vectors.blocks(source.size)
    warning = f"Not embedded yet: {waiting} of the owner's conversations. Later turns go on."
    return similarity(blocks, asked) * corpus.quotable, warning if waiting else None


def _users_ranking(past: Past, corpus: Corpus, query: Query, scorer: _Scorer) -> Steps[Ranking]:
    texts: dict[int, str] = {}
    for start, source in zip(corpus.starts, corpus.sources, strict=True):
        with suppress(ListingChangedError):
            entries = enumerate(source.read(0, source.size), start)
            texts |= {row: text for row, entry in entries if (text := entry.text)}
    past.check()  # A scorer may be a hosted reranker.
    scores = np.zeros(len(corpus.columns))
    scores[list(texts)] = yield from bridge.in_thread(_score, scorer, query.text, [*texts.values()])
    order = best_first(scores, (scores > 0) & corpus.quotable, CANDIDATES)
    weights = corpus.columns.words.match(query.terms).weights
    return Ranking(order, len(order), scores, weights, np.zeros(len(scores), np.float32), {})


def _score(scorer: _Scorer, query: str, texts: list[str]) -> Any:
    """Call the user's scorer, and check what it returns."""
    result = scorer(query, texts)
    with suppress(TypeError, ValueError):
        scores = np.array([float(score) for score in result])
        is_ordered = not isinstance(result, Mapping | Set | str)
        if is_ordered and len(scores) == len(texts) and np.isfinite(scores).all():
            return scores
    raise ValueError(
        f"scorer(query, texts) must return one number for each of the {len(texts)} texts, finite "
        f"and in order, but it returned {reprlib.repr(result)}."
    )
