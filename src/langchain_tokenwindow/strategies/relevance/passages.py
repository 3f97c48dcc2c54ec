"""The best part of a message that is too long to quote."""

import math
import re
from collections.abc import Callable, Mapping
from functools import cache
from itertools import accumulate, chain

from .index import rough_tokens
from .terms import fold, split, unspaced_terms, word_terms

# A sentence or a line. Failing that, as in JSON or Thai, a stretch up to a space, or any stretch.
_PIECE = re.compile(
    r".{1,160}?(?:[.!?؟।]\s+|[。！？\n]\s*|\Z)|.{1,100}[\s,，、]|.{1,60}", re.DOTALL
)
_SHRED = re.compile(r".{1,16}[\s,，、]|.{1,16}", re.DOTALL)
_SENTENCE_END = re.compile(r"[.!?؟।。！？\n]\s*\Z")
_CHUNK, _OVERLAP = 4000, 800


def chunks(length: int) -> list[range]:
    """Overlapping spans of a text, each short enough to be searched sentence by sentence."""
    starts = range(0, max(length - _OVERLAP, 1), _CHUNK)
    return [range(start, min(start + _CHUNK + _OVERLAP, length)) for start in starts]


def best_passage(
    text: str,
    weights: Mapping[str, float],
    limit: int,
    count: Callable[[str], int],
    within: range | None = None,
) -> tuple[str, float]:
    """Find the part of a text that has the most of some terms.

    Args:
        text: The whole text.
        weights: The terms, with what each is worth.
        limit: The most tokens that the passage may take.
        count: Gives the tokens in a text.
        within: The span of the text to look in. By default, all of it.

    Returns:
        The passage and the worth of its terms. It is verbatim, with "…" where text is left out,
        and is empty if nothing fits.
    """
    within = within or range(len(text))
    cut_before, cut_after = within.start > 0, within.stop < len(text)
    pieces = [
        part
        for piece in _PIECE.findall(text[within.start : within.stop])
        for part in (_SHRED.findall(piece) if rough_tokens(piece) > limit * 0.4 else [piece])
    ]
    stems = cache(word_terms)
    matches = [
        weights.keys() & chain(*map(stems, words), unspaced_terms(unspaced))
        for words, unspaced in map(split, map(fold, pieces))
    ]
    offsets = [0.0, *accumulate(map(rough_tokens, pieces))]
    if not pieces:
        return "", 0.0
    start, end = _densest(matches, offsets, weights, limit)

    def render(start: int, end: int) -> str:
        passage = "".join(pieces[start:end]).strip()
        return "…" * (cut_before or start > 0) + passage + "…" * (cut_after or end < len(pieces))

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
    mid_sentence = start > 0 and not _SENTENCE_END.search(pieces[start - 1])
    start -= mid_sentence and count(render(start - 1, end)) <= limit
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
