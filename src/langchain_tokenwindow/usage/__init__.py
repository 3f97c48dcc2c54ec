"""Meters every model call: its tokens, its cost and whose it was."""

from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from langchain_tokenwindow.usage.ledger import UsageReport
from langchain_tokenwindow.usage.prices import Price
from langchain_tokenwindow.usage.records import CallUsage, Usage

__all__ = ["CallUsage", "Price", "TokenUsageCallbackHandler", "Usage", "UsageReport"]
