"""Exact counts for OpenAI's models, on Chat Completions and on the Responses API."""

from langchain_tokenwindow.counting.openai.counter import OpenAICounter

__all__ = ["OpenAICounter"]
