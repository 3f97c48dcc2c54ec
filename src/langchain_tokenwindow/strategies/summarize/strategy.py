"""The `Summarize` strategy."""

import logging
import math
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from hashlib import blake2b
from typing import Any
from uuid import uuid4

from langchain_core.prompts import BaseChatPromptTemplate, StringPromptTemplate
from langchain_core.runnables import Runnable, ensure_config
from langchain_core.stores import BaseStore

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.models import chains
from langchain_tokenwindow.stores.types import HistoryChangedError
from langchain_tokenwindow.strategies.asking import check_model, model_to_ask
from langchain_tokenwindow.strategies.base import (
    SUMMARY_TAG,
    BuiltinStrategy,
    Past,
    Recall,
    check_limits,
)
from langchain_tokenwindow.strategies.digest.log import log_of
from langchain_tokenwindow.strategies.jobs import jobs
from langchain_tokenwindow.strategies.lease import Lease
from langchain_tokenwindow.strategies.summarize.prompts import PROMPT
from langchain_tokenwindow.strategies.summarize.state import (
    Ahead,
    read_ahead,
    read_state,
    write_ahead,
    write_state,
)
from langchain_tokenwindow.strategies.summarize.summaries import (
    Summaries,
    Summary,
    closest,
)
from langchain_tokenwindow.strategies.summarize.writer import Writer
from langchain_tokenwindow.transcript.quoting import escape

logger = logging.getLogger(__name__)

_NAMES_BACK = 256  # How many messages a list may grow by and still find its last job.


