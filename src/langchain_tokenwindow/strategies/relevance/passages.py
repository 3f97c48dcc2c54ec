"""The best part of a message that is too long to quote."""

import math
import re
from collections.abc import Callable, Mapping
from itertools import accumulate

from .index import rough_tokens
from .terms import terms

# A sentence or a line. Failing that, as in JSON or Thai, a stretch up to a space, or any stretch.
_PIECE = re.compile(
    r".{1,160}?(?:[.!?؟।]\s+|[。！？\n]\s*|\Z)|.{1,100}[\s,，、]|.{1,60}", re.DOTALL
)
_SHRED = re.compile(r".{1,16}[\s,，、]|.{1,16}", re.DOTALL)


def best_passage(
    text: str, weights: Mapping[str, float], limit: int, count: Callable[[str], int]
) -> tuple[str, float]:
    """At most `limit` tokens that cover the most of `weights`, and how much that is.

    The passage is verbatim, with "…" where text is left out. It is empty if nothing fits.
    """
    pieces = [
        part
        for piece in _PIECE.findall(text)
        for part in (_SHRED.findall(piece) if rough_tokens(piece) > limit * 0.4 else [piece])
    ]
    matches = [weights.keys() & terms(piece) for piece in pieces]
    offsets = [0.0, *accumulate(map(rough_tokens, pieces))]
    start, end = _densest(matches, offsets, weights, limit)

    def render(start: int, end: int) -> str:
        return "…" * (start > 0) + "".join(pieces[start:end]).strip() + "…" * (end < len(pieces))

    def worth(at: int) -> float:
        return math.fsum(weights[term] for term in matches[at])

    while start < end and count(render(start, end)) > limit:
        if worth(start) < worth(end - 1):
            start += 1
        else:
            end -= 1
    if start == end:
        return "", 0.0
    covered = math.fsum(weights[term] for term in set().union(*matches[start:end]))
    # What is asked for tends to follow the words that ask for it, so spare room goes there first.
    while end < len(pieces) and count(render(start, end + 1)) <= limit:
        end += 1
    while start > 0 and count(render(start - 1, end)) <= limit:
        start -= 1
    return render(start, end), covered


def _densest(
    matches: list[set[str]], offsets: list[float], weights: Mapping[str, float], limit: int
) -> tuple[int, int]:
    """The shortest run of pieces with the most weight, of those that leave room for context."""
    best, span = (0.0, 0), (0, 1)
    for start in (at for at, found in enumerate(matches) if found):
        covered: set[str] = set()
        for end in range(start + 1, len(matches) + 1):
            if end > start + 1 and offsets[end] - offsets[start] > limit * 0.6:
                break
            covered |= matches[end - 1]
            if (rating := (math.fsum(map(weights.__getitem__, covered)), start - end)) > best:
                best, span = rating, (start, end)
    return span
