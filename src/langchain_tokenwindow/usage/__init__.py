"""Records the tokens and cost of model calls, and draws them."""

from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from langchain_tokenwindow.usage.picture import Timeline, timeline
from langchain_tokenwindow.usage.prices import Price
from langchain_tokenwindow.usage.records import CallUsage, Usage
from langchain_tokenwindow.usage.totals import UsageReport

__all__ = [
    "CallUsage",
    "Price",
    "Timeline",
    "TokenUsageCallbackHandler",
    "Usage",
    "UsageReport",
    "timeline",
]
