"""Counting the tokens in a text, once."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, TypeVar

from langchain_tokenwindow.counting import vocabulary
from langchain_tokenwindow.counting.size import Size

if TYPE_CHECKING:
    from tiktoken import Encoding

V = TypeVar("V")

_MAX_REMEMBERED = 120_000
"""The entries in each of a tokenizer's two caches. Together they then take under 40 MB."""

_PIECE = 32_768
# Places where both vocabularies always start a new token.
_BOUNDARY = re.compile(r'(?<=[^\W_])[ \n,.;:"。、，]|(?<=[A-Za-z])[0-9]')
_WORDS = re.compile(r" ?[A-Z]?[a-z]{1,3}")
_COMMON = re.compile("[\u0400-\u04ff\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af]")


class Tokenizer:
    """A counting function behind a cache.

    Args:
        measure: Counts a text.
        exact: Whether that is the model's own count.
        lacks: The name of a vocabulary that `measure` makes do without, if any.
    """

    def __init__(
        self, measure: Callable[[str], int], *, exact: bool = True, lacks: str | None = None
    ) -> None:
        self._measure, self.lacks = measure, lacks
        self.exact = exact
        self.texts: dict[int, int] = {}
        """Counts by `hash(text) + len(text)`; texts with the same bytes in memory share a hash."""
        self.rounds: dict[int, Size] = {}
        """The sizes of messages that are more than plain text, by a hash. No text is kept."""

    def count(self, text: str) -> int:
        """The tokens in a text."""
        key = hash(text) + len(text)
        tokens = self.texts.get(key)
        return remember(self.texts, key, self._measure(text)) if tokens is None else tokens

    def outdated(self) -> bool:
        """Whether this makes do without a vocabulary that can now be loaded."""
        return self.lacks is not None and vocabulary.load(self.lacks) is not None


def remember(cache: dict[int, V], key: int, value: V) -> V:
    """Put a value in one of a tokenizer's caches, and return it. A full cache starts again empty.

    They are plain dicts because every message of a window is looked up on every turn, and a
    thread-safe cache that keeps an order takes several times as long to read.
    """
    if len(cache) >= _MAX_REMEMBERED:
        cache.clear()
    cache[key] = value
    return value


def named(name: str) -> Tokenizer:
    """The tokenizer that all counters share for one of tiktoken's encodings."""
    return _shared(name, vocabulary.load(name))


@lru_cache(maxsize=16)
def _shared(name: str, encoding: "Encoding | None") -> Tokenizer:
    if encoding is None:
        # A high estimate with a cache of its own, so that no count of it outlives the outage.
        return Tokenizer(_by_bytes, exact=False, lacks=name)
    return Tokenizer(partial(by_tiktoken, encoding))


def by_tiktoken(encoding: "Encoding", text: str) -> int:
    """The tokens of a text of any length, in which nothing is taken for a special token."""
    tokens = start = 0
    # A long text is cut, because tiktoken panics on a very long run of one kind of character.
    while len(text) - start > 2 * _PIECE:
        boundary = _BOUNDARY.search(text, start + _PIECE, start + 2 * _PIECE)
        end = boundary.start() if boundary else start + 2 * _PIECE
        tokens += len(encoding.encode_ordinary(text[start:end]))
        start = end
    return tokens + len(encoding.encode_ordinary(text[start:]))


def _by_bytes(text: str) -> int:
    """With no vocabulary: a token a byte, less what every vocabulary saves on common letters."""
    return len(_WORDS.sub("x", text).encode(errors="replace")) - len(_COMMON.findall(text))
