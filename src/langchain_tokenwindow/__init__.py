"""Keep a LangChain conversation inside the context window, and know what it cost."""

from importlib import import_module
from typing import TYPE_CHECKING

from langchain_tokenwindow.chains.runnable import RunnableWithMemory
from langchain_tokenwindow.counting.calibration import calibrate
from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.models.spec import Limits
from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.stores.memory import InMemoryStore
from langchain_tokenwindow.stores.opening import open_store
from langchain_tokenwindow.stores.types import Listing, Page, SessionId, StoreError, session_key
from langchain_tokenwindow.strategies.base import Past, Quote, Recall, Strategy, Truncate
from langchain_tokenwindow.strategies.digest.strategy import Digest
from langchain_tokenwindow.strategies.facts.ledger import Fact
from langchain_tokenwindow.strategies.facts.strategy import Facts
from langchain_tokenwindow.strategies.jobs import await_summaries, wait_for_summaries
from langchain_tokenwindow.strategies.relevance.hits import Hit, search_conversations
from langchain_tokenwindow.strategies.relevance.strategy import Relevance
from langchain_tokenwindow.strategies.summarize.strategy import Summarize
from langchain_tokenwindow.transcript.transcript import Notes
from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from langchain_tokenwindow.usage.picture import Timeline, timeline
from langchain_tokenwindow.usage.prices import Price
from langchain_tokenwindow.usage.records import CallUsage, Usage
from langchain_tokenwindow.usage.totals import UsageReport
from langchain_tokenwindow.window.report import ContextBudgetError, Fit
from langchain_tokenwindow.window.token_window import TokenWindow

__all__ = [
    "CallUsage",
    "ContextBudgetError",
    "Digest",
    "Fact",
    "Facts",
    "Fit",
    "Hit",
    "InMemoryStore",
    "Limits",
    "Listing",
    "Notes",
    "Page",
    "Past",
    "Price",
    "Quote",
    "Recall",
    "Relevance",
    "RunnableWithMemory",
    "SessionId",
    "Store",
    "StoreError",
    "Strategy",
    "Summarize",
    "Timeline",
    "TokenCounter",
    "TokenUsageCallbackHandler",
    "TokenWindow",
    "Truncate",
    "Usage",
    "UsageReport",
    "WindowedChatHistory",
    "await_summaries",
    "calibrate",
    "open_store",
    "search_conversations",
    "session_key",
    "timeline",
    "wait_for_summaries",
]

# The chat history loads at its first use, so that the rest works on a langchain-core that no longer
# has its base class.
if TYPE_CHECKING:
    from langchain_tokenwindow.chains.history import WindowedChatHistory
else:

    def __getattr__(name: str) -> object:
        if name != "WindowedChatHistory":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.chains.history").WindowedChatHistory

    def __dir__() -> list[str]:
        return [*globals().keys() | __all__]
