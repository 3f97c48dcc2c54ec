"""The summaries that this process is writing, and the conversations whose summaries failed.

A summary is always written by a job in the background, even when a turn needs it at once. So any
number of turns can wait for one job, and none takes it along when it gives up.
"""

import logging
import math
import os
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from threading import RLock
from typing import NamedTuple
from uuid import uuid4

from cachetools import LRUCache
from langchain_core.runnables.config import var_child_runnable_config

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Caller, Steps
from langchain_tokenwindow.strategies.summarize.summaries import Summary

logger = logging.getLogger(__name__)

CALLS_A_TURN = 3
"""The most summary calls that one turn waits for."""

# With this many jobs under way, work that no turn is waiting for is left until one is.
_BUSY_THREADS, _BUSY_TASKS = 64, 1024
_FIRST_BACKOFF, _LONGEST_BACKOFF = 2.0, 300.0
_SLOW_FAILURE = 5.0  # Seconds. No turn waits for the retry of a call that took longer to fail.

# The jobs whose summarisers the running code was called from.
_enclosing: ContextVar[tuple["Job", ...]] = ContextVar("tokenwindow_summary_jobs", default=())


class Job:
    """The writing of one conversation's summary, up to one cut.

    Attributes:
        target: The messages to cover, as a summary with no text.
        caller: The thread or event loop that started it.
        awaited: Whether a turn started it in order to wait for it.
        summary: The furthest that it has come.
        calls: How many batches it has finished.
        deadline: When the present call times out, by `time.monotonic`.
        changed: Finishes when `calls` or `finished` next changes.
        finished: Whether it has ended.
        error: What it failed with, as text.
    """

    def __init__(
        self, target: Summary, caller: Caller, timeout: float | None, *, awaited: bool
    ) -> None:
        self.target, self.caller, self.awaited = target, caller, awaited
        self.summary, self.calls = Summary(), 0
        self.changed: Future[None] = bridge.running_future()
        self.finished = False
        self.error: str | None = None
        self._timeout = timeout or math.inf
        self._call_began = time.monotonic()

    @property
    def deadline(self) -> float:
        return self._call_began + self._timeout

    @property
    def is_slow(self) -> bool:
        """Whether the present call has timed out, or has taken long."""
        return time.monotonic() - self._call_began >= min(self._timeout, _SLOW_FAILURE)

    @property
    def encloses_caller(self) -> bool:
        """Whether this code was called by the job's own summariser, and so must not wait for it."""
        return self in _enclosing.get()

    def advance(self, summary: Summary) -> None:
        """Tell those who wait that a batch is done."""
        self.summary, self._call_began = summary, time.monotonic()
        self.calls += 1
        changed, self.changed = self.changed, bridge.running_future()
        changed.set_result(None)


class Failure(NamedTuple):
    """A conversation's run of failed jobs. It holds none of their text.

    Attributes:
        times: How many failed in a row.
        kind: The class of the last error.
        retry_at: When to try again, by `time.monotonic`.
        slow: Whether the last took long to fail.
        awaited: Whether the last was started by a turn that waited for it.
    """

    times: int
    kind: str
    retry_at: float
    slow: bool
    awaited: bool

    def forbids(self, *, awaited: bool) -> bool:
        """Whether it is too soon for another job.

        One failure ahead of the cut does not cost the turn at the cut its own attempt.
        """
        is_spared = awaited and self.times == 1 and not self.awaited
        return time.monotonic() < self.retry_at and not is_spared


