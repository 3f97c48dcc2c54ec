"""The public face of relevance. NumPy and the stemmer load only once there is a past to search."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import SupportsFloat

from langchain_core.embeddings import Embeddings

from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.strategies.base import QUOTE_TOKENS, Past, Recall, Strategy

Scorer = Callable[[str, list[str]], Iterable[SupportsFloat]]
"""From the question and the old messages' texts to a score for each. Above 0 means relevant."""

_VECTOR_CACHE_BYTES = 64 * 2**20


@dataclass(frozen=True, eq=False)
class Relevance(Strategy):
    """Quotes the evicted messages that bear on the question.

    Args:
        embeddings: Adds similarity of meaning to the ranking, which otherwise needs no model.
        scorer: Replaces the ranking. `scorer(query, texts)` returns a number for each text. The
            highest are quoted first, and none that scores 0 or less.
        max_tokens: The tokens to hold back for quotes, in place of the default share.
        timeout: The seconds to wait for one call to `embeddings` before going on without it.
    """

    embeddings: Embeddings | None = None
    scorer: Scorer | None = None
    _: KW_ONLY
    max_tokens: int | None = None
    timeout: float | None = 30.0
    _vectors: SizedCache[bytes] = field(
        default_factory=lambda: SizedCache(_VECTOR_CACHE_BYTES), init=False, repr=False
    )

    def __post_init__(self) -> None:
        if self.embeddings is not None and not isinstance(self.embeddings, Embeddings):
            raise TypeError(
                "embeddings must be a LangChain Embeddings object, such as OpenAIEmbeddings(), "
                f"got {self.embeddings!r}."
            )
        if self.scorer is not None:
            if not callable(self.scorer) or inspect.iscoroutinefunction(self.scorer):
                raise TypeError(
                    f"scorer must be a plain function of (query, texts), got {self.scorer!r}. "
                    "For async callers it is run on a worker thread."
                )
            if self.embeddings is not None:
                raise ValueError(
                    "scorer replaces the ranking that embeddings joins: pass only one."
                )
        if self.max_tokens is not None and (
            type(self.max_tokens) is not int or self.max_tokens < 1
        ):
            raise ValueError(f"max_tokens must be a positive integer, got {self.max_tokens!r}.")
        if self.timeout is not None and not (
            isinstance(self.timeout, int | float) and self.timeout > 0
        ):
            raise ValueError(f"timeout must be a positive number or None, got {self.timeout!r}.")

    def allowance(self, budget: int) -> int:
        # Quotes change every turn, so no prompt cache discounts them: the share falls quickly.
        return min(budget * 7 // 8, self.max_tokens or min(1700 + budget // 32, 4096))

    def recall(self, past: Past) -> Recall:
        if not past.settled or past.allowance <= QUOTE_TOKENS:
            return Recall()
        from .embedder import Embedder
        from .selection import select

        if self.embeddings is None:
            return select(past, None, self.scorer)
        return select(
            past, Embedder(self.embeddings, self.timeout, self._vectors, past.notes), None
        )
