"""Where a conversation's summary is kept, and how it is known to belong to that conversation."""

import json
from dataclasses import asdict, dataclass
from hashlib import blake2b
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.stores import BaseStore

from langchain_tokenwindow.cache import SizedCache
from langchain_tokenwindow.strategies.base import Past
from langchain_tokenwindow.transcript.messages import plain_text, role

CACHE_BYTES = 32 * 2**20
_KEY = "summary"
_DIGEST_BYTES = 20


@dataclass(frozen=True)
class Summary:
    covers: int = 0
    """How many messages, from the first."""
    text: str = ""
    digest: str = ""
    """Of those messages. Not needed in a store, where they cannot change."""

    @property
    def nbytes(self) -> int:
        return 256 + 2 * len(self.text)


class _Digests(list[bytes]):
    """Entry `n` is the digest of the first `n` messages: what they say, without ids."""

    @property
    def nbytes(self) -> int:
        return 64 * len(self)


class Summaries:
    """One conversation's summaries, for the length of a request."""

    def __init__(
        self, past: Past, prompt: str, cache: BaseStore[str, Any] | None, local: SizedCache[bytes]
    ) -> None:
        self._past, self._cache, self._local = past, cache, local
        self._memo = past.memo()
        self._prompt = _digest(b"", prompt).hex()[:8]
        self._best = Summary()

    def in_memory(self) -> Summary:
        """The best summary found so far, for when storage has failed."""
        return self._best

    def latest(self) -> Summary:
        """The summary that covers the most of this conversation."""
        past = self._past
        if past.state is not None and _KEY in past.state:
            self._consider(Summary(**past.state[_KEY]))
        if self._best.covers < len(past.evicted):
            self._consider(self._memo.get(_KEY, Summary()))
        if self._best.covers < len(past.evicted):
            if past.notes is None:
                self._search()
            elif saved := past.notes.get([_KEY])[0]:
                self._consider(Summary(**json.loads(saved)))
        return self._adopt(self._best)

    def add(self, covers: int, text: str) -> Summary:
        notes = self._past.notes
        summary = self._adopt(Summary(covers, text, "" if notes else self._digest(covers)))
        value = json.dumps(asdict(summary)).encode()
        if notes:
            notes.put({_KEY: value}, rank=covers)
        elif self._cache is None:
            self._local.put(self._key(covers), value, 256 + len(value))
        else:
            self._cache.mset([(self._key(covers), value)])
        return summary

    def _adopt(self, summary: Summary) -> Summary:
        self._best = self._memo[_KEY] = summary
        if self._past.state is not None and summary.covers:
            self._past.state[_KEY] = asdict(summary)
        return summary

    def _consider(self, summary: Summary) -> None:
        if summary.covers > self._best.covers and (
            self._past.notes or summary.digest == self._digest(summary.covers)
        ):
            self._best = summary

    def _search(self) -> None:
        """Look the evicted prefixes up in the cache, longest first."""
        lengths = range(len(self._past.evicted), self._best.covers, -1)
        for start in range(0, len(lengths), 512):
            keys = [self._key(length) for length in lengths[start : start + 512]]
            if self._cache is None:
                values = [self._local.get(key) for key in keys]
            else:
                values = self._cache.mget(keys)
            if value := next(filter(None, values), None):
                self._consider(Summary(**json.loads(value)))
                return

    def _key(self, length: int) -> str:
        return f"tokenwindow-summary-{self._prompt}-{self._digest(length)}"

    def _digest(self, length: int) -> str:
        evicted, recent = self._past.evicted, self._past.recent
        if length > len(evicted) + len(recent):
            return ""
        digests = self._memo.setdefault("digests", _Digests([b""]))
        if len(digests) <= len(evicted):
            for message in evicted[len(digests) - 1 :]:
                digests.append(_chain(digests[-1], message))
        digest: bytes = digests[min(length, len(evicted))]
        for message in recent[: max(length - len(evicted), 0)]:
            digest = _chain(digest, message)
        return digest.hex()


def _chain(digest: bytes, message: BaseMessage) -> bytes:
    speaker = role(message)
    return _digest(digest, speaker if speaker == "system" else f"{speaker}:{plain_text(message)}")


def _digest(before: bytes, text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return blake2b(data, key=before, digest_size=_DIGEST_BYTES).digest()
