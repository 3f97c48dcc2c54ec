"""Stands in for evicted tool work, with no model."""

from langchain_tokenwindow.strategies.digest.note import digest_of
from langchain_tokenwindow.strategies.digest.strategy import Digest

__all__ = ["Digest", "digest_of"]
