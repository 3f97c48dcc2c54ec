"""One model call: fit it, refit once if the provider reports an overflow, learn from the reply."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig

from langchain_tokenwindow.bridge import offload
from langchain_tokenwindow.counting import read_overflow
from langchain_tokenwindow.models.chains import Step
from langchain_tokenwindow.strategies.base import Past
from langchain_tokenwindow.window.budget import REPORTED, Budget
from langchain_tokenwindow.window.fitting import Fitter, Policy
from langchain_tokenwindow.window.report import ContextBudgetError, Fit
from langchain_tokenwindow.window.request import Request

if TYPE_CHECKING:
    from langchain_tokenwindow.window.token_window import TokenWindow

T = TypeVar("T")
logger = logging.getLogger(__name__)

_UNSEEN_SHARE = 8  # A partial request leaves this fraction of the model's room for the rest.


class Call:
    def __init__(
        self,
        window: "TokenWindow",
        request: Request,
        model: Step | None = None,
        settings: Mapping[str, Any] | None = None,
        config: RunnableConfig | None = None,
    ) -> None:
        self._window, self._request, self._model, self.config = window, request, model, config
        self._settings = settings or {}
        self._target = window.target(model)
        self._messages: list[BaseMessage] = []
        self._sent = 0
        self._ceiling: int | None = None
        self._opaque = False

    def fit(self) -> Fit:
        fit = self.draft(self._window.policy)
        if self._window.on_fit:
            self._window.on_fit(fit)
        return fit

    def draft(self, policy: Policy) -> Fit:
        """A fit that `on_fit` is not told of."""
        window, request, target = self._window, self._request, self._target
        self._meter = meter = target.counter.for_call(None, self._settings)
        budget = target.budget(meter, partial(request.conversation.longest_reply, meter.text))
        if request.partial and budget.tokens != target.max_input_tokens:
            budget = replace(budget, tokens=budget.tokens - budget.tokens // _UNSEEN_SHARE)
        if self._ceiling is not None and (self._ceiling) < budget.tokens:
            budget = Budget((self._ceiling), REPORTED)
        make_past = partial(
            Past,
            allowance=0,
            count=meter.text,
            memo=dict,
            model=window.chat_model or self._model,
            capacity=window.capacity,
            config=self.config,
        )
        fitter = Fitter(request, meter, budget, policy, make_past)
        fit = fitter.fit()
        self._sent, self._opaque = fitter.raw_tokens, meter.exact and not fit.exact
        return fit

    def refit(self, error: Exception) -> Fit:
        """Fit again after an overflow. Any other error is raised."""
        if not self._correct(error):
            raise error
        try:
            return self.fit()
        except ContextBudgetError as too_big:
            raise too_big from error

    def failed(self, error: Exception) -> None:
        """Learn from an overflow of a request that cannot be sent again from here."""
        if self._correct(error):
            self.answered(None)

    def _correct(self, error: Exception) -> bool:
        overflow = None if isinstance(error, ContextBudgetError) else read_overflow(error)
        if overflow is not None:
            logger.warning("The provider reported an overflow, so the budget is lowered: %s", error)
            self._ceiling = self._target.correct(self._meter, overflow, int(self._sent))
        return overflow is not None

    def answered(self, reply: object) -> None:
        if isinstance(reply, AIMessage):
            self._target.counter.observe(reply, self._model)
        # A file that was bigger than it looked says nothing about the next request.
        if self._ceiling is not None and not self._opaque:
            self._target.remember(self._ceiling)

    def prepared(self) -> Self:
        """Fit, ready to send."""
        self._messages = self.fit().messages
        return self

    def send(self, send: Callable[[list[BaseMessage]], T]) -> T:
        try:
            return send(self._messages)
        except Exception as error:
            return send(self.refit(error).messages)

    async def asend(self, send: Callable[[list[BaseMessage]], Awaitable[T]]) -> T:
        try:
            return await send(self._messages)
        except Exception as error:
            return await send((await offload(self.refit, error)).messages)
