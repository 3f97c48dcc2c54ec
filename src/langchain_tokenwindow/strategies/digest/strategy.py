"""The default strategy."""

from dataclasses import dataclass
from functools import partial

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.strategies.base import BuiltinStrategy, FrozenRecall, Past, Recall
from langchain_tokenwindow.strategies.digest.frozen import once_for_each_cut
from langchain_tokenwindow.strategies.digest.note import digest_of
from langchain_tokenwindow.strategies.digest.requests import requests_in


@dataclass(frozen=True, kw_only=True)
class Digest(BuiltinStrategy):
    """Stands in for evicted tool work, with no model. On a chat without tools it equals `Truncate`.

    At each cut it quotes the user's earlier requests and writes a note: the latest plan, the
    agent's decisions, the calls that were made, and the lines and names that matter most. Both
    stay the same until the next cut, so the provider's prompt cache keeps hitting.

    Args:
        max_tokens: The most that the requests and the note may take together. By default a
            quarter of a budget up to 8,000, and then growing slowly to 6,000 tokens.

    Raises:
        ValueError: If `max_tokens` is not a positive whole number.

    Example:
        >>> from langchain_tokenwindow import Digest, TokenWindow
        >>> window = TokenWindow("gpt-4o", strategy=Digest(max_tokens=4000))
    """

    max_tokens: int | None = None

    when = "tool work"

    def __post_init__(self) -> None:
        tokens = self.max_tokens
        if tokens is not None and (type(tokens) is not int or tokens < 1):
            raise ValueError(f"max_tokens must be a positive whole number or None, not {tokens!r}.")

    def allowance(self, budget: int) -> int:
        """The tokens to hold back for the digest, given the budget of the whole request."""
        # Each cut bills the note in full, and a larger window shows more by itself.
        return self.max_tokens or min(budget // 4, 1750 + budget // 32, 6000)

    def steps(self, past: Past) -> Steps[Recall]:
        """Quote the user's requests, and write the note in the tokens that they leave."""
        yield from ()
        arguments = past.allowance, frozenset(past.pinned), past.timezone, past.history_tools
        return once_for_each_cut(past, arguments, partial(_answer, past))


def _answer(past: Past) -> Recall:
    requests, tokens = requests_in(past)
    return FrozenRecall(requests=requests, tool_work=digest_of(past, 0, past.allowance - tokens))
