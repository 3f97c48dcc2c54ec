"""Getting vectors from an embedding model, and never paying for one twice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from langchain_core.embeddings import Embeddings

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.transcript.transcript import Notes

from .bm25 import Floats
from .index import text_hash
from .sources import Source, Stored

# With the batch size, this keeps within OpenAI's limits for one input and for one request.
_CHARACTERS = 4000
_STORED = np.dtype("<f2")
_PROBE = "Which embedding model is this? 42 green ideas sleep furiously in Zürich."
_SAME_MODEL = 0.02  # Hosted models vary a little from call to call.
_ENTRY_BYTES = 300


@dataclass(frozen=True)
class Embedder:
    """Gives unit vectors, rounded as they are stored, so that a restart changes no answer.

    Attributes:
        model: The user's embedding model.
        timeout: The seconds to wait for one call.
        cache: Vectors by their text's hash. A stored conversation's stay out of it, so that
            they go when it is cleared.
        check: Raises if the turn's own conversation has gone. It is called before every call.
    """

    model: Embeddings
    timeout: float | None
    cache: SizedCache[bytes]
    check: Callable[[], None]

    def query(self, text: str) -> Steps[bytes]:
        """The vector of a question, as it would be stored. See `decode`."""
        vector = yield from self._call("embed_query", _input(text))
        return _encode([vector], (1, len(vector)))[0]

    def documents(
        self, texts: Sequence[str], dimensions: int, source: Source, covers: int
    ) -> Steps[list[Floats]]:
        """The vectors of one batch of texts, which are among a source's first `covers` messages."""
        inputs = list(map(_input, texts))
        hashes = {text: text_hash(text) for text in inputs}
        if notes := source.notes:
            prefix = yield from self._prefix(notes)
            keys = {text: f"{prefix}:{hashes[text].hex()}" for text in hashes}
            kept = notes.get(list(keys.values()))
        else:
            kept = list(map(self.cache.get, hashes.values()))
        found = {text: vector for text, vector in zip(hashes, kept, strict=True) if vector}

        if missing := [text for text in hashes if text not in found]:
            if isinstance(source, Stored):
                source.check()
            given = yield from self._call("embed_documents", missing)
            vectors = _encode(given, (len(missing), dimensions))
            found.update(zip(missing, vectors, strict=True))
            if notes:
                notes.put({keys[text]: found[text] for text in missing}, covers=covers)
            else:
                for text in missing:
                    self.cache.put(hashes[text], found[text], len(found[text]) + _ENTRY_BYTES)
        return [decode(found[text]) for text in inputs]

    def probe(self) -> Steps[None]:
        """Embed a harmless text. If that raises too, a refusal was not down to its input."""
        yield from self._call("embed_documents", [_PROBE])

    def _call(self, method: str, given: str | list[str]) -> Steps[Any]:
        """Call one of the model's methods, or its async twin for an async caller."""
        self.check()
        blocking, awaitable = getattr(self.model, method), getattr(self.model, f"a{method}")
        if getattr(type(self.model), f"a{method}") is getattr(Embeddings, f"a{method}"):
            # LangChain's own twin would fill the loop's default pool, which other turns need.
            awaitable = partial(bridge.offload_slow, blocking)
        return bridge.call(blocking, awaitable, given, timeout=self.timeout)

    def _prefix(self, notes: Notes | Stored) -> Steps[str]:
        """Where this model's vectors are in a conversation's notes.

        `Embeddings` has no name to go by, and a deployment or a local path can be pointed at
        another model. So a model is known by its vector for a fixed text.
        """
        probe = self.cache.get(_PROBE) or (yield from self.query(_PROBE))
        self.cache.put(_PROBE, probe, len(probe))
        slot = 0
        while True:
            key = f"embedding:{type(self.model).__name__}:{len(probe) // _STORED.itemsize}:{slot}"
            if (taken := notes.get([key])[0]) is None:
                notes.put({key: probe}, covers=0)
                taken = notes.get([key])[0] or probe  # Another worker may have come first.
            if np.linalg.norm(decode(taken) - decode(probe)) <= _SAME_MODEL:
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


def decode(vector: bytes) -> Floats:
    """The numbers of a stored vector."""
    return np.frombuffer(vector, _STORED).astype(np.float32)
