"""One request's dealings with its conversation's summary: finding it, or having it written."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass

from langchain_core.runnables import RunnableConfig

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.strategies.base import Past
from langchain_tokenwindow.strategies.summarize.jobs import (
    CALLS_A_TURN,
    Job,
    jobs,
    wait_for_change,
)
from langchain_tokenwindow.strategies.summarize.lease import Lease
from langchain_tokenwindow.strategies.summarize.state import Ahead, read_ahead, write_ahead
from langchain_tokenwindow.strategies.summarize.summaries import (
    Summaries,
    Summary,
    closest,
    length_of,
    saved_length,
)
from langchain_tokenwindow.strategies.summarize.summariser import Summariser
from langchain_tokenwindow.strategies.summarize.writer import Writer

_NAMES_BACK = 256  # How many messages a list may grow by and still find its last job.
_IN_BACKGROUND = "Summarising goes on in the background."


@dataclass(kw_only=True)
class Turn:
    """Gets the summary for one `Past`.

    Attributes:
        past: The conversation at the cut.
        summary: The best that is known so far.
        summaries: Where the conversation's summaries are kept.
        summariser: The model to ask.
        config: The config of a call that the turn waits for.
        timeout: The most seconds to wait.
        fingerprint: Stands for the options that shape a summary.
        strategy_id: Tells the strategy from others in this process.
    """

    past: Past
    summary: Summary
    summaries: Summaries
    summariser: Summariser
    config: RunnableConfig
    timeout: float | None
    fingerprint: str
    strategy_id: str

    def catch_up(self) -> Steps[str | None]:
        """Bring `summary` up to the cut, if the turn can wait for that. Gives any problem."""
        self.summary = yield from self.summaries.find(self.summary)
        deadline, calls = time.monotonic() + (self.timeout or math.inf), 0
        while not self._is_covered:
            if calls >= CALLS_A_TURN:
                yield from self._join_or_start(needed=False)
                return _IN_BACKGROUND
            job, before = yield from self._join_or_start(needed=True)
            if job is None or job.encloses_caller:
                return self._why_not_waiting()
            problem = yield from self._follow(job, before + CALLS_A_TURN - calls, deadline)
            if problem or job.error:
                return problem
            calls += max(job.calls - before, 1)
        return None

    def start_ahead(self) -> Steps[None]:
        """Have the summary written in the background, unless that is done or under way."""
        past = self.past
        can_be_saved = past.notes is None or len(past.evicted) <= saved_length(past)
        begun = read_ahead(past, self.fingerprint)
        ahead = Ahead(len(past.evicted), jobs().worker, self.strategy_id)
        is_elsewhere = begun and begun.covers == ahead.covers and begun.process != ahead.process
        if can_be_saved and not (self._is_covered or is_elsewhere):
            write_ahead(past, self.fingerprint, ahead)
            yield from self._join_or_start(needed=False)

    @property
    def _is_covered(self) -> bool:
        return self.summary.covers >= len(self.past.evicted)

    def _follow(self, job: Job, most_calls: int, deadline: float) -> Steps[str | None]:
        """Wait until a job has ended or come far enough. Gives what went wrong, if anything."""
        while True:
            # In this order, so that no change is missed.
            changed, finished = job.changed, job.finished
            self.summary = closest(self.past, self.summary, job.summary)
            if finished and job.error:
                return f"Summarising failed ({job.error})."
            if finished or self._is_covered or job.calls >= most_calls:
                return None
            if not (yield from wait_for_change(changed, min(deadline, job.deadline))):
                return f"Summarising failed (TimeoutError: no summary in {self.timeout} s)."

    def _join_or_start(self, *, needed: bool) -> Steps[tuple[Job | None, int]]:
        """Find the conversation's job, or start one.

        Args:
            needed: True if the turn will wait. Other work is left out when the process is busy.

        Returns:
            The job to wait for, or `None` if the conversation is backing off, and the calls that
            it had made before this turn came to it.
        """
        caller, registry = (yield from bridge.caller()), jobs()
        cut = len(self.past.evicted)
        names, target = self._names, Summary(cut, self.past.key(cut))
        # This may read the store, so it comes before the lock.
        seen = registry.of(names)
        is_useless = seen and (seen.caller.stalled or not seen.target.is_true_of(self.past))
        with registry.lock:
            job, failure = registry.of(names), registry.failure(names)
            awaited = needed and not (failure and failure.slow)
            if job and not (job is seen and is_useless):
                return job if awaited else None, job.calls
            if failure and failure.forbids(awaited=awaited):
                return None, 0
            if not needed and registry.are_busy(caller):
                return None, 0
            job = Job(target, caller, self.timeout, awaited=awaited)
            registry.start(names, job, self._writer(job, registry.worker).write(self.summary))
        return job if awaited else None, 0

    def _why_not_waiting(self) -> str:
        failure = jobs().failure(self._names)
        if failure is None:
            return _IN_BACKGROUND
        left = failure.retry_at - time.monotonic()
        retry = f"in {math.ceil(left)} s" if left > 0 else "in the background"
        return f"Summarising failed ({failure.kind}), and is tried again {retry}."

    def _writer(self, job: Job, process: str) -> Writer:
        past, lease = self.past, None
        if past.notes is not None:
            covers = min(len(past.evicted), saved_length(past))
            worker = f"{process}-{self.strategy_id}-{id(past.store)}"
            lease = Lease(past.notes, self.fingerprint, covers, past.session_id, worker)
        return Writer(
            job=job,
            past=past,
            summaries=self.summaries,
            lease=lease,
            summariser=self.summariser,
            config=self.config,
            timeout=self.timeout,
        )

    @cached_property
    def _names(self) -> list[Hashable]:
        """What the conversation is called among this process's jobs, now and on recent turns.

        A list with no id is known by all of its messages, not just the evicted ones. Two users
        who began alike then have different names, and a later turn has the name of an earlier
        one among its own.
        """
        past, settings = self.past, self.config["configurable"]
        ids = past.session_id, settings.get("session_id"), settings.get("thread_id")
        users = past.owner, settings.get("owner"), settings.get("user_id")
        scope = self.strategy_id, self.fingerprint, id(past.store), repr((ids, users))
        if any(given is not None for given in ids):
            return [(scope, past.key(1))]
        return [(scope, past.key(n)) for n in range(length_of(past), 0, -1)[:_NAMES_BACK]]
