"""The one object that users configure."""

from collections.abc import Callable, Sequence
from copy import copy
from numbers import Integral, Real
from threading import Lock
from typing import Any

from cachetools import LRUCache
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig

from langchain_tokenwindow.bridge import offload
from langchain_tokenwindow.counting import TokenCounter
from langchain_tokenwindow.models.chains import Step, chat_model, rebuild, steps
from langchain_tokenwindow.strategies.base import Strategy, Truncate
from langchain_tokenwindow.transcript.messages import as_messages
from langchain_tokenwindow.window.budget import Target
from langchain_tokenwindow.window.call import Call
from langchain_tokenwindow.window.fitted_model import FittedModel
from langchain_tokenwindow.window.fitting import Policy
from langchain_tokenwindow.window.report import Fit
from langchain_tokenwindow.window.request import Request


class TokenWindow(Runnable[LanguageModelInput, list[BaseMessage]]):
    """Keeps a request within a model's context window. Share one between threads and users.

    Args:
        model: A chat model, with any bindings, or its name. Where the window sees the model being
            called it can be left out, and only says what an unrecognised model really is.
        strategy: What stands in for evicted messages: a class, an instance or a list of them.
        max_input_tokens: Your own cap on a request.
        context_window: The model's window, where it is not known or is smaller than usual.
        reserve: Room for the reply. By default the model's output limit if one is set, and
            otherwise the longest reply in the conversation so far, with a floor.
        cut_to: The share of the budget that a cut leaves, so that the start of the window then
            holds still for the provider's prompt cache. 1.0 slides on every turn.
        keep_first: How many opening turns to keep for as long as they fit.
        counter: A `TokenCounter` of your own, such as one from `calibrate`.
        on_fit: Called with each `Fit`.
    """

    def __init__(
        self,
        model: str | Step | None = None,
        *,
        strategy: type[Strategy] | Strategy | Sequence[type[Strategy] | Strategy] = Truncate,
        max_input_tokens: int | None = None,
        context_window: int | None = None,
        reserve: int | None = None,
        cut_to: float = 0.7,
        keep_first: int = 0,
        counter: TokenCounter | None = None,
        on_fit: Callable[[Fit], object] | None = None,
    ) -> None:
        if isinstance(cut_to, bool) or not isinstance(cut_to, Real) or not 0 < cut_to <= 1:
            raise ValueError(f"cut_to must be above 0 and at most 1, not {cut_to!r}.")
        if counter is not None and not isinstance(counter, TokenCounter):
            raise TypeError("counter must be a TokenCounter: TokenCounter(model, tokenizer=...).")
        if on_fit is not None and not callable(on_fit):
            raise TypeError(f"on_fit must be a function that takes a Fit, not {on_fit!r}.")
        self.max_input_tokens: int | None = _tokens("max_input_tokens", max_input_tokens, 1)
        self.context_window: int | None = _tokens("context_window", context_window, 1)
        self.reserve: int | None = _tokens("reserve", reserve, 0)
        first = _tokens("keep_first", keep_first, 0) or 0
        self.policy: Policy = Policy(_strategies(strategy), cut_to, first)
        self.on_fit: Callable[[Fit], object] | None = on_fit
        self.chat_model: BaseChatModel | None = chat_model(model)

        if counter is None and model is not None:
            counter = TokenCounter(model)
        elif counter is not None and isinstance(model, Runnable):
            counter = counter.for_model(model)
        self.counter: TokenCounter | None = counter
        self._own: Target = self._target_for(counter or TokenCounter(None))
        if counter is not None:
            self._own.check()
        self._targets: LRUCache[int, tuple[Step, Target]] = LRUCache(64)
        self._lock: Lock = Lock()

    def fit(self, messages: Any, config: RunnableConfig | None = None, **settings: Any) -> Fit:
        """Fit messages. `settings` are those of the call to come, such as `tools=`."""
        return Call(self, Request.of(as_messages(messages)), None, settings, config).fit()

    async def afit(
        self, messages: Any, config: RunnableConfig | None = None, **settings: Any
    ) -> Fit:
        return await offload(lambda: self.fit(messages, config, **settings))

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[BaseMessage]:
        return self.fit(input, config, **kwargs).messages

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[BaseMessage]:
        return (await self.afit(input, config, **kwargs)).messages

    def wrap(self, model: Step) -> Step:
        """The model, or a chain that holds models, fitting each request just before it is sent.

        Bound tools and schemas are budgeted, each fallback is fitted for itself, and a request
        that the provider still finds too long is refitted once.
        """
        if not isinstance(model, Runnable):
            raise TypeError(f"wrap takes a chat model or a runnable, not {type(model).__name__}.")
        if not any(isinstance(step, BaseChatModel | FittedModel) for step in steps(model)):
            return FittedModel(self, model)

        def fitted(step: Step) -> Step:
            bare = step.model if isinstance(step, FittedModel) else step
            return FittedModel(self, bare) if isinstance(bare, BaseChatModel) else step

        return rebuild(model, fitted)

    def __deepcopy__(self, memo: object) -> "TokenWindow":
        return self  # A copy of a chain shares its window, as threads do.

    def for_model(self, model: BaseChatModel) -> "TokenWindow":
        """This window, sharing its caches, with that model as its own."""
        window = copy(self)
        window._own = self.target(model)
        window.chat_model, window.counter = model, window._own.counter
        return window

    def target(self, model: Step | None) -> Target:
        """The counter and limits for calls to a model, or for the window's own."""
        if not isinstance(model, BaseChatModel):
            return self._own
        with self._lock:
            if id(model) not in self._targets:
                counter = self.counter.for_model(model) if self.counter else TokenCounter(model)
                self._targets[id(model)] = (model, self._target_for(counter))
            return self._targets[id(model)][1]

    def capacity(self, model: Step) -> int:
        """The raw tokens that a model can take, or `max_input_tokens` if that is not known."""
        target = self.target(chat_model(model))
        meter = target.counter.for_call()
        return (target.model_budget(meter) or target.budget(meter)).tokens

    def _target_for(self, counter: TokenCounter) -> Target:
        window = self.context_window
        if window and self.counter and counter.model_name != self.counter.model_name:
            # The figure was given for another model, such as the one that this is a fallback for.
            window = min(window, counter.limits.window or window)
        return Target(
            counter=counter,
            max_input_tokens=self.max_input_tokens,
            context_window=window,
            reserve=self.reserve,
        )


def _tokens(name: str, value: object, least: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _strategies(given: object) -> list[Strategy]:
    strategies = []
    for item in given if isinstance(given, list | tuple) else [given]:
        strategy = item() if isinstance(item, type) and issubclass(item, Strategy) else item
        if not isinstance(strategy, Strategy):
            raise TypeError(
                "strategy takes Truncate, Relevance, Summarize or your own Strategy, as a class, "
                f"an instance or a list, not {item!r}."
            )
        strategies.append(strategy)
    return strategies
