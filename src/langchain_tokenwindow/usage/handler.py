"""The callback handler, which hears of every model call and reports the totals."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult

from langchain_tokenwindow.strategies.base import whole_number
from langchain_tokenwindow.usage.delivery import Delivery
from langchain_tokenwindow.usage.live import LiveTotals
from langchain_tokenwindow.usage.prices import Price, PriceList
from langchain_tokenwindow.usage.records import CallUsage, Usage, table
from langchain_tokenwindow.usage.run import MeteredRun
from langchain_tokenwindow.usage.shared import Shared
from langchain_tokenwindow.usage.totals import UsageReport
from langchain_tokenwindow.usage.tracker import Tracker


class TokenUsageCallbackHandler(BaseCallbackHandler):
    """Records the tokens and cost of every model call, from any number of threads and tasks.

    The provider's usage is taken where there is any. Otherwise the call is counted here and its
    record says `estimated`. Totals include what has arrived of the streams still in progress.
    They cover this process only: to bill or cap across workers, store what `on_call` is given.

    Args:
        group_by: Metadata keys to keep totals for, such as `"owner"` and `"session_id"`. A call
            has those two from its turn's `configurable`; an agent's session is its `thread_id`.
        on_call: Given each finished call's record, once. It may be an async function.
        prices: Your own prices, by model or Azure deployment name.
        max_calls: How many records `calls` keeps.
        max_groups: How many values of each key keep a total; the longest idle goes first.

    Raises:
        TypeError: If a key is not text, `on_call` is not callable or a price is not a `Price`.
        ValueError: If a limit is not a whole number, or is too low.

    Example:
        >>> usage = TokenUsageCallbackHandler(group_by="user")
        >>> config = {"callbacks": [usage], "metadata": {"user": "ana"}}
        >>> llm.invoke("Hello", config)  # doctest: +SKIP
        >>> print(usage.of("user", "ana").cost)  # doctest: +SKIP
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
        limits = whole_number("max_calls", max_calls, 0), whole_number("max_groups", max_groups)
        self._shared = Shared(PriceList(prices or {}))
        self._delivery = Delivery(on_call)
        self._tracker = Tracker(LiveTotals(keys, *limits), self._deliver)
        if self._delivery.is_async:
            # LangChain waits for an async hook in sync and async runs alike, so no record is left
            # to a task that the program's exit could cancel.
            for name in ("on_llm_end", "on_llm_error"):
                setattr(self, name, self._then_deliver(getattr(self, name)))

    @property
    def total(self) -> Usage:
        """All calls. A read counts only the streams that have come further since the last."""
        return self._tracker.read(lambda totals: totals.of(None, "total"))

    @property
    def summaries(self) -> Usage:
        """The part of `total` that went on writing summaries."""
        return self._tracker.read(lambda totals: totals.of(None, "summaries"))

    @property
    def calls(self) -> list[CallUsage]:
        """The most recent finished calls, oldest first."""
        return self._tracker.read(lambda totals: list(totals.finished.calls), count_streams=False)

    @property
    def running(self) -> list[CallUsage]:
        """The streams in progress, counted as far as they have come."""
        return self._tracker.read(lambda totals: list(totals.running.values()))

    @property
    def undelivered(self) -> deque[CallUsage]:
        """The records that `on_call` raised on. Take them out as you deal with them."""
        return self._delivery.undelivered

    def by(self, key: str) -> dict[Any, Usage]:
        """The totals for each model, or for each value of a metadata key.

        Args:
            key: `"model"`, or a key in `group_by`.

        Returns:
            A new dict from each value to its total. Calls without the key are under `None`.

        Raises:
            ValueError: If no totals are kept for the key.
        """
        return self._tracker.read(lambda totals: totals.by(key))

    def of(self, key: str, value: object) -> Usage:
        """One of the totals that `by` gives, in time that does not grow with the number of values.

        Args:
            key: `"model"`, or a key in `group_by`.
            value: The model's name or the key's value, such as a user's id.

        Returns:
            The total, which is empty if no call had that value.

        Raises:
            ValueError: If no totals are kept for the key.
        """
        return self._tracker.read(lambda totals: totals.of(key, value))

    def reset(self) -> UsageReport:
        """Start again from zero, in one atomic step. A call in progress goes to the new period.

        Returns:
            The totals of the calls that had finished.
        """
        return self._tracker.reset()

    def flush(self) -> None:
        """Record the streams in progress as `abandoned`, such as when the program shuts down.

        If one of them goes on after all, the difference is recorded when it ends.
        """
        self._tracker.flush()

    async def aflush(self) -> None:
        """`flush`, and wait until an async `on_call` has been given the records."""
        self.flush()
        await self._delivery.drain(reraise=self.raise_error)

    def __str__(self) -> str:
        return table(self.by("model"), self.total, self.summaries)

    def __repr__(self) -> str:
        total = self._tracker.read(lambda totals: totals.finished.total, count_streams=False)
        return f"<{type(self).__name__}: {total}>"

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], **kwargs: Any
    ) -> None:
        """Called by LangChain before a chat model's request."""
        details = {**kwargs, "serialized": serialized}
        self._tracker.start(MeteredRun(self._shared, details, tuple(messages[0])))

    def on_llm_start(self, serialized: dict[str, Any], prompts: list[str], **kwargs: Any) -> None:
        """Called by LangChain before a text completion model's request."""
        details = {**kwargs, "serialized": serialized}
        self._tracker.start(MeteredRun(self._shared, details, prompts[0]))

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """Called by LangChain with each chunk of a stream."""
        if (run := self._tracker.open_run(run_id)) and run.add_token(token, kwargs.get("chunk")):
            self._tracker.mark_changed(run)

    def on_stream_event(self, event: Any, *, run_id: UUID, **kwargs: Any) -> None:
        """Called by LangChain with each event of a content-block stream."""
        if (run := self._tracker.open_run(run_id)) and run.add_event(event):
            self._tracker.mark_changed(run)

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        """Called by LangChain with the reply."""
        if run := self._tracker.end(kwargs["run_id"], partial(MeteredRun, self._shared, kwargs)):
            self._tracker.finish(run, run.succeeded(response))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """Called by LangChain when a call fails or is cancelled."""
        if run := self._tracker.end(run_id, lambda: None):
            self._tracker.finish(run, run.failed(error, kwargs.get("response")))

    def _deliver(self, call: CallUsage) -> None:
        self._delivery.send(call, reraise=self.raise_error)

    def _then_deliver(self, hook: Callable[..., None]) -> Callable[..., Awaitable[None]]:
        async def hook_then_deliver(*args: Any, **kwargs: Any) -> None:
            hook(*args, **kwargs)
            await self._delivery.drain(reraise=self.raise_error)

        return hook_then_deliver
