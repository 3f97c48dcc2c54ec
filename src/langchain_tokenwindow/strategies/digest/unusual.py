"""Finding the lines that stand out from routine output, before anything has referred to them.

A line stands out if its words and its form are rare in its own result, and its words are also rare
in the results around it. The first test finds the one warning in a log. The second rejects a
header that every result has.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import chain
from math import fsum, log
from string import ascii_uppercase, digits, punctuation
from typing import TypeAlias

Words: TypeAlias = frozenset[str]

_CODE = re.compile(r"\b[a-z]*+\d[a-z\d]*", re.ASCII)
# Scripts without spaces, from Thai to Chinese, are taken two letters at a time.
_UNSPACED = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{1,2})")
# These are tables of bytes, since `str.translate` is slow on text that is not all ASCII.
_NO_PUNCTUATION = bytes.maketrans(punctuation.encode(), b" " * len(punctuation))
_CAPITALS_AND_DIGITS = bytes.maketrans(f"{ascii_uppercase}{digits}".encode(), b"A" * 26 + b"0" * 10)
_NOT_OF_A_FORM = bytes(set(range(256)).difference(f"{punctuation}0C\n".encode()))
_CANDIDATES = 12  # For each result.
_TYPICAL = 0.1  # The score of a line that is no more unusual than the rest of its result.
_FEW_LINES = 4  # A result this short has no routine of its own.
_SHORT_LINE = 3  # Added to a line's length in words, so that one rare word alone scores low.


def words_of(lines: Sequence[str]) -> list[Words]:
    """Each line's words. All numbers and codes are one word, as routine lines differ in those."""
    text = _CODE.sub("0", "\n".join(lines).lower())
    text = text.encode(errors="replace").translate(_NO_PUNCTUATION).decode()
    if not text.isascii():
        text = " ".join(_UNSPACED.split(text))
    return [frozenset(line.split()) for line in text.split("\n")] if lines else []


def unusual_lines(lines: Sequence[str], words: Sequence[Words]) -> dict[int, float]:
    """A score of up to about 1 for the index of each line that is among the least like the rest.

    Args:
        lines: The lines of one result.
        words: What `words_of` gives for them.
    """
    if len(lines) <= _FEW_LINES:
        return dict.fromkeys(range(len(lines)), 2 * _TYPICAL)
    by_words, by_form = _rarities(words), _rarities(_forms_of(lines))
    rarities = [0.75 * word + 0.25 * form for word, form in zip(by_words, by_form, strict=True)]
    rarest = sorted(range(len(lines)), key=rarities.__getitem__, reverse=True)
    usual = rarities[rarest[max(_FEW_LINES, len(lines) // 4) - 1]]
    return {index: _TYPICAL + rarities[index] - usual for index in rarest[:_CANDIDATES]}


def novelty_among(texts: Sequence[Words]) -> Callable[[Collection[str]], float]:
    """A function that says how rare a line's words are among these texts' words, from 0 to 1."""
    counts = Counter(chain.from_iterable(texts))
    rarity = [1.0, *((1 - log(n, len(texts) + 1)) ** 2 for n in range(1, len(texts) + 1))]

    def novelty(words: Collection[str]) -> float:
        return fsum([rarity[counts[word]] for word in words]) / (len(words) + _SHORT_LINE)

    return novelty


def _forms_of(lines: Sequence[str]) -> list[frozenset[int]]:
    """Each line's form: its punctuation, `0` if it has a digit, and `C` for a run of capitals."""
    text = "\n".join(lines).encode(errors="ignore").translate(_CAPITALS_AND_DIGITS)
    marks = text.replace(b"AAA", b"C").translate(None, delete=_NOT_OF_A_FORM)
    return list(map(frozenset, marks.split(b"\n")))


def _rarities(lines: Sequence[frozenset[Hashable]]) -> list[float]:
    """For each line, how rare its features are among the lines, from 0 to 1."""
    counts, most = Counter(chain.from_iterable(lines)), log(len(lines))
    rarity = {feature: 1 - log(n) / most for feature, n in counts.items()}
    # A set's order differs between processes, and only `fsum` gives one result in any order.
    by_line = {
        line: fsum(map(rarity.__getitem__, line)) / (len(line) + _SHORT_LINE) for line in set(lines)
    }
    return [by_line[line] for line in lines]
