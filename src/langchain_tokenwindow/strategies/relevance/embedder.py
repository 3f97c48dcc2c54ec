"""Getting vectors from an embedding model, and never paying for one twice."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from langchain_core.embeddings import Embeddings

from langchain_tokenwindow import bridge
from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.transcript.entries import Notes

from .index import Floats, digest

BATCH = 64
# With the batch size, this keeps within OpenAI's limits for one input and for one request.
_CHARACTERS = 4000
_STORED = np.dtype("<f2")
_PROBE = "Which embedding model is this? 42 green ideas sleep furiously in Zürich."
_SAME_MODEL = 0.02  # Hosted models vary a little from call to call.


@dataclass(frozen=True)
class Embedder:
    """Gives unit vectors, rounded as they are stored, so that a restart changes no answer."""

    model: Embeddings
    timeout: float | None
    cache: SizedCache[bytes]
    notes: Notes | None

    def query(self, text: str) -> Floats:
        return _decode(self._embed_query(text))

    def documents(self, texts: Sequence[str], dimensions: int) -> list[Floats]:
        """One batch: from the notes, else from the cache, else from the model."""
        inputs = list(map(_input, texts))
        distinct = list(dict.fromkeys(inputs))
        if self.notes is None or not inputs:
            found = self._embed(distinct, dimensions)
        else:
            keys = {text: f"{self._prefix}:{digest(text).hex()}" for text in distinct}
            saved = zip(distinct, self.notes.get(list(keys.values())), strict=True)
            found = {text: vector for text, vector in saved if vector}
            if fresh := self._embed([text for text in distinct if text not in found], dimensions):
                self.notes.put({keys[text]: vector for text, vector in fresh.items()})
            found |= fresh
        return [_decode(found[text]) for text in inputs]

    def is_working(self) -> bool:
        """Whether the model takes a harmless text, so that a refusal was down to its input."""
        twins = self.model.embed_documents, self.model.aembed_documents
        try:
            bridge.run(bridge.call(*twins, [_PROBE], timeout=self.timeout))
        except Exception:
            return False
        return True

    def _embed(self, texts: list[str], dimensions: int) -> dict[str, bytes]:
        found = {text: vector for text in texts if (vector := self.cache.get(digest(text)))}
        if missing := [text for text in texts if text not in found]:
            twins = self.model.embed_documents, self.model.aembed_documents
            vectors = bridge.run(bridge.call(*twins, missing, timeout=self.timeout))
            encoded = _encode(vectors, (len(missing), dimensions))
            for text, vector in zip(missing, encoded, strict=True):
                self.cache.put(digest(text), vector, len(vector) + 300)
                found[text] = vector
        return found

    def _embed_query(self, text: str) -> bytes:
        twins = self.model.embed_query, self.model.aembed_query
        vector = bridge.run(bridge.call(*twins, _input(text), timeout=self.timeout))
        return _encode([vector], (1, len(vector)))[0]

    @cached_property
    def _prefix(self) -> str:
        """Where this model's vectors are in the notes.

        `Embeddings` has no name to go by, and a deployment or a local path can be pointed at
        another model. So a model is known by its vector for a fixed text.
        """
        assert self.notes is not None
        probe = self.cache.get(_PROBE) or self._embed_query(_PROBE)
        self.cache.put(_PROBE, probe, len(probe))
        slot = 0
        while True:
            key = f"embedding:{type(self.model).__name__}:{len(probe) // _STORED.itemsize}:{slot}"
            if (owner := self.notes.get([key])[0]) is None:
                self.notes.put({key: probe})
                owner = self.notes.get([key])[0] or probe  # Another worker may have come first.
            if np.linalg.norm(_decode(owner) - _decode(probe)) <= _SAME_MODEL:
                return key
            slot += 1


def _input(text: str) -> str:
    """A long text keeps both ends: a question often follows what was pasted."""
    if len(text) > _CHARACTERS:
        text = f"{text[: _CHARACTERS * 3 // 4]}\n{text[-_CHARACTERS // 4 :]}"
    return text.encode(errors="replace").decode()


def _encode(vectors: Any, shape: tuple[int, int]) -> list[bytes]:
    rows = np.asarray(vectors, np.float64)
    if rows.shape != shape or not rows.size:
        raise ValueError(f"expected vectors in the shape {shape}, got {rows.shape}")
    if not np.isfinite(rows).all():
        raise ValueError("expected finite numbers, got NaN or infinity")
    rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    return [row.tobytes() for row in rows.astype(_STORED)]


def _decode(vector: bytes) -> Floats:
    return np.frombuffer(vector, _STORED).astype(np.float32)
