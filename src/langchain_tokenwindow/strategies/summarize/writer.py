"""A job's work: bringing a conversation's summary up to the cut, batch by batch."""

import logging
import time
from contextlib import nullcontext
from dataclasses import dataclass

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.counting.overflow import read_overflow
from langchain_tokenwindow.models.chains import Step
from langchain_tokenwindow.strategies.asking import CutOffError, ask, call_config
from langchain_tokenwindow.strategies.base import Past
from langchain_tokenwindow.strategies.jobs import Job
from langchain_tokenwindow.strategies.lease import Lease
from langchain_tokenwindow.strategies.summarize.batches import Batch, next_batch
from langchain_tokenwindow.strategies.summarize.prompts import (
    HANDOVER,
    PROMPT,
    extension,
    shortening,
)
from langchain_tokenwindow.strategies.summarize.summaries import Summaries, Summary
from langchain_tokenwindow.transcript.quoting import clip_text, quote_summary

logger = logging.getLogger(__name__)

_FRAMING = 100  # The tokens of a summary request beyond its prompt, summary and messages.
_SMALLEST_BATCH = 64
_POLL = 0.1  # Seconds between looks at another worker's progress.
# Seconds until another worker's lease expires. A turn that is waiting would sooner pay twice.
_EXPIRY_IF_NEEDED, _EXPIRY = 30, 300


@dataclass(kw_only=True, eq=False)
class Writer:
    """Writes the summary for one cut.

    Attributes:
        past: The conversation at the cut.
        known: The best summary that the turn knows of.
        summaries: Where the conversation's summaries are kept.
        lease: Its lease, if it is in a store.
        model: The summariser.
        prompt: Its instructions.
        max_tokens: The summary's allowance.
        timeout: The seconds that a turn waits.
        needed: Whether the turn waits for this summary. If not, it is for a cut to come.
    """

    past: Past
    known: Summary
    summaries: Summaries
    lease: Lease | None
    model: Step
    prompt: str
    max_tokens: int
    timeout: float | None
    needed: bool

    def write(self, job: Job) -> Steps[None]:
        """Extend the best saved summary, unless another worker does. It is left in `job.result`."""
        while not self._take_lease():
            job.result = yield from self.summaries.find(self.known)
            if job.result.serves(self.past) or not self.needed:
                return
            yield from bridge.sleep(_POLL)
        with self.lease.released() if self.lease else nullcontext():
            job.result = yield from self.summaries.find(self.known)
            if not job.result.serves(self.past):
                yield from self._write_batches(job)

    def _take_lease(self) -> bool:
        return not self.lease or self.lease.take(_EXPIRY_IF_NEEDED if self.needed else _EXPIRY)

    def _write_batches(self, job: Job) -> Steps[None]:
        past, cut, start = self.past, len(self.past.evicted), job.result
        if start.covers >= cut:  # It was not written for this turn's focus.
            start = yield from self.summaries.find_earlier()
        capacity = past.capacity(self.model) - past.count(self._prompt(True) + (past.focus or ""))
        # The reply may be longer than the reserve.
        capacity -= _FRAMING + min(self.max_tokens, capacity // 4)
        position, offset, text = start.covers, 0, start.text
        while position < cut:
            previous = clip_text(text, capacity // 2, past.count)
            room = max(capacity - past.count(previous), _SMALLEST_BATCH)
            batch = next_batch(past, position, offset, room)
            try:
                if batch.lines:
                    text = yield from self._extended(job, previous, batch)
            except Exception as error:
                if read_overflow(error) is None or room <= _SMALLEST_BATCH:
                    raise
                capacity = min(capacity, past.count(previous) + batch.tokens) // 2
                continue
            position, offset = batch.position, batch.offset
            if position == cut:
                text = yield from self._shortened(job, text, capacity)
            logger.info("Summarised %d of %d evicted messages.", position, cut)
            if not offset:
                rank = int(time.time() * 1000) if past.focus else 0
                # It serves the turn even if saving it fails.
                job.result = Summary(
                    position, past.transcript.key(position), text, past.focus, rank
                )
                yield from self.summaries.save(job.result)
            if position < cut and not self._take_lease():
                return

    def _extended(self, job: Job, previous: str, batch: Batch) -> Steps[str]:
        """One summary of both. If it runs into the output limit, half as much is asked for."""
        prompt, focus = self._prompt(batch.has_tool_work), self.past.focus
        try:
            request = extension(previous, batch.lines, self._target, focus)
            return (yield from self._ask(job, prompt, request))
        except CutOffError:
            request = extension(previous, batch.lines, self._target // 2, focus)
            return (yield from self._ask(job, prompt, request))

    def _shortened(self, job: Job, text: str, capacity: int) -> Steps[str]:
        """Have a summary that is over its allowance rewritten, or the window would cut its middle.

        It is asked for once. If that fails, the long summary is still better than none.
        """
        count = self.past.count
        if not self.max_tokens <= (tokens := count(quote_summary(text))) <= capacity:
            return text
        try:
            request = shortening(text, tokens, self._target, self.past.focus)
            return min(text, (yield from self._ask(job, self.prompt, request)), key=count)
        except Exception as error:
            logger.warning("A summary that is too long could not be shortened: %r", error)
            return text

    def _ask(self, job: Job, prompt: str, request: str) -> Steps[str]:
        self.past.check()
        is_awaited = self.needed and time.monotonic() < job.deadline
        config = call_config(self.past.config, "summarize", in_background=not is_awaited)
        # A call goes on after its turn has stopped waiting, as it may yet give a summary.
        return ask(self.model, prompt, request, config, self.timeout and max(3 * self.timeout, 10))

    def _prompt(self, has_tool_work: bool) -> str:
        return PROMPT + HANDOVER if has_tool_work and self.prompt == PROMPT else self.prompt

    @property
    def _target(self) -> int:
        """Less than the allowance, since models overshoot."""
        return self.max_tokens * 3 // 4