@dataclass(frozen=True)
class Summarize(BuiltinStrategy):
    """Replaces evicted messages with a summary, which is extended at each cut.

    If the summariser fails, the turn goes on with the last good summary and a digest of the tool
    work since, and `Fit.warnings` says so.

    Args:
        model: A chat model, or any runnable from messages to text or a message. By default the
            window's model, without its tools.
        cache: Where to keep summaries of conversations that are not in a `Store`. Values are
            bytes. By default a bounded cache in this process.
        prompt: The summariser's instructions. The default asks for a hand-over of tool work.
        max_tokens: The summary's allowance. By default an eighth of the budget, up to 4,000.
        timeout: The most seconds that a turn waits for its summary before it goes on without.
        ahead: Whether to write the next summary in the background after a reply, once the cut is
            near, so that no turn has to wait for it.

    Raises:
        TypeError: If an option has the wrong type.
        ValueError: If `max_tokens` or `timeout` is not a positive number.

    Example:
        window = TokenWindow(llm, strategy=Summarize(small_llm), max_input_tokens=8000)
        reply = window.wrap(llm).invoke(messages)
    """

    model: Runnable[Any, Any] | None = None
    cache: BaseStore[str, Any] | None = None
    _: KW_ONLY
    prompt: str = field(default=PROMPT, repr=False)
    max_tokens: int | None = None
    timeout: float | None = 120
    ahead: bool = True
    _id: str = field(default_factory=lambda: uuid4().hex, init=False, repr=False, compare=False)

    summarizes = True

    def __post_init__(self) -> None:
        check_model(self.model)
        if not (self.cache is None or isinstance(self.cache, BaseStore)):
            raise TypeError(f"cache must be a langchain_core BaseStore, not {self.cache!r}.")
        if not isinstance(self.prompt, str):
            raise TypeError("prompt must be text. To use a template, pass it as part of model=.")
        if not isinstance(self.ahead, bool):
            raise TypeError(f"ahead must be True or False, not {self.ahead!r}.")
        check_limits(self.max_tokens, self.timeout)

    def allowance(self, budget: int) -> int:
        """`max_tokens`, or else an eighth of the budget, from 256 (or a quarter of it) to 4,000."""
        return self.max_tokens or min(max(budget // 8, min(budget // 4, 256)), 4000)

    def steps(self, past: Past) -> Steps[Recall]:
        """The summary of the evicted messages, once it is written or the wait is over.

        Raises:
            ValueError: If neither the strategy nor the window has a model to call.
            HistoryChangedError: If messages were removed from the store meanwhile.
        """
        writer, cut = self._writer(past, needed=True), len(past.evicted)
        try:
            problem = yield from self._catch_up(writer)
        except HistoryChangedError:
            raise
        except Exception as error:
            problem = f"The saved summary could not be read ({type(error).__name__}: {error})."
        past.memo()["summary"] = summary = writer.known
        write_state(past, self._fingerprint, summary)
        if problem is None:
            return Recall(summary=summary.text)
        behind, log = max(cut - summary.covers, 0), None
        if behind:
            problem += f" The summary is {behind} message{'s' * (behind != 1)} behind."
            spare = past.allowance - past.count(escape(summary.text))
            log = log_of(past, summary.covers, spare)
        logger.warning("%s", problem)
        return Recall(summary=summary.text, log=log, warning=problem)

    def prepare(self, past: Past) -> Steps[None]:
        """Start on the summary for a cut that is near. It never fails the reply before it."""
        cut, process = len(past.evicted), jobs().process
        try:
            writer, begun = self._writer(past, needed=False), read_ahead(past, self._fingerprint)
            can_be_saved = past.notes is None or cut <= past.transcript.saved
            is_elsewhere = begun and begun.covers == cut and begun.process != process
            if can_be_saved and writer.known.covers < cut and not is_elsewhere:
                write_ahead(past, self._fingerprint, Ahead(cut, process, self._id_for(past)))
                yield from jobs().start(self._names(past), writer.write, deadline=self._deadline())
        except Exception:
            logger.exception("The next summary could not be started.")

    def _catch_up(self, writer: Writer) -> Steps[str | None]:
        """Bring `writer.known` up to the cut, if the turn can wait for that. Gives any problem."""
        past, deadline = writer.past, self._deadline()
        writer.known = yield from writer.summaries.find(writer.known)
        # A job that is under way may be for an earlier cut, and then a second one follows it.
        while not writer.known.serves(past):
            names = self._names(past)
            job = yield from jobs().start(names, writer.write, deadline=deadline, needed=True)
            if job is None:
                return f"Summarising failed ({jobs().backoff(names).kind}), and is paused."
            if SUMMARY_TAG in ensure_config(past.config)["tags"] and job.work != writer.write:
                return "A summariser cannot wait for the summary that it is writing."
            has_ended = yield from job.wait(min(deadline, job.deadline))
            past.check()
            writer.known = closest(past, writer.known, job.result or Summary())
            if job.error:
                return f"Summarising failed ({job.error})."
            if not writer.known.serves(past) and not has_ended:
                return f"Summarising is late (TimeoutError after {self.timeout} s), and goes on."
            if job.work == writer.write:
                break
        return None if writer.known.serves(past) else "Summarising was interrupted."

    def _deadline(self) -> float:
        return time.monotonic() + (self.timeout or math.inf)

    def _writer(self, past: Past, *, needed: bool) -> Writer:
        max_tokens, fingerprint = self.allowance(past.budget), self._fingerprint
        remembered = past.memo().get("summary", Summary())
        return Writer(
            past=past,
            known=closest(past, read_state(past, fingerprint), remembered),
            summaries=Summaries(past, fingerprint, self.cache, self._id_for(past)),
            lease=self._lease(past),
            model=model_to_ask(self.model, past, "Summarize", max_tokens),
            prompt=self.prompt,
            max_tokens=max_tokens,
            timeout=self.timeout,
            needed=needed,
        )

    def _lease(self, past: Past) -> Lease | None:
        """A stored conversation's lease. The store deletes it if an evicted message is removed."""
        if (notes := past.notes) is None:
            return None
        name = f"lease-{self._fingerprint}-{past.session_id}"  # A fork copies the notes.
        covers = min(len(past.evicted), past.transcript.saved)
        return Lease(
            lambda: notes.get([name])[0],
            lambda value, rank: notes.put({name: value}, rank=rank, covers=covers),
            f"{jobs().process}-{self._id_for(past)}-{id(past.store)}",
        )

    def _id_for(self, past: Past) -> str:
        """This strategy's id. In an agent that is built for each request, it is the first one's."""
        begun = read_ahead(past, self._fingerprint)
        return begun.strategy_id if begun else self._id

    def _names(self, past: Past) -> list[Hashable]:
        """What the conversation is called among this process's jobs, now and on recent turns.

        A list with no id is known by all of its messages, not just the evicted ones. Two users
        who began alike then have different names, and a later turn has the name of an earlier
        one among its own.
        """
        settings = ensure_config(past.config)["configurable"]
        ids = past.session_id, settings.get("session_id"), settings.get("thread_id")
        users = past.owner, settings.get("owner"), settings.get("user_id")
        scope = self._id_for(past), self._fingerprint, id(past.store), repr((ids, users))
        if any(given is not None for given in ids):
            return [(scope, past.transcript.key(1))]
        return [
            (scope, past.transcript.key(n))
            for n in range(len(past.transcript), 0, -1)[:_NAMES_BACK]
        ]

    @cached_property
    def _fingerprint(self) -> str:
        """Stands for what the summariser is asked. Which model answers is no part of it, so a
        fallback or an upgrade does not have every conversation summarised again."""
        asked = [self.prompt, str(self.max_tokens)]
        for step in chains.steps(self.model) if isinstance(self.model, Runnable) else ():
            if isinstance(step, BaseChatPromptTemplate | StringPromptTemplate):
                with suppress(NotImplementedError):
                    asked.append(step.pretty_repr())
        return blake2b(ascii(asked).encode(), digest_size=8).hexdigest()
