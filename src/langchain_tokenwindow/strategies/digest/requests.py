"""The user's own requests from evicted turns that had tool work."""

from collections.abc import Iterator
from itertools import islice

from langchain_tokenwindow.strategies.base import Past, Quote
from langchain_tokenwindow.transcript.entries import Transcript, kind_of
from langchain_tokenwindow.transcript.messages import plain_text
from langchain_tokenwindow.transcript.quoting import clip_text, escape

# How many messages are searched, from the start and back from the cut. A long stored conversation
# is thus never read whole.
_FROM_START, _FROM_CUT = 256, 8192
_MOST_REQUESTS = 32
_SHARE, _SHARE_OF_OTHERS = 0.7, 0.35  # Of the allowance: with the first and newest, and the rest.
_GO_AHEAD = 24  # A request of fewer characters may only agree to the one before it.


def requests_in(past: Past) -> tuple[list[Quote], int]:
    """The requests to quote, and their tokens.

    The first and the newest are always among them, and are clipped if they must be. Others are
    quoted whole or not at all, the newest first.
    """
    texts = _distinct_texts(past)
    quotes: list[Quote] = []
    spent = past.day_tokens  # The window holds back a line for today's date.
    days = set()

    def tokens(position: int, text: str) -> int:
        day = past.day(past.time(position))
        date_line = past.day_tokens if day and day not in days else 0
        return past.quote_tokens(past.evicted[position], text) + date_line

    def clipped(position: int, most: int) -> str:
        limit = most - tokens(position, "")
        return clip_text(texts[position], limit, lambda text: past.count(escape(text)))

    # The shorter goes first, so that the longer has all that it leaves.
    main = sorted(islice(texts, 2), key=lambda position: len(texts[position]))
    for index, position in enumerate([*main, *islice(texts, 2, None)]):
        if position in main:
            most = (int(past.allowance * _SHARE) - spent) // (len(main) - index)
        else:
            most = int(past.allowance * _SHARE_OF_OTHERS) - spent
        text = clipped(position, most)
        whole = text == texts[position]
        if (whole or position in main) and (needed := tokens(position, text)) <= most:
            quotes.append(Quote(position, passage=None if whole else text))
            spent += needed
            days.add(past.day(past.time(position)))
    return quotes, spent if quotes else 0


def _distinct_texts(past: Past) -> dict[int, str]:
    """Each request that is not in view, by position: the first, then from the newest back."""
    transcript, cut = past._transcript, len(past.evicted)
    first_call = next(transcript.find("cr", range(min(cut, _FROM_START))), -1)
    newest = list(islice(_requests_before(transcript, cut), _MOST_REQUESTS))
    first = list(_requests_before(transcript, first_call + 1))[::-1] or newest[-1:]
    if first and len(plain_text(transcript[first[0]])) < _GO_AHEAD:
        earlier = range(max(first[0] - _FROM_START, 0), first[0])
        first += islice(transcript.find("u", earlier, backwards=True), 1)
    positions: dict[str, int] = {}
    for position in (*first[:1], *newest[:1], *first[1:], *newest[1:]):
        if position not in past.pinned and (text := plain_text(transcript[position])):
            positions.setdefault(text, position)
    return {position: text for text, position in positions.items()}


def _requests_before(transcript: Transcript, stop: int) -> Iterator[int]:
    """The user's messages that led to tool work before a position, the newest first."""
    start = max(stop - _FROM_CUT, 0)

    def last(kinds: str, before: int) -> int:
        return next(transcript.find(kinds, range(start, before), backwards=True), -1)

    while (stop := last("u", last("cr", stop))) >= 0:
        yield stop
        while stop > start and kind_of(transcript[stop - 1]) == "u":
            yield (stop := stop - 1)
