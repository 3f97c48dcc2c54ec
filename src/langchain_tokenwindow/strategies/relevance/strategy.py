"""The `Relevance` strategy. NumPy and the stemmer load only once there is a past to search."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Literal, SupportsFloat

from langchain_core.embeddings import Embeddings

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.strategies.base import (
    QUOTE_TOKENS,
    BuiltinStrategy,
    Past,
    Recall,
    When,
    check_limits,
)

Scorer = Callable[[str, list[str]], Iterable[SupportsFloat]]
"""From the question and the old messages' texts to a score for each. Above 0 means relevant."""

_LEAST_TOKENS, _MOST_TOKENS = 3750, 32_000  # Of the default allowance.
_new_cache = partial(SizedCache[bytes], 64 * 2**20)
_FOR_TURNS = 3500  # The part of the budget that its share is not taken from.


@dataclass(frozen=True, eq=False)
class Relevance(BuiltinStrategy):
    """Quotes the old messages that bear on the question, with their speakers and dates.

    Args:
        embeddings: Adds similarity of meaning to the ranking, which otherwise needs no model.
        scorer: Replaces the ranking. `scorer(query, texts)` returns a number for each text. The
            highest are quoted first, and none that scores 0 or less.
        scope: `"conversation"` recalls from this conversation's evicted messages. `"owner"` also
            recalls from the owner's other conversations that are not private, on a turn that names
            the owner. It needs a store: a request without one raises `ValueError`.
        max_tokens: The tokens to hold back for quotes, in place of the default share of the budget.
        timeout: The seconds to wait for one call to `embeddings` before going on without it.

    Raises:
        TypeError: `embeddings` or `scorer` is of the wrong type.
        ValueError: Both are given, or another option is out of range.

    Example:
        window = TokenWindow("gpt-4o", strategy=Relevance(scope="owner"))
        chat = RunnableWithMemory(model, window, store="sqlite:///chat.db")
        chat.invoke("Where did I park?", {"configurable": {"session_id": "2", "owner": "ana"}})
    """

    embeddings: Embeddings | None = None
    scorer: Scorer | None = None
    _: KW_ONLY
    scope: Literal["conversation", "owner"] = "conversation"
    max_tokens: int | None = None
    timeout: float | None = 30.0
    # For messages in no store. Any edit empties their memo, and embedding again would cost money.
    _vectors: SizedCache[bytes] = field(default_factory=_new_cache, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.scope not in ("conversation", "owner"):
            raise ValueError(f'scope must be "conversation" or "owner", got {self.scope!r}.')
        if not isinstance(self.embeddings, Embeddings | None):
            raise TypeError(f"embeddings must be a LangChain Embeddings, got {self.embeddings!r}.")
        is_plain = callable(self.scorer) and not inspect.iscoroutinefunction(self.scorer)
        if self.scorer is not None and not is_plain:
            raise TypeError(f"scorer must be a plain function, not async: got {self.scorer!r}.")
        if self.scorer is not None and self.embeddings is not None:
            raise ValueError("scorer replaces the ranking that embeddings joins: pass only one.")
        check_limits(self.max_tokens, self.timeout)

    @property
    def when(self) -> When:  # type: ignore[override]
        """Once something is evicted, and with `scope="owner"` whenever an owner is named."""
        return "owned" if self.scope == "owner" else "evicted"

    def allowance(self, budget: int) -> int:
        """The tokens to hold back for quotes, given the budget of the whole request."""
        # No prompt cache discounts quotes, so a larger share would raise the bill too far.
        share = min(max((budget - _FOR_TURNS) * 2 // 5, _LEAST_TOKENS), _MOST_TOKENS)
        return min(budget * 9 // 10, self.max_tokens or share)

    def cut_tokens(self, budget: int) -> int:
        """Deep cuts pay for the quotes: each cut bills the kept turns in full once more."""
        return self.allowance(budget) * 5 // 2

    def steps(self, past: Past) -> Steps[Recall]:
        """Choose the quotes for one request.

        Raises:
            ValueError: `scope` is `"owner"`, and the conversation is in no store.
        """
        if self.scope == "owner" and past.store is None:
            raise ValueError(
                'Relevance(scope="owner") reads other conversations from a store, and this request '
                "has none. Pass store= to RunnableWithMemory or TokenWindowMiddleware."
            )
        if past.allowance <= QUOTE_TOKENS:
            return Recall()
        from .embedder import Embedder
        from .owner import owner_memory
        from .selection import recall

        owner = embedder = None
        if self.scope == "owner":
            owner = owner_memory(past.store, past.owner, past.session_id)
        if self.embeddings is not None:
            embedder = Embedder(self.embeddings, self.timeout, self._vectors, past.check)
        try:
            return (yield from recall(past, owner, embedder, self.scorer))
        finally:
            if owner:
                owner.report_size()
