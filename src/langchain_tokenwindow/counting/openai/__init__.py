"""Exact counts for OpenAI's models, on Chat Completions and on the Responses API."""
