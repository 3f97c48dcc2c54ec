"""Brings back the old messages that the question needs."""

from .strategy import Relevance, Scorer

__all__ = ["Relevance", "Scorer"]
