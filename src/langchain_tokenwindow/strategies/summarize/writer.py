"""A job's work: bringing a conversation's summary up to the cut, batch by batch."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass

from langchain_core.runnables import RunnableConfig

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.counting import read_overflow
from langchain_tokenwindow.strategies.base import Past
from langchain_tokenwindow.strategies.summarize.batches import next_batch
from langchain_tokenwindow.strategies.summarize.jobs import CALLS_A_TURN, Job, jobs
from langchain_tokenwindow.strategies.summarize.lease import Lease
from langchain_tokenwindow.strategies.summarize.summaries import Summaries, Summary
from langchain_tokenwindow.strategies.summarize.summariser import Summariser, background_config
from langchain_tokenwindow.transcript.quoting import clip_text, quote_summary

logger = logging.getLogger(__name__)

_FRAMING = 80  # The tokens of a summary request beyond its prompt, summary and messages.
_SMALLEST_BATCH = 64
_FIRST_POLL, _LONGEST_POLL = 0.02, 0.5  # Seconds between looks at another worker's progress.


@dataclass(kw_only=True)
class Writer:
    """Does one job.

    Attributes:
        job: Where progress is shown.
        past: The conversation at the cut.
        summaries: Where its summaries are kept.
        lease: Its lease, if it is in a store.
        summariser: The model to ask.
        config: The config of a call that the turn waits for.
        timeout: The seconds that a turn waits.
    """

    job: Job
    past: Past
    summaries: Summaries
    lease: Lease | None
    summariser: Summariser
    config: RunnableConfig
    timeout: float | None

    def write(self, known: Summary) -> Steps[None]:
        """Extend the best saved summary, or `known`, unless another worker does so first."""
        self.job.summary = known
        try:
            yield from self._wait_for_other_workers()
            if not self._is_done:
                yield from self._write_batches()
        except Exception:
            if self.lease:
                self.lease.release(failed=True)
            raise
        if self.lease:
            self.lease.release(failed=False)

    @property
    def _is_done(self) -> bool:
        return self.job.summary.covers >= len(self.past.evicted)

    @property
    def _grace(self) -> float:
        """How long a call may go on after it has timed out, as it may yet give a summary."""
        return max(2 * self.timeout, 10) if self.timeout else math.inf

    def _wait_for_other_workers(self) -> Steps[None]:
        """Follow what others save, until the summary is done or it is this job's turn."""
        job, lease, pause = self.job, self.lease, _FIRST_POLL
        job.summary = yield from self.summaries.find(job.summary)
        while lease and not self._is_done:
            acquired = lease.acquire()
            if (found := (yield from self.summaries.find(job.summary))) != job.summary:
                job.advance(found)
            if acquired or self._is_done:
                return
            if lease.other_failed:
                raise RuntimeError("the summariser failed on another worker")
            if time.monotonic() > job.deadline + self._grace:
                raise TimeoutError
            yield from bridge.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL)

    def _write_batches(self) -> Steps[None]:
        past, job = self.past, self.job
        capacity = past.capacity(self.summariser.model) - past.count(self.summariser.prompt)
        # The reply may be longer than the reserve.
        capacity -= _FRAMING + min(self.summariser.max_tokens, capacity // 4)
        position = job.summary.covers
        offset, text = (yield from self.summaries.find_partial(position)) or (0, job.summary.text)
        while position < len(past.evicted) and self._may_go_on():
            previous = clip_text(text, capacity // 2, past.count)
            room = max(capacity - past.count(previous), _SMALLEST_BATCH)
            batch = next_batch(past, position, offset, room)
            try:
                if batch.lines:
                    text = yield from self._ask(self.summariser.extension(previous, batch.lines))
            except Exception as error:
                if read_overflow(error) is None or room <= _SMALLEST_BATCH:
                    raise
                capacity = min(capacity, past.count(previous) + batch.tokens) // 2
                continue
            position, offset = batch.position, batch.offset
            if position == len(past.evicted):
                text = yield from self._shortened(text, capacity)
            logger.info("Summarised %d of %d evicted messages.", position, len(past.evicted))
            yield from self._save(position, offset, text)

    def _may_go_on(self) -> bool:
        """Work that no turn waits for stops if the process is busy, or if it cannot be saved."""
        if self.job.awaited and self.job.calls < CALLS_A_TURN:
            return True
        is_first = self.job.calls == 0  # It was let in when the job was started.
        can_save = self.lease is None or self.lease.held
        return can_save and (is_first or not jobs().are_busy(self.job.caller))

    def _shortened(self, text: str, capacity: int) -> Steps[str]:
        """Have a summary that is over its allowance rewritten, or the window would cut its middle.

        It is asked for once. If that fails, the long summary is still better than none.
        """
        count = self.past.count
        if not self.summariser.max_tokens <= (tokens := count(quote_summary(text))) <= capacity:
            return text
        try:
            shorter = yield from self._ask(self.summariser.shortening(text, tokens))
        except Exception as error:
            logger.warning("A summary that is too long could not be shortened: %r", error)
            return text
        return min(text, shorter, key=count)

    def _ask(self, request: str) -> Steps[str]:
        """Call the summariser, and keep the lease alive meanwhile."""
        job, lease = self.job, self.lease
        awaited = job.awaited and job.calls < CALLS_A_TURN
        config = self.config if awaited else background_config(self.config)
        limit = self.timeout and self.timeout + self._grace
        give_up = time.monotonic() + (limit or math.inf)
        reply = yield from bridge.start(self.summariser.ask(request, config, limit))
        while True:
            left = give_up - time.monotonic()
            with suppress(TimeoutError):
                yield from bridge.wait(reply, min(left, lease.renew_in if lease else 3600))
            if reply.done() or time.monotonic() >= give_up:
                return reply.result(0)
            if lease:
                lease.renew()

    def _save(self, position: int, offset: int, text: str) -> Steps[None]:
        """Save a batch's result, unless one of the messages was removed while it was written."""
        summary = self.job.summary if offset else Summary(position, self.past.key(position), text)
        if self.lease is None or self.lease.renew():
            self.job.summary = summary  # It serves the turn even if saving it fails.
            if offset:
                yield from self.summaries.save_partial(position, offset, text)
            else:
                yield from self.summaries.save(summary)
        self.job.advance(summary)
