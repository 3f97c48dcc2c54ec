"""The background job that has a model read an owner's unread messages, in batches."""

import json
import logging
import time
from dataclasses import dataclass
from typing import NamedTuple

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.models.chains import Step
from langchain_tokenwindow.stores.types import HistoryChangedError
from langchain_tokenwindow.stores.withheld import withhold
from langchain_tokenwindow.strategies.asking import (
    ask,
    call_config,
    is_refusal,
)
from langchain_tokenwindow.strategies.base import Past
from langchain_tokenwindow.strategies.facts.ledger import Fact, Ledger, LedgerEntry
from langchain_tokenwindow.strategies.facts.prompt import PROMPT, Answer, parse, request
from langchain_tokenwindow.strategies.facts.sources import Said, Sources, Unread
from langchain_tokenwindow.strategies.jobs import Job, jobs
from langchain_tokenwindow.strategies.lease import Lease
from langchain_tokenwindow.transcript.quoting import clip_text

logger = logging.getLogger(__name__)

TURNS_A_CALL = 8
"""The fewest unread messages that are worth a call."""

_LARGEST_BATCH = 32
_MESSAGE_TOKENS = 4000  # A longer message keeps its head and its tail.
_LINE_TOKENS = 64  # About what a fact takes in a request, and more than a message's tag does.
_CALL_SECONDS = 300
_SWEEP_SECONDS = 86_400
_LEASE, _PROGRESS = "facts-lease", "facts-progress"


class Progress(NamedTuple):
    """What one job leaves for the next, in one of the owner's notes.

    Attributes:
        failed_at: How many messages were unread when the last call failed, or 0 if it did not.
        swept: When all of the owner's conversations were last searched. Those that are imported
            or change hands keep their old dates, so a search of the newest does not find them.
    """

    failed_at: int = 0
    swept: float = 0


@dataclass(frozen=True)
class Reader:
    """Reads for one owner.

    Attributes:
        past: The turn that started the job.
        sources: The owner's messages.
        model: The model to ask.
        max_facts: The most facts to keep.
    """

    past: Past
    sources: Sources
    model: Step
    max_facts: int

    def read(self, job: Job) -> Steps[None]:
        """Read all that is due, unless another worker is doing so."""
        store, owner = self.sources.store, self.sources.owner
        lease = Lease(
            lambda: store.get_owner_notes(owner, [_LEASE])[0],
            lambda value, rank: store.put_owner_notes(owner, {_LEASE: value}, rank=rank),
            f"{jobs().process}-{id(store)}",
        )
        if lease.take(_CALL_SECONDS):
            with lease.released():
                yield from self._read_batches(lease)

    def _read_batches(self, lease: Lease) -> Steps[None]:
        (saved,) = self.sources.store.get_owner_notes(self.sources.owner, [_PROGRESS])
        failed_at, swept = Progress(*json.loads(saved or "[]"))
        unread = self.sources.unread()
        if sweeps := len(unread) > _LARGEST_BATCH or time.time() > swept + _SWEEP_SECONDS:
            unread = self.sources.unread(everywhere=True)
        if failed_at <= len(unread) < failed_at + TURNS_A_CALL:
            return  # A failed call is tried again only after as many new turns as any other needs.
        while len(unread) >= TURNS_A_CALL and lease.take(_CALL_SECONDS):
            size = min(max(self._room // _MESSAGE_TOKENS, TURNS_A_CALL), _LARGEST_BATCH)
            batch = unread[: TURNS_A_CALL if failed_at else size]
            try:
                yield from self._read_batch(batch)
            except HistoryChangedError:
                raise
            except Exception as error:
                if not (failed_at and is_refusal(error)):
                    self._save(Progress(len(unread), swept))
                    raise
                # Otherwise one message would keep all later ones from being read.
                logger.warning("The model refuses to read %d messages for facts.", len(batch))
            self.sources.mark_read(batch)
            unread, failed_at = unread[len(batch) :], 0
        self._save(Progress(0, time.time() if sweeps else swept))

    def _save(self, progress: Progress) -> None:
        note, rank = {_PROGRESS: json.dumps(progress).encode()}, time.time_ns() // 1000
        self.sources.store.put_owner_notes(self.sources.owner, note, rank=rank)

    @property
    def _room(self) -> int:
        """The tokens that a request has for messages."""
        fixed = self.past.count(PROMPT) + _LINE_TOKENS * self.max_facts
        return max(self.past.capacity(self.model) - fixed, 2 * _LINE_TOKENS * TURNS_A_CALL)

    def _read_batch(self, batch: list[Unread]) -> Steps[None]:
        past, ledger = self.past, Ledger(self.sources)
        limit = min(self._room // len(batch) - _LINE_TOKENS, _MESSAGE_TOKENS)
        labelled = {f"M{number}": unread for number, unread in enumerate(batch, 1)}
        messages = {
            label: (said, clip_text(said.message.text, limit, past.count))
            for label, said in self._load(labelled).items()
        }
        facts = {f"F{number}": fact for number, fact in enumerate(ledger.facts(), 1)}
        # They are loaded again just before the call, so that none is sent after an erasure.
        if not self._load(labelled):
            return
        config = call_config(past.config, "facts", in_background=True)
        asked = request(past, facts, messages, self.max_facts)
        reply = yield from ask(self.model, PROMPT, asked, config, _CALL_SECONDS)
        self._apply(parse(reply, [*facts], [*messages]), facts, self._load(labelled))

    def _load(self, batch: dict[str, Unread]) -> dict[str, Said]:
        return {label: said for label in batch if (said := self.sources.load(batch[label]))}

    def _apply(self, answer: Answer, facts: dict[str, Fact], sources: dict[str, Said]) -> None:
        ledger, new = Ledger(self.sources), list[LedgerEntry]()
        for noted in answer.facts:
            source = sources.get(noted.message)
            old = [facts[label] for label in noted.replaces if label in facts]
            # A message that is read late, as from an import, does not undo a newer one.
            if source and not any(f.time and f.time.timestamp() > source.seconds for f in old):
                new.append(
                    LedgerEntry.of(" ".join(noted.text.split()), source, [f.id for f in old])
                )
                facts[noted.id] = new[-1].fact(source)
        ledger.add(new, [facts[i].id for i in answer.drop if i in facts], self.max_facts)
        ledger.forget([facts[label].id for label in answer.forget if label in facts])
        for said in filter(None, map(sources.get, answer.forget)):
            withhold(self.sources.store, self.sources.owner, said.session_id, said.position)
