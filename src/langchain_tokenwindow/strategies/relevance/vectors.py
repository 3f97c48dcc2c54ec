"""One conversation's embeddings, and how near each is to a question's."""

from collections.abc import Sequence

import numpy as np
from langchain_core.messages import BaseMessage

from .embedder import BATCH, Embedder
from .index import Floats, quotable_text


class Vectors:
    """A row for each message, of zeros where there is nothing to quote."""

    def __init__(self, dimensions: int) -> None:
        self._rows = np.zeros((0, dimensions), np.float32)
        self._size = 0
        # Half-precision values add exactly in doubles, so the order of additions cannot show.
        self._total = np.zeros(dimensions, np.float64)

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes + self._total.nbytes

    def catch_up(self, messages: Sequence[BaseMessage], size: int, embedder: Embedder) -> None:
        """Embed what is new. Batches that are done stay done if a later one fails."""
        if size > len(self._rows):
            grown = np.zeros((size + size // 8, len(self._total)), np.float32)
            grown[: self._size] = self._rows[: self._size]
            self._rows = grown
        for start in range(self._size, size, BATCH):
            end = min(start + BATCH, size)
            page = enumerate(map(quotable_text, messages[start:end]), start)
            if texts := {position: text for position, text in page if text}:
                self._rows[list(texts)] = embedder.documents(list(texts.values()))
            self._total += self._rows[start:end].sum(axis=0, dtype=np.float64)
            self._size = end

    def similarity(self, query: Floats, size: int) -> Floats:
        """Cosines about the conversation's mean, and 0 for any that is no nearer than the mean.

        Taking the mean away removes what all the messages share, be it their subject or a bias
        of the model, so that the same thresholds serve every model.
        """
        rows = self._rows[:size]
        total = self._total - self._rows[size : self._size].sum(axis=0, dtype=np.float64)
        mean = (total / size).astype(np.float32)
        to_query, to_mean = rows @ query, rows @ mean
        usual, square = mean @ query, mean @ mean
        lengths = np.sqrt(np.maximum((1 - 2 * to_mean + square) * (1 - 2 * usual + square), 1e-4))
        cosines: Floats = np.maximum(to_query - to_mean - usual + square, 0) / lengths
        cosines[to_query <= max(usual, 0) + 1e-3] = 0
        return cosines
