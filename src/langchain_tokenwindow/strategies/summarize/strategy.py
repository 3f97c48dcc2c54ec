"""The `Summarize` strategy."""

import logging
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from hashlib import blake2b
from typing import Any
from uuid import uuid4

from langchain_core.prompts import BaseChatPromptTemplate, StringPromptTemplate
from langchain_core.runnables import Runnable
from langchain_core.runnables.base import coerce_to_runnable
from langchain_core.stores import BaseStore

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.models import chains
from langchain_tokenwindow.strategies.base import BuiltinStrategy, Past, Recall
from langchain_tokenwindow.strategies.digest import digest_of
from langchain_tokenwindow.strategies.summarize.state import read_ahead, read_state, write_state
from langchain_tokenwindow.strategies.summarize.summaries import (
    CachedSummaries,
    StoredSummaries,
    Summaries,
    Summary,
    closest,
)
from langchain_tokenwindow.strategies.summarize.summariser import (
    PROMPT,
    Summariser,
    turn_config,
    without_reply_settings,
)
from langchain_tokenwindow.strategies.summarize.turn import Turn
from langchain_tokenwindow.transcript.quoting import escape

logger = logging.getLogger(__name__)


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
        prompt: The instructions to the summariser.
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

    def __post_init__(self) -> None:
        if not (self.model is None or isinstance(self.model, Runnable) or callable(self.model)):
            raise TypeError(f"model must be a chat model or a runnable, not {self.model!r}.")
        if not (self.cache is None or isinstance(self.cache, BaseStore)):
            raise TypeError(f"cache must be a langchain_core BaseStore, not {self.cache!r}.")
        if not isinstance(self.prompt, str):
            raise TypeError("prompt must be text. To use a template, pass it as part of model=.")
        if not isinstance(self.ahead, bool):
            raise TypeError(f"ahead must be True or False, not {self.ahead!r}.")
        for name, value in (("max_tokens", self.max_tokens), ("timeout", self.timeout)):
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise ValueError(f"{name} must be a positive number, not {value!r}.")

    def allowance(self, budget: int) -> int:
        """`max_tokens`, or else an eighth of the budget, from 256 (or a quarter of it) to 4,000."""
        return self.max_tokens or min(max(budget // 8, min(budget // 4, 256)), 4000)

    def steps(self, past: Past) -> Steps[Recall]:
        """The summary of the evicted messages, once it is written or the wait is over.

        Raises:
            ValueError: If neither the strategy nor the window has a model to call.
        """
        turn, problem = self._turn(past), None
        memo, cut = past.memo(), len(past.evicted)
        if memo.get("cut") != cut or turn.summary.covers < cut:
            try:
                problem = yield from turn.catch_up()
            except Exception as error:
                problem = f"The saved summary could not be read ({type(error).__name__}: {error})."
        summary = turn.summary
        memo.update(cut=cut, summary=summary)
        write_state(past, self._fingerprint, summary)
        if problem is None:
            return Recall(summary=summary.text)
        behind, tool_work = max(cut - summary.covers, 0), None
        if behind:
            problem += f" The summary is {behind} message{'s' * (behind != 1)} behind."
            spare = past.allowance - past.count(escape(summary.text))
            tool_work = digest_of(past, summary.covers, spare)
        logger.warning("%s", problem)
        return Recall(summary=summary.text, tool_work=tool_work, warning=problem)

    @property
    def prepares(self) -> bool:
        """Whether summaries are written ahead of the cut."""
        return self.ahead

    def prepare(self, past: Past) -> Steps[None]:
        """Start on the summary for a cut that is near. It never fails the reply before it."""
        try:
            yield from self._turn(past).start_ahead()
        except Exception:
            logger.exception("The next summary could not be started.")

    def _turn(self, past: Past) -> Turn:
        max_tokens = self.allowance(past.budget)
        if self.model is not None:
            model = coerce_to_runnable(self.model)
        elif past.model is not None:
            model = without_reply_settings(past.model, max_tokens)
        else:
            raise ValueError(
                "Summarize needs a model to call. Pass Summarize(model=...), or give TokenWindow "
                "a chat model and not just its name."
            )
        remembered = past.memo().get("summary", Summary())
        ahead = read_ahead(past, self._fingerprint)
        strategy_id = ahead.strategy_id if ahead else self._id
        return Turn(
            past=past,
            summary=closest(past, read_state(past, self._fingerprint), remembered),
            summaries=self._summaries(past, strategy_id),
            summariser=Summariser(model, self.prompt, max_tokens),
            config=turn_config(past.config),
            timeout=self.timeout,
            fingerprint=self._fingerprint,
            strategy_id=strategy_id,
        )

    def _summaries(self, past: Past, strategy_id: str) -> Summaries:
        if past.notes is not None:
            return StoredSummaries(past, self._fingerprint, past.notes)
        return CachedSummaries(past, self._fingerprint, self.cache, strategy_id)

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
