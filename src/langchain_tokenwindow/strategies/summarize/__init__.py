"""A rolling summary of the evicted past."""

from langchain_tokenwindow.strategies.summarize.strategy import Summarize

__all__ = ["Summarize"]
