"""The contract between the window and a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, NamedTuple, TypeAlias

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.strategies.past import QUOTE_TOKENS as QUOTE_TOKENS
from langchain_tokenwindow.strategies.past import Past as Past
from langchain_tokenwindow.strategies.quotes import Quote as Quote

When: TypeAlias = Literal["evicted", "owned", "always"]

SUMMARY_TAG = "tokenwindow:summary"
"""The tag on every run that writes a summary."""


class Log(NamedTuple):
    """`Digest`'s record of the evicted messages. Its texts are finished markup, escaped already.

    Attributes:
        turns: The sections that cover earlier turns, oldest first. They head the first user
            message that is kept. The provider's cache can outlive a cut as far as the sections
            stay the same, so only the last one should change at most cuts.
        rounds: What covers the evicted rounds of the turn that the cut falls in. It heads the
            first tool result that is kept, or follows `turns` if none can carry it.
        shown: The positions of the messages that it shows whole, which need not be quoted.
    """

    turns: Sequence[str] = ()
    rounds: str = ""
    shown: frozenset[int] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Recall:
    """A strategy's answer. The window escapes it, and cuts it down to the allowance.

    Attributes:
        summary: Text that goes ahead of the messages that are kept.
        quotes: Messages to quote beside the question, best first.
        requests: The user's messages to quote ahead of those that are kept, best first. They
            belong to the cached prefix, so they should change only when the cut does.
        tool_work: Notes that may hold what tools returned. They go in the tool role if a kept
            result can carry them, and are labelled as tool output.
        warning: What went wrong, if this is less than the strategy meant to give.
        facts: What is known of the user. It goes ahead of all else, so it should seldom change.
        log: `Digest`'s own answer, which is neither escaped nor cut. Leave it unset.

    Raises:
        TypeError: If a field has the wrong type.
    """

    summary: str | None = None
    quotes: Sequence[Quote] = ()
    requests: Sequence[Quote] = ()
    tool_work: str | None = None
    warning: str | None = None
    facts: str | None = None
    log: Log | None = None

    def __post_init__(self) -> None:
        for name in ("summary", "tool_work", "facts"):
            if not isinstance(text := getattr(self, name), str | None):
                raise TypeError(f"A Recall's {name} is text, not {type(text).__name__}.")
        for name in ("quotes", "requests"):
            object.__setattr__(self, name, quotes := tuple(getattr(self, name)))
            if not all(isinstance(quote, Quote) for quote in quotes):
                raise TypeError(f"A Recall's {name} are Quote objects, as in Quote(position).")


class Strategy(ABC):
    """Says what stands in for evicted messages. The window enforces the guarantees.

    Subclass it and write `recall`.

    Example:
        class FirstMessage(Strategy):
            def recall(self, past):
                return Recall(quotes=[Quote(0)])
    """

    when: When = "evicted"
    """When the strategy runs.

    `"evicted"` is once something is evicted. `"always"` is on every turn, as to add a profile, and
    `"owned"` adds to `"evicted"` every turn that names an owner.
    """

    def allowance(self, budget: int) -> int:
        """The tokens to hold back for this strategy whenever it runs, given the whole budget."""
        return budget // 4

    @abstractmethod
    def recall(self, past: Past) -> Recall:
        """Answer for one request. It may block: an async caller runs it on a thread of its own.

        An exception fails the turn.
        """


class BuiltinStrategy(Strategy):
    """A strategy that waits through `bridge`, and so holds no thread while a model works.

    It is given the cached messages themselves, and must not change them.
    """

    @abstractmethod
    def steps(self, past: Past) -> Steps[Recall]:
        """Answer for one request."""

    def recall(self, past: Past) -> Recall:
        """Answer for one request, waiting on this thread."""
        return bridge.run(self.steps(past))

    summarizes = False
    """Whether it answers with a summary of all that is evicted."""

    def cut_tokens(self, budget: int) -> int:
        """The least that a cut between turns should free, unless the window has a `cut_to`."""
        return 0

    ahead = False
    """Whether the window should call `prepare`."""

    def prepare(self, past: Past) -> Steps[None]:
        """Start on the answer for a cut that is near. It is called after a reply, and must not
        keep that reply waiting."""
        yield from ()


@dataclass(frozen=True)
class Truncate(Strategy):
    """Nothing stands in for the evicted past."""

    def allowance(self, budget: int) -> int:
        """Zero: all of the budget goes to recent messages."""
        return 0

    def recall(self, past: Past) -> Recall:
        """An empty answer."""
        return Recall()


def whole_number(name: str, value: object, least: int = 1) -> int:
    """An option as a plain `int`. Raises `ValueError` unless it is whole, and `least` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_limits(max_tokens: object, timeout: object = None) -> None:
    """Raise `ValueError` unless each of a strategy's limits is a positive number or `None`."""
    if max_tokens is not None:
        whole_number("max_tokens", max_tokens)
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout must be a positive number or None, not {timeout!r}.")
