"""Keep a LangChain conversation inside the context window, and know what it cost."""

from typing import TYPE_CHECKING

from langchain_tokenwindow.adapters.runnable import RunnableWithMemory
from langchain_tokenwindow.counting import Limits, TokenCounter, calibrate
from langchain_tokenwindow.stores import (
    InMemoryStore,
    Listing,
    Page,
    SessionId,
    Store,
    StoreError,
    open_store,
    session_key,
)
from langchain_tokenwindow.strategies.base import Past, Quote, Recall, Strategy, Truncate
from langchain_tokenwindow.strategies.digest import Digest
from langchain_tokenwindow.strategies.relevance import Relevance
from langchain_tokenwindow.strategies.summarize import (
    Summarize,
    await_summaries,
    wait_for_summaries,
)
from langchain_tokenwindow.transcript.entries import Notes
from langchain_tokenwindow.usage import (
    CallUsage,
    Price,
    Timeline,
    TokenUsageCallbackHandler,
    Usage,
    UsageReport,
    timeline,
)
from langchain_tokenwindow.window.report import ContextBudgetError, Fit
from langchain_tokenwindow.window.token_window import TokenWindow

if TYPE_CHECKING:
    from langchain_tokenwindow.adapters.history import WindowedChatHistory

__all__ = [
    "CallUsage",
    "ContextBudgetError",
    "Digest",
    "Fit",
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
    "session_key",
    "timeline",
    "wait_for_summaries",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Loaded late, so that the rest works on a langchain-core without its base class.
        if name != "WindowedChatHistory":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from langchain_tokenwindow.adapters.history import WindowedChatHistory

        return WindowedChatHistory
