"""Follows the open runs of all threads and tasks, and moves each into the totals once."""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from threading import RLock
from typing import TypeVar
from uuid import UUID

from cachetools import FIFOCache

from langchain_tokenwindow.usage.live import LiveTotals
from langchain_tokenwindow.usage.records import CallUsage, remainder
from langchain_tokenwindow.usage.run import MeteredRun
from langchain_tokenwindow.usage.totals import UsageReport

T = TypeVar("T")

# LangChain reports no end for some runs, such as a protocol stream that its reader walks away from.
MAX_OPEN_RUNS = 50_000
MAX_RUN_TIME = timedelta(hours=2)

Change = Callable[[], CallUsage | None]
"""A change to the tracker's state. It returns the record that it added to the totals, if any."""


class Tracker:
    """Counting, pricing and `deliver` all run outside the lock, so a slow one holds up no other."""

    def __init__(self, totals: LiveTotals, deliver: Callable[[CallUsage], None]) -> None:
        self._totals = totals
        self._deliver = deliver
        self._open: OrderedDict[UUID, MeteredRun] = OrderedDict()
        self._changed: dict[UUID, MeteredRun] = {}
        """The streams that have come further than the totals show."""
        self._expired: FIFOCache[UUID, MeteredRun] = FIFOCache(10_000)
        """Runs past a limit. They hold no text, and are still recorded if they end."""
        self._ended: FIFOCache[UUID, None] = FIFOCache(4_096)
        """A handler that is attached twice hears of each end twice."""
        self._lock = RLock()
        self._pending: deque[Change] = deque()
        self._changing = False

    def start(self, run: MeteredRun) -> None:
        """Follow a new run, and stop following the oldest if it is past a limit."""
        with self._lock:
            self._ended.pop(run.id, None)
            self._open[run.id] = run
            oldest = next(iter(self._open.values()))
            if len(self._open) <= MAX_OPEN_RUNS and run.started - oldest.started <= MAX_RUN_TIME:
                return
            self._expired[oldest.id] = self._open.pop(oldest.id)
        self._abandon(oldest)
        oldest.drop_text()

    def open_run(self, run_id: UUID) -> MeteredRun | None:
        """The run that a chunk belongs to, if it is followed."""
        return self._open.get(run_id)

    def mark_changed(self, run: MeteredRun) -> None:
        """Note that a stream has come further. It is counted when someone next reads the totals."""
        with self._lock:
            run.revision += 1
            if run.id in self._open:
                self._changed[run.id] = run

    def end(self, run_id: UUID, unknown: Callable[[], MeteredRun | None]) -> MeteredRun | None:
        """The ended run, or `unknown()` if its start was not seen; `None` a second time."""
        with self._lock:
            if run_id in self._ended:
                return None
            self._ended[run_id] = None
            return self._open.get(run_id) or self._expired.pop(run_id, None) or unknown()

    def finish(self, run: MeteredRun, call: CallUsage) -> None:
        """Put an ended run's record in the totals, in place of its provisional one."""
        self._make(partial(self._record, run, run.revision, call))

    def flush(self) -> None:
        """Record every stream in progress as far as it has come."""
        with self._lock:
            runs = list(self._open.values())
        for run in runs:
            self._abandon(run)

    def reset(self) -> UsageReport:
        """Take the finished calls out of the totals."""
        with self._lock:
            reports: list[UsageReport] = []
            self._make(lambda: reports.append(self._totals.reset()))
            return reports[0]

    def read(self, pick: Callable[[LiveTotals], T], *, count_streams: bool = True) -> T:
        """Count the streams that have changed since the last read, then read the totals."""
        with self._lock:
            changed = list(self._changed.values()) if count_streams else []
        for run in changed:
            self._make(partial(self._set_running, run, run.revision, run.record("running")))
        with self._lock:
            return pick(self._totals)

    def _abandon(self, run: MeteredRun) -> None:
        if run.stream.arrivals:  # Otherwise nothing is known to have been billed.
            self._make(partial(self._record, run, run.revision, run.record("abandoned")))

    def _make(self, change: Change) -> None:
        """Make a change whole, then deliver its record.

        The garbage collector can close a forgotten stream, and so end a run, on a thread that is
        in the middle of a change. That second change waits for the first.
        """
        records = []
        with self._lock:
            self._pending.append(change)
            while self._pending and not self._changing:
                self._changing = True
                try:
                    records.append(self._pending.popleft()())
                finally:
                    self._changing = False
        for record in filter(None, records):
            self._deliver(record)

    def _set_running(self, run: MeteredRun, revision: int, call: CallUsage) -> None:
        if revision == run.revision:
            self._changed.pop(run.id, None)
        if not run.over and revision > run.counted:  # Or else another thread has got further.
            run.counted = revision
            self._totals.set_running(run.id, remainder(call, run.recorded))

    def _record(self, run: MeteredRun, revision: int, call: CallUsage) -> CallUsage | None:
        """Add what the totals do not yet have of a run that has ended or is abandoned."""
        if run.over:
            return None
        run.counted, run.over = revision, call.status != "abandoned"
        if run.over:
            self._open.pop(run.id, None)
        if run.id not in self._open:
            self._changed.pop(run.id, None)
        elif revision < run.revision:
            self._changed[run.id] = run
        self._totals.set_running(run.id, None)
        if new := remainder(call, run.recorded):
            self._totals.finished.add(new)
            run.recorded = replace(call, model=new.model) if run.recorded else call
        return new
