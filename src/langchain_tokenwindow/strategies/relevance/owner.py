"""One index of all of an owner's stored conversations, kept in step with the store's listing."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter

import numpy as np

from langchain_tokenwindow.cache import derived
from langchain_tokenwindow.stores.base import Store, cache_name
from langchain_tokenwindow.stores.types import Listing
from langchain_tokenwindow.transcript.transcript import Memo, memo_bytes

from .bm25 import TextIndex
from .index import EMPTY
from .pieces import Pieces
from .postings import Vocabulary
from .sources import ListingChangedError, Stored
from .vectors import Vectors

_LISTING_BYTES = 600
_VERSION = attrgetter("epoch", "key", "length")  # These change whenever the messages do.


@dataclass(frozen=True)
class OwnerIndex:
    """The rows of each conversation in turn, the oldest conversation first.

    Its rows never change. A turn that finds them out of date makes a new one.

    Attributes:
        index: The rows.
        listings: The conversations by session id, in the order of their rows.
        memo: Data that is derived from the rows.
        vectors: Embeddings, by session id and model. They last until their conversation changes.
    """

    index: TextIndex = EMPTY
    listings: dict[str, Listing] = field(default_factory=dict)
    memo: Memo = field(default_factory=dict)
    vectors: dict[tuple[str, object], Vectors] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """The memory that all this takes."""
        derived = memo_bytes(self.memo.copy()) + sum(v.nbytes for v in self.vectors.copy().values())
        return self.index.nbytes + _LISTING_BYTES * len(self.listings) + derived

    def spans(self) -> Iterator[tuple[Listing, range]]:
        """Each conversation, with its rows."""
        start = 0
        for listing in self.listings.values():
            yield listing, range(start, start := start + listing.length)

    def updated(self, kept: dict[str, Listing], changed: Sequence[Stored]) -> "OwnerIndex":
        """The index of the conversations that are `kept` as they were, and of the `changed`."""
        spans = [
            (kept[old.session_id], rows) for old, rows in self.spans() if old.session_id in kept
        ]
        indexes, start, vocabulary = [self.index], len(self.index), Vocabulary()
        for source in changed:
            with suppress(ListingChangedError):  # The next listing will show what became of it.
                indexes.append(Pieces().caught_up(source, vocabulary).first(source.size))
                spans.append((source.listing, range(start, start := start + source.size)))
        index = TextIndex.join(indexes)
        # Any worker must arrive at the same order, whichever conversations it saw first.
        times = np.nan_to_num(index.records["time"])
        spans.sort(key=lambda span: (times[span[1].start], span[0].session_id))
        index = _selected(index, spans)

        grown = {s.listing.session_id: s.size for s in changed}
        if any(n not in kept and grown.get(n, 0) <= old.length for n, old in self.listings.items()):
            index = index.compacted()  # Keep no trace of deleted text.
        vectors = {key: value for key, value in self.vectors.copy().items() if key[0] in kept}
        return OwnerIndex(index, {listing.session_id: listing for listing, _ in spans}, {}, vectors)


@dataclass
class _Kept:
    """An owner's entry in the store's cache. Once the store drops it, nothing puts it back."""

    known: OwnerIndex = field(default_factory=OwnerIndex)


class Owner:
    """What this process keeps for an owner, brought up to date for one turn.

    Attributes:
        known: The index of the owner's conversations, with what is derived from it.
        sources: The owner's other conversations that are not private, in the order of their rows.
        starts: The first row of each, and then the number of rows.
    """

    def __init__(self, store: Store, owner: str, session_id: str | None) -> None:
        self._name, self._session_id = cache_name(store, ("owner", owner)), session_id
        self._kept: _Kept = derived.setdefault(self._name, _Kept(), 1024)
        known = self._kept.known

        listed = store.conversations(owner=owner)
        listed = [found for found in listed if found.owner == owner and not found.private]
        same, changed = _compare(known.listings, listed, session_id)
        if changed or same != known.listings:
            known = self._kept.known = known.updated(same, [Stored(store, c) for c in changed])
        self.known: OwnerIndex = known
        others = (listing for name, listing in known.listings.items() if name != session_id)
        self.sources = [Stored(store, listing) for listing in others]
        self.starts = [0, *accumulate(source.size for source in self.sources)]

    def locate(self, row: int) -> tuple[Stored, int]:
        """The conversation of a row of `index()`, and its position there."""
        at = bisect_right(self.starts, row) - 1
        return self.sources[at], row - self.starts[at]

    def index(self) -> TextIndex:
        """The index of the owner's other conversations."""
        if self._session_id not in self.known.listings:
            return self.known.index
        others = [span for span in self.known.spans() if span[0].session_id != self._session_id]
        return _selected(self.known.index, others)

    def report_size(self) -> None:
        """Tell the store's cache how much is kept now."""
        derived.resize(self._name, self._kept, self._kept.known.nbytes)


def owner_memory(store: Store | None, owner: str | None, session_id: str | None) -> Owner | None:
    """The other conversations that one may draw on. It has none if it is private or ownerless."""
    if store is None or owner is None or (session_id and store.read(session_id, 0, 0).private):
        return None
    return Owner(store, owner, session_id)


def _compare(
    known: dict[str, Listing], listed: list[Listing], current: str | None
) -> tuple[dict[str, Listing], list[Listing]]:
    """The conversations whose rows can stay, and those that are new or have other messages now."""
    same, changed = dict[str, Listing](), list[Listing]()
    for listing in listed:
        old = known.get(name := listing.session_id)
        if name == current:
            # No turn of its own uses its rows, so they need not keep up until the owner leaves it.
            same |= {name: old} if old and old.epoch == listing.epoch else {}
        elif old and _VERSION(old) == _VERSION(listing):
            same[name] = listing
        elif listing.length:
            changed.append(listing)
    return same, changed


def _selected(index: TextIndex, spans: Sequence[tuple[Listing, range]]) -> TextIndex:
    """An index of just these conversations' rows, in this order."""
    rows = [np.arange(span.start, span.stop) for _, span in spans]
    return index.select(np.concatenate([np.arange(0), *rows]))
