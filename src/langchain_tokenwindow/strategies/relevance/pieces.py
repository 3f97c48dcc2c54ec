"""One conversation's index, grown as messages come and saved with it in pieces."""

import logging
import zlib
from contextlib import suppress
from dataclasses import dataclass

import Stemmer  # type: ignore[import-not-found]

from langchain_tokenwindow.stores.types import StoreError

from .bm25 import TextIndex
from .index import EMPTY, RECORD, index_messages
from .postings import Vocabulary
from .sources import Source

logger = logging.getLogger(__name__)

PIECE = 256
"""The messages in each saved piece. A turn writes only the pieces that it added to."""

# Raise the number whenever terms or records come out differently, so that old pieces are not read.
_FORMAT = f"index:3:{Stemmer.version()}"


@dataclass(frozen=True)
class Pieces:
    """The index of a conversation's leading messages."""

    full: TextIndex = EMPTY
    """All of the full pieces."""
    last: TextIndex = EMPTY
    """The piece that is still filling."""

    @property
    def nbytes(self) -> int:
        """The memory that the index takes."""
        return self.full.nbytes + self.last.nbytes

    def first(self, size: int) -> TextIndex:
        """The index of the first `size` messages, exactly as if it had seen no others."""
        return TextIndex.join([self.full, self.last], merge=False).first(size)

    def caught_up(self, source: Source, vocabulary: Vocabulary) -> "Pieces":
        """The index with all of the source's messages. It reads only those not indexed before.

        A piece is saved when it fills. The last one is also saved on a first visit, which is
        enough to keep the next worker from reading it, and spares later turns a write.
        """
        known = len(self.full) + len(self.last)
        if known >= source.size:
            return self
        starts = range(len(self.full), source.size, PIECE)
        keys = [f"{_FORMAT}:{start}" for start in starts]
        far_behind = not known or source.size - known > PIECE
        notes = source.notes.get(keys) if source.notes and far_behind else [None] * len(keys)

        full, last = [self.full], self.last
        for start, key, note in zip(starts, keys, notes, strict=True):
            last = max(last, _loaded(note, min(source.stored - start, PIECE)), key=len)
            if start + len(last) < (stop := min(start + PIECE, source.size)):
                full, entries = [TextIndex.join(full)], source.read(start + len(last), stop)
                last = TextIndex.join([last, index_messages(entries, vocabulary, [*full, last])])
                if far_behind or len(last) == PIECE:
                    _save(source, key, last, stop)
            if len(last) == PIECE:
                full, last = [*full, last], EMPTY
        return Pieces(TextIndex.join(full), last)


def _loaded(note: bytes | None, most: int) -> TextIndex:
    """Up to `most` rows of a saved piece. A damaged one is as good as none: it is made again."""
    if note and most > 0:
        with suppress(zlib.error):
            piece = TextIndex.from_bytes(note, RECORD)
            return piece if len(piece) <= most else piece.first(most).compacted()
    return EMPTY


def _save(source: Source, key: str, piece: TextIndex, stop: int) -> None:
    try:
        if source.notes:
            source.notes.put({key: piece.to_bytes()}, covers=stop, rank=stop)
    except StoreError as error:
        logger.warning("The index was not saved, so the next worker will build it: %r", error)
