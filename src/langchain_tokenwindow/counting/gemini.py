"""Counting for Gemini."""

from langchain_tokenwindow.counting.template import TemplateCounter


class GeminiCounter(TemplateCounter):
    """An estimate from cl100k, on the high side."""
