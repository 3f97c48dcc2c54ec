"""All the messages that one turn may quote, as the rows of one index."""

from collections import Counter
from collections.abc import Mapping

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.strategies.base import Past, Quote
from langchain_tokenwindow.transcript.messages import plain_text
from langchain_tokenwindow.transcript.transcript import Memo

from .bm25 import Flags, TextIndex
from .columns import Columns
from .owner import Owner
from .passages import chunks
from .pieces import Pieces
from .postings import Rows, Vocabulary
from .sources import Evicted, Source


class Corpus:
    """The owner's other conversations, if there is an owner, and then this one's evicted part.

    Attributes:
        owner: Has the other conversations.
        sources: The conversations, in the order of their rows.
        starts: The first row of each.
        memo: Data that is derived from the rows. With an owner it is the owner's, so that it goes
            when any of the conversations is deleted.
        columns: A row for each message.
        quotable: The rows that have text, and that the window does not send in any case.
    """

    def __init__(self, past: Past, owner: Owner | None) -> None:
        self._past, self.owner, evicted = past, owner, Evicted(past)
        self.sources: list[Source] = [*(owner.sources if owner else ()), evicted]
        self.starts = owner.starts if owner else [0]
        self.memo: Memo = owner.known.memo if owner else past.memo()
        key = past.session_id, past.transcript.key(evicted.size)
        columns: Columns | None = self.memo.get("columns")
        if columns is None or columns.key != key:
            columns = self.memo["columns"] = Columns(self._index(evicted), self.starts, key)
        self.columns = columns
        self.quotable: Flags = columns.quotable.copy()
        self.quotable[[self.starts[-1] + at for at in past.pinned if at < evicted.size]] = False

    def load(self, rows: Rows) -> None:
        """Fetch those of the rows that are this conversation's in one trip to its store."""
        positions = rows - self.starts[-1]
        self._past.transcript.load(positions[positions >= 0].tolist())

    def read(self, row: int, score: float = 0) -> tuple[Quote, BaseMessage] | None:
        """A row's quote and message, or `None` if it is not to be quoted or has gone meanwhile."""
        if not self.quotable[row]:
            return None
        if (position := row - self.starts[-1]) >= 0:
            return Quote(position, score), self._past.evicted[position]
        assert self.owner
        source, position = self.owner.locate(row)
        if (entry := source.entry(position)) is None or source.withholds(entry):
            return None
        message, time = entry
        # A fork has copies of this conversation's messages, and the model sees the recent ones.
        if (at := self._recent.get(entry.text)) is not None and self._past.time(at) == time:
            return None
        session_id, last = source.listing.session_id, position == source.size - 1
        # A title may well repeat a message that its owner has had forgotten.
        name = session_id if source.withholds_any else self._names[session_id]
        return Quote(position, score, source=name, message=message, time=time, last=last), message

    def best_chunk(self, row: int, text: str, weights: Mapping[str, float]) -> range:
        """Where in a row's text to look for a passage. A huge text is indexed once for this."""
        if len(spans := chunks(len(text))) == 1:
            return spans[0]
        memo = self.memo if row < self.starts[-1] else self._past.memo()
        if (key := f"chunks:{self.columns.hash[row]}:{len(text)}") not in memo:
            memo[key] = TextIndex.of(text[span.start : span.stop] for span in spans)
        return spans[int(memo[key].match(weights).coverage().argmax())]

    def _index(self, evicted: Evicted) -> TextIndex:
        memo = self._past.memo()
        memo["index"] = memo.get("index", Pieces()).caught_up(evicted, Vocabulary())
        others = [self.owner.index()] if self.owner else []
        return TextIndex.join([*others, memo["index"].first(evicted.size)], merge=False)

    @cached_property
    def _recent(self) -> dict[str, int]:
        """The position of each recent message, by its text."""
        texts = map(plain_text, self._past.recent)
        return {text: at for at, text in enumerate(texts, len(self._past.evicted))}

    @cached_property
    def _names(self) -> dict[str, str]:
        """What each other conversation is called, by its id. Titles that are alike are numbered."""
        names, seen = {}, Counter[str]()
        for source in self.owner.sources if self.owner else ():
            seen[name := source.listing.title or source.listing.session_id] += 1
            names[source.listing.session_id] = name if seen[name] == 1 else f"{name} ({seen[name]})"
        return names
