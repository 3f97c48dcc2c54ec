"""Lends the `offline` extra's vocabularies to tiktoken, so that the peers need no network."""

import tiktoken.registry

from langchain_tokenwindow.counting import vocabulary


def register():
    for name in ("cl100k_base", "o200k_base"):
        tiktoken.registry.ENCODINGS[name] = vocabulary.load(name)
