"""The callback handler: follows runs as LangChain reports them, and keeps the books."""

from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import timedelta
from functools import partial
from threading import RLock
from typing import Any, TypeVar
from uuid import UUID

from cachetools import FIFOCache, LRUCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGenerationChunk, GenerationChunk, LLMResult

from langchain_tokenwindow.usage.delivery import Delivery
from langchain_tokenwindow.usage.ledger import UsageReport, group, overview
from langchain_tokenwindow.usage.prices import Price, PriceList
from langchain_tokenwindow.usage.records import CallUsage, Usage
from langchain_tokenwindow.usage.run import Run
from langchain_tokenwindow.usage.target import Target

T = TypeVar("T")

# LangChain reports no end for some runs, such as a protocol stream that its reader walks away from.
MAX_OPEN_RUNS = 50_000
MAX_RUN_TIME = timedelta(hours=2)


class TokenUsageCallbackHandler(BaseCallbackHandler):
    """Records the tokens and cost of every model call, from any number of threads and tasks.

    The provider's usage is taken where there is any. Otherwise the call is counted here and its
    record says `estimated`. Totals include what has arrived of the streams still in progress.

    Args:
        group_by: Metadata keys to keep totals for, such as `"session_id"`.
        on_call: Given each finished call's record, once. It may be an async function.
        prices: Your own prices, by model or Azure deployment name.
        max_calls: How many records `calls` keeps.
        max_groups: How many values of each key keep a total; the longest idle goes first.
    """

    # A trip to a worker thread for each chunk would cost far more than handling it.
    run_inline = True

    def __init__(
        self,
        *,
        group_by: str | Iterable[str] = (),
        on_call: Callable[[CallUsage], object] | None = None,
        prices: Mapping[str, Price | Mapping[str, Any]] | None = None,
        max_calls: int = 1_000,
        max_groups: int = 100_000,
    ) -> None:
        keys = (group_by,) if isinstance(group_by, str) else tuple(group_by)
        if not all(isinstance(key, str) for key in keys):
            raise TypeError(f"group_by takes the names of metadata keys; got {keys!r}.")
        for name, limit, least in (("max_calls", max_calls, 0), ("max_groups", max_groups, 1)):
            if not isinstance(limit, int) or limit < least:
                raise ValueError(f"{name} must be a whole number from {least} up; got {limit!r}.")
        self._new_report = partial(UsageReport, keys, max_calls, max_groups)
        self._report = self._new_report()
        self._prices = PriceList(prices or {})
        self._delivery = Delivery(on_call)
        self._open: OrderedDict[UUID, Run] = OrderedDict()
        self._closed: FIFOCache[UUID, None] = FIFOCache(4_096)
        self._models: LRUCache[Target, str] = LRUCache(1_024)
        # The garbage collector can close a forgotten stream, and so end a run, on a thread that
        # is already in here. Such a record waits in `_unposted` until the books are consistent.
        self._lock = RLock()
        self._unposted: deque[tuple[Run, CallUsage]] = deque()
        self._posting = False
        if self._delivery.is_async:
            # LangChain waits for an async hook in sync and async runs alike, so no record is left
            # to a task that the program's exit could cancel.
            for name in ("on_llm_end", "on_llm_error"):
                setattr(self, name, self._then_deliver(getattr(self, name)))

    @property
    def total(self) -> Usage:
        """All calls."""
        total, running = self._read(lambda report: report.total)
        return sum(running, total)

    @property
    def summaries(self) -> Usage:
        """The part of `total` that went on writing summaries."""
        total, running = self._read(lambda report: report.summaries)
        return sum((call for call in running if call.summary), total)

    @property
    def calls(self) -> list[CallUsage]:
        """The most recent finished calls, oldest first."""
        with self._lock:
            return list(self._report.calls)

    @property
    def running(self) -> list[CallUsage]:
        """The streams in progress, counted as far as they have come."""
        return [run.running() for run in self._streaming()]

    @property
    def undelivered(self) -> deque[CallUsage]:
        """The records that `on_call` raised on. Take them out as you deal with them."""
        return self._delivery.undelivered

    def by(self, key: str) -> dict[Any, Usage]:
        """The totals for each model, or for each value of a metadata key in `group_by`."""
        totals, running = self._read(lambda report: report.by(key))
        for call in running:
            value = group(call, key)
            totals[value] = totals.get(value, Usage()) + call
        return totals

    def reset(self) -> UsageReport:
        """Start again from zero, and return the finished calls' totals up to now."""
        with self._lock:
            report, self._report = self._report, self._new_report()
        return report

    def flush(self) -> None:
        """Record the streams in progress as abandoned. For when the program shuts down."""
        for run in self._streaming():
            self._close(run, run.abandoned)

    async def aflush(self) -> None:
        """`flush`, where `on_call` is async."""
        self.flush()
        await self._delivery.drain(reraise=self.raise_error)

    def __str__(self) -> str:
        return overview(self.by("model"), self.total, self.summaries)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._report.total}>"

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        **kwargs: Any,
    ) -> None:
        self._start(Run(run_id, self._prices, tuple(messages[0]), serialized=serialized, **kwargs))

    def on_llm_start(
        self, serialized: dict[str, Any], prompts: list[str], *, run_id: UUID, **kwargs: Any
    ) -> None:
        self._start(Run(run_id, self._prices, prompts[0], serialized=serialized, **kwargs))

    def on_llm_new_token(
        self,
        token: str | list[str | dict[str, Any]],
        *,
        chunk: GenerationChunk | ChatGenerationChunk | None = None,
        run_id: UUID,
        **kwargs: Any,
    ) -> None:
        if run := self._open.get(run_id):
            run.add_token(token, chunk)

    def on_stream_event(self, event: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if run := self._open.get(run_id):
            run.add_event(event)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        with self._lock:
            if run_id in self._closed:
                return
            run = self._open.get(run_id) or Run(run_id, self._prices, **kwargs)
        self._close(run, partial(run.ended, response))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if run := self._open.get(run_id):
            self._close(run, partial(run.failed, error, kwargs.get("response")))

    def _streaming(self) -> list[Run]:
        with self._lock:
            return [run for run in list(self._open.values()) if run.stream.arrivals]

    def _read(self, pick: Callable[[UsageReport], T]) -> tuple[T, list[CallUsage]]:
        """Part of the books, and the streams that were not in them at that moment."""
        with self._lock:
            finished, runs = pick(self._report), self._streaming()
        return finished, [run.running() for run in runs]

    def _start(self, run: Run) -> None:
        with self._lock:
            run.answered = self._models.get(run.target)
            self._closed.pop(run.id, None)
            self._open[run.id] = run
            oldest = next(iter(self._open.values()))
            if len(self._open) <= MAX_OPEN_RUNS and run.started - oldest.started <= MAX_RUN_TIME:
                return
            if not oldest.stream.arrivals:
                # Nothing is known to bill. Should it end after all, its usage is still recorded.
                del self._open[oldest.id]
                return
        self._close(oldest, oldest.abandoned)

    def _close(self, run: Run, settle: Callable[[], CallUsage]) -> None:
        with self._lock:
            if run.closing:
                return
            run.closing = True
        call = settle()
        with self._lock:
            self._unposted.append((run, call))
            if not self._posting:
                self._posting = True
                try:
                    while self._unposted:
                        self._post(*self._unposted.popleft())
                finally:
                    self._posting = False
        self._delivery.send(call, reraise=self.raise_error)

    def _post(self, run: Run, call: CallUsage) -> None:
        self._open.pop(run.id, None)
        self._closed[run.id] = None
        self._report.add(call)
        if run.answered:
            self._models[run.target] = run.answered
        if run.pays_for_batch:
            for other in list(self._open.values()):
                other.prepaid |= other.params is run.params

    def _then_deliver(self, hook: Callable[..., None]) -> Callable[..., Awaitable[None]]:
        async def hook_then_deliver(*args: Any, **kwargs: Any) -> None:
            hook(*args, **kwargs)
            await self._delivery.drain(reraise=self.raise_error)

        return hook_then_deliver
