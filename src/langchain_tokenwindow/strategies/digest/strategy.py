"""The default strategy."""

from dataclasses import dataclass

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.strategies.base import BuiltinStrategy, Past, Recall, check_limits
from langchain_tokenwindow.strategies.digest.log import log_of


@dataclass(frozen=True, kw_only=True)
class Digest(BuiltinStrategy):
    """Stands in for evicted messages with a log of them, in order. It calls no model.

    The log has what the user said, each call with its outcome, and what the assistant concluded.
    Detail falls with age, and the user's words go last. It stays the same until the next cut, so
    the provider's prompt cache keeps hitting.

    Args:
        max_tokens: The most that the log may take. By default 35% of the budget that the system
            prompt and the tools leave, up to 32,000.

    Raises:
        ValueError: If `max_tokens` is not a positive whole number.

    Example:
        >>> from langchain_tokenwindow import Digest, TokenWindow
        >>> window = TokenWindow("gpt-4o", strategy=Digest(max_tokens=4000))
    """

    max_tokens: int | None = None

    def __post_init__(self) -> None:
        check_limits(self.max_tokens)

    def allowance(self, budget: int) -> int:
        """The tokens to hold back for the log, given the budget of the whole request."""
        return self.max_tokens or min(budget * 35 // 100, 32_000)

    def steps(self, past: Past) -> Steps[Recall]:
        """The log of all that is evicted."""
        yield from ()
        return Recall(log=log_of(past, 0, past.allowance, brief=past.summarized))
