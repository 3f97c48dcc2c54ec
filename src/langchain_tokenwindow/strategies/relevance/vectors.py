"""A conversation's embeddings, and how near each is to a question's."""

import logging
from collections.abc import Sequence

import numpy as np

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.stores.types import StoreError

from .bm25 import Floats
from .embedder import Embedder
from .sources import ListingChangedError, Source

logger = logging.getLogger(__name__)

BATCH = 64


class Vectors:
    """A vector for each leading message of a conversation.

    They are kept in blocks of up to `BATCH`. A block is replaced whole, by a longer one, so two
    requests can fill them without a lock. A message that has no vector has zeros.

    Attributes:
        dimensions: The length of each vector.
        size: How many messages are done.
    """

    def __init__(self, dimensions: int) -> None:
        self.dimensions = dimensions
        self._blocks: dict[int, Floats] = {}
        self.size = 0
        self._failed_at: int | None = None

    @property
    def nbytes(self) -> int:
        """The memory that the vectors take."""
        return 300 + 4 * self.dimensions * self.size

    def add_batch(self, source: Source, embedder: Embedder) -> Steps[None]:
        """Embed the next messages. Batches that are done stay done if a later one fails."""
        start = self.size
        base = start - start % BATCH
        stop = min(base + BATCH, source.size)
        rows = np.zeros((stop - base, self.dimensions), np.float32)
        if start > base:
            rows[: start - base] = self._blocks[base][: start - base]
        entries = enumerate(source.read(start, stop), start - base)
        if texts := {row: text for row, entry in entries if (text := entry.text)}:
            try:
                rows[list(texts)] = yield from self._embed(
                    list(texts.values()), source, stop, embedder, isolate=self._failed_at == start
                )
            except Exception:
                self._failed_at = start
                raise
        if stop > self.size:
            self._blocks[base], self.size = rows, stop

    def _embed(
        self, texts: list[str], source: Source, stop: int, embedder: Embedder, *, isolate: bool
    ) -> Steps[list[Floats]]:
        """With `isolate`, find any text that the model always refuses, and give it zeros."""
        try:
            return (yield from embedder.documents(texts, self.dimensions, source, stop))
        except Exception as error:
            if not isolate or isinstance(error, TimeoutError | StoreError | ListingChangedError):
                raise
            yield from embedder.probe()
            if len(texts) == 1:
                logger.warning("A message is matched by its words alone: %r", error)
                return [np.zeros(self.dimensions, np.float32)]
        found: list[Floats] = []
        for half in (texts[: len(texts) // 2], texts[len(texts) // 2 :]):
            found += yield from self._embed(half, source, stop, embedder, isolate=True)
        return found

    def blocks(self, size: int) -> list[Floats]:
        """The blocks of the first `size` messages, with zeros for those not yet embedded."""
        known = min(size, self.size)
        blocks = [self._blocks[base][: known - base] for base in range(0, known, BATCH)]
        return [*blocks, np.broadcast_to(np.float32(0), (size - known, self.dimensions))]


def similarity(blocks: Sequence[Floats], query: Floats) -> Floats:
    """How near each row is to the query, from 0 to 1.

    Some models call any two texts 0.1 alike and others 0.8, so both the order and the scale are
    taken relative to the mean vector.
    """
    total = np.sum([block.sum(axis=0) for block in blocks], axis=0)
    both = np.stack([query, total], axis=1)
    to_query, to_total = np.concatenate([block @ both for block in blocks]).T
    embedded = (to_query != 0) | (to_total != 0)
    count = int(embedded.sum()) or 1
    to_mean, usual, square = to_total / count, total @ query / count, total @ total / count**2
    # The cosine about the mean, but for a constant factor, without a centred copy of the rows.
    centred = (to_query - to_mean - usual + square) / np.sqrt(
        np.maximum(1 - 2 * to_mean + square, 1e-4)
    )
    centred = np.maximum(centred, 0) * (embedded & (to_query > usual + 1e-3))
    # The nearest scores by how far its plain cosine is from the usual one towards 1.
    height = (to_query.max() - usual) / max(1 - usual, 0.05)
    scaled: Floats = (centred * (height / max(centred.max(), 1e-9))).astype(np.float32)
    return scaled
