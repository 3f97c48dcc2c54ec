"""Finding the lines that stand out from routine output, before anything has referred to them.

A line stands out if its words and its form are rare in its own result, and its words are also rare
in the results around it. The first test finds the one warning in a log. The second rejects a
header that every result has.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from heapq import nlargest
from itertools import chain
from math import fsum, log
from string import punctuation

# Scripts without spaces, from Thai to Chinese, are taken two letters at a time.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s!-/:-@\[-`{{-~{_UNSPACED}]+")
_NO_PUNCTUATION = bytes.maketrans(punctuation.encode(), b" " * len(punctuation))
_CODE = re.compile(r"\b[a-z]*+\d[a-z\d]*", re.ASCII)
_FORM = str.maketrans(
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ123456789", "a" * 26 + "A" * 26 + "0" * 9
)
_FORM_PARTS = re.compile(r"AAA|[!-@\[-`{-~]")
_CANDIDATES = 12  # For each result.
_TYPICAL = 0.1  # The score of a line that is no more unusual than the rest of its result.
_FEW_LINES = 4  # A result this short has no routine of its own.
_SHORT_LINE = 3  # Added to a line's length in words, so that one rare word alone scores low.


def words_in(line: str) -> frozenset[str]:
    """A line's words. All numbers and codes are one word, as routine lines differ in those."""
    line = _CODE.sub("0", line.lower())
    if line.isascii():  # The same words, in a quarter of the time.
        return frozenset(line.encode().translate(_NO_PUNCTUATION).decode().split())
    return frozenset(_WORD.findall(line))


def unusual_lines(lines: Sequence[str]) -> tuple[dict[int, float], frozenset[str]]:
    """Score the lines of a result that are least like the rest.

    Returns:
        A score of up to about 1 for the index of each such line, and all of the result's words.
    """
    words = list(map(words_in, lines))
    vocabulary = frozenset().union(*words)
    if len(lines) <= _FEW_LINES:
        return dict.fromkeys(range(len(lines)), 2 * _TYPICAL), vocabulary
    forms = [frozenset(_FORM_PARTS.findall(line.translate(_FORM))) for line in lines]
    by_words, by_form = _rarities(words), _rarities(forms)
    rarities = [0.75 * word + 0.25 * form for word, form in zip(by_words, by_form, strict=True)]
    usual = sorted(rarities)[-max(_FEW_LINES, len(lines) // 4)]
    best = nlargest(_CANDIDATES, range(len(lines)), key=rarities.__getitem__)
    return {index: _TYPICAL + rarities[index] - usual for index in best}, vocabulary


def novelty_among(texts: Sequence[frozenset[str]]) -> Callable[[str], float]:
    """A function that says how rare a line's words are among these texts' words, from 0 to 1."""
    counts = Counter(chain.from_iterable(texts))
    rarity = [1.0, *((1 - log(n, len(texts) + 1)) ** 2 for n in range(1, len(texts) + 1))]

    def novelty(line: str) -> float:
        words = words_in(line)
        return fsum([rarity[counts.get(word, 0)] for word in words]) / (len(words) + _SHORT_LINE)

    return novelty


def _rarities(lines: Sequence[frozenset[str]]) -> list[float]:
    """For each line, how rare its features are among the lines, from 0 to 1."""
    counts, most = Counter(chain.from_iterable(lines)), log(len(lines))
    rarity = {feature: 1 - log(n) / most for feature, n in counts.items()}
    # A set's order differs between processes, and only `fsum` gives one result in any order.
    return [fsum(map(rarity.__getitem__, line)) / (len(line) + _SHORT_LINE) for line in lines]
