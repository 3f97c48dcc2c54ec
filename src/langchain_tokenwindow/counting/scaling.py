"""Estimating a text's tokens in a vocabulary that we do not have, from its tokens in o200k."""

import math
import re
from functools import lru_cache, partial
from typing import NamedTuple

from langchain_tokenwindow.counting.tokenizer import Tokenizer, named

_DIGIT = re.compile(r"[0-9](?=[0-9])")
_CAPITAL = re.compile("[A-Z]")
_ACCENTED = re.compile("[\u00c0-\u024f]")
_HAN = re.compile("[\u4e00-\u9fff]")
_OTHER_SCRIPT = re.compile("[\u0250-\u1fff\u3040-\u30ff\uac00-\ud7af]")


class Scaling(NamedTuple):
    """A multiple of the o200k count, plus tokens for each character of a few kinds.

    One multiple cannot serve prose, code, figures and Chinese alike, because vocabularies differ
    most in how they split those. The figures below are least-squares fits to each real tokenizer,
    on chats, code, JSON and 13 other languages.
    """

    scale: float = 1.0
    digit: float = 0.0
    """For each digit of a number after its first: o200k takes three at a time, many take one."""
    newline: float = 0.0
    capital: float = 0.0
    accented: float = 0.0
    """For each accented Latin letter. It stands for the words of the language around it too."""
    han: float = 0.0
    other_script: float = 0.0


CLAUDE_3 = Scaling(1.08, 0.16, 0.54, 0.13, 1.36, 0.4, 0.28)
CLAUDE_4_7 = Scaling(1.45, -0.65, 0.31, 0.53, 1.17, 0.08, 0.14)
DEEPSEEK = Scaling(1.02, digit=-0.18, capital=0.1, accented=0.83, han=-0.22, other_script=0.05)
GEMMA = Scaling(1.02, digit=0.92, newline=0.75, han=-0.13)
LLAMA_3 = Scaling(1.02, digit=-0.14, accented=0.11, han=0.03, other_script=0.05)
QWEN = Scaling(1.01, digit=0.72, accented=0.09, han=-0.18, other_script=0.13)
TEKKEN = Scaling(1.02, digit=0.87, capital=0.11, han=0.16, other_script=0.02)
SENTENCEPIECE_32K = Scaling(1.09, 0.73, 0.87, 0.2, 1.81, 0.36, 0.37)
UNKNOWN = Scaling(1.05, 0.7, 0.4, 0.1, 0.8, 0.2, 0.2)
"""Between the others, and nearer to the dear ones."""


def scaled(scaling: Scaling) -> Tokenizer:
    """Return the tokenizer that all counters share for a scaling."""
    return _scaled(scaling, named("o200k_base"))


@lru_cache(maxsize=32)
def _scaled(scaling: Scaling, base: Tokenizer) -> Tokenizer:
    return Tokenizer(partial(_estimate, scaling, base), exact=False, lacks=base.lacks)


def _estimate(scaling: Scaling, base: Tokenizer, text: str) -> int:
    tokens = scaling.scale * base.count(text) + scaling.newline * text.count("\n")
    kinds = [(scaling.digit, _DIGIT), (scaling.capital, _CAPITAL)]
    if not text.isascii():
        kinds += (scaling.accented, _ACCENTED), (scaling.han, _HAN)
        kinds.append((scaling.other_script, _OTHER_SCRIPT))
    extra = sum(weight * pattern.subn("", text)[1] for weight, pattern in kinds if weight)
    # A discount is an average, so it must not wipe out a text that holds nothing else.
    return math.floor(max(tokens + extra, tokens / 2) + 0.5)
