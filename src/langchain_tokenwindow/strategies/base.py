"""The contract between the window and a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig

QUOTE_TOKENS = 4
"""What quoting one message costs beyond its text."""

SUMMARY_TAG = "tokenwindow:summary"
"""The tag on every run that writes a summary."""


class Notes(Protocol):
    """Derived data that is saved beside a stored transcript and cleared with it."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def put(self, values: Mapping[str, bytes], *, rank: int = 0) -> None:
        """Save values. One that exists is replaced only by one of a higher rank."""


@dataclass(frozen=True, kw_only=True)
class Past:
    """What a strategy may look at. Treat the messages as read-only."""

    evicted: Sequence[BaseMessage]
    """The conversation from its start up to the cut. Stored messages load as they are read."""
    recent: Sequence[BaseMessage]
    """The turns between the cut and the question."""
    question: BaseMessage
    settled: int
    """How many messages were evicted when the question was asked. Tool rounds may evict more;
    a strategy that chooses among the first `settled` gives the same answer in every round."""
    pinned: range
    """The positions in `evicted` that are sent all the same, by `keep_first`."""
    allowance: int
    """The tokens that the answer may take: its text, and `QUOTE_TOKENS` for each quote."""
    count: Callable[[str], int]
    """The tokens in a text. Cached."""
    memo: Callable[[], dict[str, Any]]
    """This strategy's scratch space for this conversation, such as an index. It is emptied when
    an evicted message changes or memory runs short; a value's `nbytes` is taken as its size. It
    may have seen messages beyond `evicted`, which must be ignored. One thread has it at a time."""
    notes: Notes | None = None
    """Lasting storage, where the conversation is in a `Store`."""
    state: MutableMapping[str, Any] | None = None
    """Small JSON values that are checkpointed, where the conversation is an agent's."""
    model: Runnable[Any, Any] | None = None
    """The chat model that the window fits for, without its tools."""
    budget: int
    """The budget of the whole request, as `Strategy.allowance` was given it."""
    capacity: Callable[[Runnable[Any, Any]], int]
    """How many input tokens a model that the strategy calls can take."""
    config: RunnableConfig | None = None


@dataclass(frozen=True)
class Quote:
    """An evicted message to bring back, by its position in `Past.evicted`."""

    position: int
    score: float = 0.0
    passage: str | None = None
    """The part of the message to quote, if not all of it."""


@dataclass(frozen=True, kw_only=True)
class Recall:
    """A strategy's answer. The window cuts it down if it is over the allowance."""

    summary: str | None = None
    quotes: Sequence[Quote] = ()
    """Best first."""
    warning: str | None = None
    """What went wrong, if this is less than the strategy meant to give."""

    def __post_init__(self) -> None:
        if not isinstance(self.summary, str | None):
            raise TypeError(f"A Recall's summary is text, not {type(self.summary).__name__}.")
        object.__setattr__(self, "quotes", tuple(self.quotes))
        if not all(isinstance(quote, Quote) for quote in self.quotes):
            raise TypeError("A Recall's quotes are Quote objects, as in Quote(position).")


class Strategy(ABC):
    """Says what stands in for evicted messages. The window enforces the guarantees."""

    def allowance(self, budget: int) -> int:
        """The tokens to hold back for this strategy once messages have to be evicted."""
        return budget // 4

    @abstractmethod
    def recall(self, past: Past) -> Recall:
        """Answer for one request. For an async caller this runs on a worker thread."""


@dataclass(frozen=True)
class Truncate(Strategy):
    """Nothing stands in for the evicted past."""

    def allowance(self, budget: int) -> int:
        return 0

    def recall(self, past: Past) -> Recall:
        return Recall()
