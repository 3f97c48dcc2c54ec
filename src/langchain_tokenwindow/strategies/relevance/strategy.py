"""The `Relevance` strategy. NumPy and the stemmer load only once there is a past to search."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, SupportsFloat

from langchain_core.embeddings import Embeddings

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.strategies.base import QUOTE_TOKENS, BuiltinStrategy, Past, Recall, When

Scorer = Callable[[str, list[str]], Iterable[SupportsFloat]]
"""From the question and the old messages' texts to a score for each. Above 0 means relevant."""


class _VectorCache(SizedCache[bytes]):
    """Vectors of messages that are in no store. A copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        super().__init__(64 * 2**20)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


@dataclass(frozen=True, eq=False)
class Relevance(BuiltinStrategy):
    """Quotes the old messages that bear on the question, with their speakers and dates.

    Args:
        embeddings: Adds similarity of meaning to the ranking, which otherwise needs no model.
        scorer: Replaces the ranking. `scorer(query, texts)` returns a number for each text. The
            highest are quoted first, and none that scores 0 or less.
        scope: `"conversation"` recalls from this conversation's evicted messages. `"owner"` also
            recalls from the owner's other stored conversations, on a turn that names the owner.
        max_tokens: The tokens to hold back for quotes, in place of the default share.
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
    _vectors: _VectorCache = field(default_factory=_VectorCache, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.scope not in ("conversation", "owner"):
            raise ValueError(f'scope must be "conversation" or "owner", got {self.scope!r}.')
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

    @property
    def when(self) -> When:  # type: ignore[override]
        """Once something is evicted, and with `scope="owner"` whenever an owner is named."""
        return "owned" if self.scope == "owner" else "evicted"

    def allowance(self, budget: int) -> int:
        """The tokens to hold back for quotes, given the budget of the whole request."""
        # Quotes change every turn, so no prompt cache discounts them: the share falls quickly.
        return min(budget * 9 // 10, self.max_tokens or min(3500 + budget // 64, 4096))

    def cut_tokens(self, budget: int) -> int:
        """Deep cuts pay for the quotes: each cut bills the kept turns in full once more."""
        return self.allowance(budget) * 5 // 2

    def steps(self, past: Past) -> Steps[Recall]:
        """Choose the quotes for one request."""
        if past.allowance <= QUOTE_TOKENS:
            return Recall()
        from .embedder import Embedder
        from .selection import select

        embedder = None
        if self.embeddings is not None:
            embedder = Embedder(self.embeddings, self.timeout, self._vectors)
        return (yield from select(self, past, embedder))