class Jobs:
    """One process's jobs and failures, by conversation.

    Where a method takes `names`, the first is the conversation's name now, and the rest are names
    that it may have had on earlier turns.

    Attributes:
        lock: Held while a turn looks for a job and starts one, and never while anything waits.
        worker: Tells this process from all others.
    """

    def __init__(self) -> None:
        self.lock = RLock()
        self.worker = uuid4().hex
        self._running: dict[Job, Future[None]] = {}
        self._by_name: dict[Hashable, Job] = {}
        self._failures: LRUCache[Hashable, Failure] = LRUCache(50_000)

    def of(self, names: Sequence[Hashable]) -> Job | None:
        """The conversation's job, if one is under way."""
        return next(filter(None, map(self._by_name.get, names)), None)

    def failure(self, names: Sequence[Hashable]) -> Failure | None:
        """The conversation's failure, if its last job failed."""
        with self.lock:
            return next((self._failures[name] for name in names if name in self._failures), None)

    def are_busy(self, caller: Caller) -> bool:
        """Whether optional work is to be left out. Jobs that have timed out do not count."""
        now, on_thread = time.monotonic(), caller.loop is None
        alike = [job for job in self._under_way() if (job.caller.loop is None) == on_thread]
        active = sum(job.deadline > now and not job.caller.stalled for job in alike)
        return active >= (_BUSY_THREADS if on_thread else _BUSY_TASKS)

    def start(self, names: Sequence[Hashable], job: Job, work: Steps[None]) -> None:
        """Begin a job's work in the background, as the conversation's job."""
        context = copy_context()
        # Otherwise LangChain would fill the summariser's config in from the turn's.
        context.run(var_child_runnable_config.set, None)
        context.run(_enclosing.set, (*_enclosing.get(), job))
        with self.lock:
            self._running[job] = future = context.run(job.caller.start, work)
            self._by_name[names[0]] = job
        future.add_done_callback(partial(self._finish, names, job))

    def wait(self, timeout: float | None) -> Steps[bool]:
        """Wait until no job is left that could finish, and say whether none is left at all."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            jobs = self._under_way()
            job = next((j for j in jobs if not (j.caller.stalled or j.encloses_caller)), None)
            if job is None or not (yield from wait_for_change(job.changed, deadline)):
                return not jobs

    def _under_way(self) -> list[Job]:
        """The jobs that are left, once those whose loop was closed under them are ended."""
        with self.lock:
            for job, future in list(self._running.items()):
                if job.caller.loop and job.caller.loop.is_closed() and not future.done():
                    future.set_exception(InterruptedError())
            return list(self._running)

    def _finish(self, names: Sequence[Hashable], job: Job, future: Future[None]) -> None:
        error = future.exception()
        # A job that its loop cancelled says nothing about the summariser.
        failed = error is not None and not isinstance(error, InterruptedError)
        with self.lock:
            earlier = [self._failures.pop(name) for name in names if name in self._failures]
            if failed:
                times = earlier[0].times + 1 if earlier and not job.calls else 1
                backoff = min(_FIRST_BACKOFF * 2 ** min(times - 1, 16), _LONGEST_BACKOFF)
                kind, retry_at = type(error).__name__, time.monotonic() + backoff
                self._failures[names[0]] = Failure(times, kind, retry_at, job.is_slow, job.awaited)
                job.error = ": ".join(filter(None, (kind, str(error))))
            if self._by_name.get(names[0]) is job:
                del self._by_name[names[0]]
            del self._running[job]
            job.finished = True
        if failed and not job.awaited:
            logger.warning("Summarising in the background failed (%s).", job.error)
        job.changed.set_result(None)


def jobs() -> Jobs:
    """This process's jobs. A forked child starts with none, as threads do not survive a fork."""
    return _jobs_of.get(os.getpid()) or _jobs_of.setdefault(os.getpid(), Jobs())


_jobs_of: dict[int, Jobs] = {}


def wait_for_change(changed: Future[None], deadline: float) -> Steps[bool]:
    """Wait for `Job.changed`, and say whether it came before the deadline."""
    left = deadline - time.monotonic()
    with suppress(TimeoutError):
        yield from bridge.wait(changed, None if left == math.inf else max(left, 0))
    return changed.done()


def wait_for_summaries(timeout: float | None = None) -> bool:
    """Wait for the summaries that this process is writing in the background.

    Call it in a test, or before a process exits or is frozen. Nothing is lost without it, but a
    summary that was cut short is paid for again. In async code, use `await_summaries`.

    Args:
        timeout: The most seconds to wait.

    Returns:
        True if none is left. False if the time ran out, or if one belongs to an event loop that
        has stopped or that this call would block.

    Example:
        >>> wait_for_summaries(timeout=10)
        True
    """
    return bridge.run(jobs().wait(timeout))


async def await_summaries(timeout: float | None = None) -> bool:
    """`wait_for_summaries`, without blocking the event loop."""
    return await bridge.arun(jobs().wait(timeout))
