"""One conversation's embeddings, and how near each is to a question's."""

import logging
from collections.abc import Sequence

import numpy as np
from langchain_core.messages import BaseMessage

from .embedder import BATCH, Embedder
from .index import Flags, Floats, quotable_text

logger = logging.getLogger(__name__)


class Vectors:
    """A row for each message, of zeros where there is nothing to quote."""

    def __init__(self, dimensions: int) -> None:
        self.dimensions = dimensions
        self._rows = np.zeros((0, dimensions), np.float32)
        self._size = 0
        self._failed_at: int | None = None
        # Half-precision values add exactly in doubles, so the order of additions cannot show.
        self._total = np.zeros(dimensions, np.float64)

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes

    def catch_up(self, messages: Sequence[BaseMessage], size: int, embedder: Embedder) -> None:
        """Embed what is new. Batches that are done stay done if a later one fails."""
        if size > len(self._rows):
            grown = np.zeros((size + size // 8, self.dimensions), np.float32)
            grown[: self._size] = self._rows[: self._size]
            self._rows = grown
        for start in range(self._size, size, BATCH):
            end = min(start + BATCH, size)
            page = enumerate(map(quotable_text, messages[start:end]), start)
            if texts := {position: text for position, text in page if text}:
                again, self._failed_at = self._failed_at == start, start
                self._fill(texts, embedder, sift=again)
            self._total += self._rows[start:end].sum(axis=0, dtype=np.float64)
            self._size = end

    def _fill(self, texts: dict[int, str], embedder: Embedder, *, sift: bool) -> None:
        """With `sift`, find any text that the model always refuses, and leave it without."""
        try:
            self._rows[list(texts)] = embedder.documents(list(texts.values()), self.dimensions)
        except Exception as error:
            if not sift or isinstance(error, TimeoutError) or not embedder.is_working():
                raise
            items = list(texts.items())
            if len(items) == 1:
                logger.warning("Message %d is matched by its words alone: %r", items[0][0], error)
                return
            for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                self._fill(dict(half), embedder, sift=True)

    def similarity(self, query: Floats, quotable: Flags) -> Floats:
        """From 0 to 1. Some models call any two texts 0.1 alike and others 0.8, so both the order
        and the scale are taken relative to the conversation's mean vector.
        """
        size = len(quotable)
        rows = self._rows[:size]
        total = self._total - self._rows[size : self._size].sum(axis=0, dtype=np.float64)
        mean = (total / quotable.sum()).astype(np.float32)
        to_query, to_mean = rows @ query, rows @ mean
        usual, square = mean @ query, mean @ mean
        # The cosine about the mean, but for a constant factor, without a centred copy of the rows.
        centred = to_query - to_mean - usual + square
        centred /= np.sqrt(np.maximum(1 - 2 * to_mean + square, 1e-4))
        centred = np.maximum(centred, 0) * (quotable & (to_query > usual + 1e-3))
        # The nearest scores by how far its plain cosine is from the usual one towards 1.
        height = (to_query.max() - usual) / max(1 - usual, 0.05)
        similarity: Floats = centred * np.float32(height / max(centred.max(), 1e-9))
        return similarity
