"""The default strategy."""

from dataclasses import dataclass

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.strategies.base import BuiltinStrategy, Past, Quote, Recall, When
from langchain_tokenwindow.strategies.digest.note import digest_of
from langchain_tokenwindow.transcript.entries import kind_of


@dataclass(frozen=True)
class Digest(BuiltinStrategy):
    """Stands in for evicted tool work, with no model. Without tools it equals `Truncate`."""

    @property
    def when(self) -> When:  # type: ignore[override]
        """Only once something is evicted from a conversation that has used tools."""
        return "tool work"

    def steps(self, past: Past) -> Steps[Recall]:
        """Quote the user's first request, and write the note."""
        yield from ()
        first = [at for at, message in enumerate(past.evicted[:8]) if kind_of(message) == "u"]
        requests = [Quote(at) for at in first[:1]]
        return Recall(requests=requests, tool_work=digest_of(past, 0, past.allowance * 3 // 4))
