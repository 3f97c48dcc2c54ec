"""Counting the tokens in a text, once."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from langchain_tokenwindow.counting import vocabulary
from langchain_tokenwindow.counting.memo import Memo

_PIECE = 32_768
# Places where both vocabularies always start a new token.
_BOUNDARY = re.compile(r'(?<=[^\W_])[ \n,.;:"。、，]|(?<=[A-Za-z])[0-9]')
_WORDS = re.compile(r" ?[A-Z]?[a-z]{1,3}")
_COMMON = re.compile("[\u0400-\u04ff\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af]")


class Tokenizer:
    """A counting function behind a cache."""

    def __init__(self, measure: Callable[[str], int], *, exact: bool = True) -> None:
        self._measure = measure
        self.exact = exact
        self.texts: Memo[int] = Memo(24 << 20, entry_bytes=120)
        """Counts by `hash(text) + len(text)`; texts with the same bytes in memory share a hash."""
        self.rounds: Memo[tuple[int, ...]] = Memo(16 << 20, entry_bytes=200)
        """The costs of messages that are more than plain text."""

    def count(self, text: str) -> int:
        key = hash(text) + len(text)
        tokens = self.texts.get(key)
        return self.texts.put(key, self._measure(text)) if tokens is None else tokens

    def at_least(self, text: str) -> int:
        """A lower bound on `count` from the length alone."""
        return len(text) // 128

    def outdated(self) -> bool:
        """Whether this stood in for a vocabulary that has since been loaded."""
        return False


@cache
def named(name: str, scale: float = 1.0) -> Tokenizer:
    """The tokenizer that all counters share for one of tiktoken's encodings, times `scale`."""
    if scale != 1:
        base = named(name)
        return Tokenizer(lambda text: math.ceil(base.count(text) * scale), exact=False)
    encoding = vocabulary.load(name)
    if encoding is None:
        return Tokenizer(_by_bytes, exact=False)
    return adapt(encoding)


def adapt(tokenizer: Any) -> Tokenizer:
    """Wrap a Hugging Face or tiktoken tokenizer, or a function from text to tokens or a count."""
    if hasattr(tokenizer, "encode_ordinary"):
        return Tokenizer(partial(_by_tiktoken, tokenizer.encode_ordinary))
    if hasattr(tokenizer, "add_special_tokens"):
        encode = partial(tokenizer.encode, add_special_tokens=False)
    else:
        encode = getattr(tokenizer, "encode", tokenizer)
    if isinstance(tokenizer, str) or not callable(encode):
        raise TypeError(
            "tokenizer= takes an object with an encode method, or a function from text to its "
            f"tokens or their number; got {tokenizer!r}."
        )

    def measure(text: str) -> int:
        # Tokenizers written in Rust refuse lone surrogates.
        tokens = encode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        tokens = tokens["input_ids"] if isinstance(tokens, Mapping) else tokens
        return len(tokens) if hasattr(tokens, "__len__") else int(tokens)

    return Tokenizer(measure)


def _by_tiktoken(encode: Callable[[str], list[int]], text: str) -> int:
    if len(text) <= 2 * _PIECE:
        return len(encode(text))
    return sum(len(encode(piece)) for piece in _pieces(text))


def _pieces(text: str) -> Iterator[str]:
    """Cut a long text, because tiktoken panics on a very long run of one kind of character."""
    start = 0
    while start < len(text):
        boundary = _BOUNDARY.search(text, start + _PIECE, start + 2 * _PIECE)
        end = boundary.start() if boundary else start + 2 * _PIECE
        yield text[start:end]
        start = end


def _by_bytes(text: str) -> int:
    """With no vocabulary: a token a byte, less what every vocabulary saves on common letters."""
    return len(_WORDS.sub("x", text).encode(errors="replace")) - len(_COMMON.findall(text))
