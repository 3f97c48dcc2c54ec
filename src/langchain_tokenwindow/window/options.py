"""A window's options, checked once, and what they mean for a call to one model."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.counting.request import RequestCounter
from langchain_tokenwindow.models.chains import Step
from langchain_tokenwindow.strategies.base import Strategy, whole_number
from langchain_tokenwindow.window.report import Fit


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `TokenWindow`, which describes them. Make one with `checked`.

    Attributes:
        chat_model: The window's own model without its bindings, if it was given one.
        has_model: Whether it was given a model, a model's name or a counter.
        model_name: The name of the model that `context_window` was given for.
        id: Keeps the memos of this window's strategies apart from those of other windows.
    """

    strategies: tuple[Strategy, ...]
    max_input_tokens: int | None
    context_window: int | None
    reserve: int | None
    cut_to: float | None
    keep_first: int
    pin: Callable[[BaseMessage], object] | Literal[False] | None
    prompt_cache: bool
    on_fit: Callable[[Fit], object] | None
    counter: TokenCounter
    chat_model: BaseChatModel | None
    has_model: bool
    model_name: str | None
    id: Hashable = field(default_factory=uuid4)

    def checked(self) -> "Options":
        """These options with plain numbers.

        Raises:
            TypeError: If `pin` or `on_fit` is not a function, or `prompt_cache` not a bool.
            ValueError: If a number is out of its range.
        """
        numbers: dict[str, Any] = {}
        lowest = {"max_input_tokens": 1, "context_window": 1, "reserve": 0, "keep_first": 0}
        for name, least in lowest.items():
            if (value := getattr(self, name)) is not None:
                numbers[name] = whole_number(name, value, least)
        check_share("cut_to", 1 if self.cut_to is None else self.cut_to)
        if self.on_fit is not None and not callable(self.on_fit):
            raise TypeError(f"on_fit must be a function that takes a Fit, not {self.on_fit!r}.")
        if not (self.pin is None or self.pin is False or callable(self.pin)):
            raise TypeError(f"pin must be a function that takes a message, not {self.pin!r}.")
        if not isinstance(self.prompt_cache, bool):
            raise TypeError(f"prompt_cache must be True or False, not {self.prompt_cache!r}.")
        return replace(self, **numbers)

    def for_call(
        self, model: Step | None, settings: Mapping[str, Any]
    ) -> tuple[RequestCounter, "Options"]:
        """The counter and the options for a call to a model, or to the window's own."""
        chat_model = model if isinstance(model, BaseChatModel) else None
        counter = self.counter.for_call(chat_model, settings)
        if self.context_window and self.model_name and counter.spec.name != self.model_name:
            # The figure was given for another model, such as the one that this is a fallback for.
            window = min(self.context_window, counter.spec.limits.window or self.context_window)
            return counter, replace(self, context_window=window)
        return counter, self

    def __deepcopy__(self, memo: object) -> "Options":
        return self  # A copy of a chain shares its window, as threads do.


def check_share(name: str, share: float) -> None:
    """Raise `ValueError` unless the option of this name is above 0 and at most 1."""
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 < share <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {share!r}.")


def as_strategies(given: object) -> tuple[Strategy, ...]:
    """The strategies that `strategy=` names: a class, an instance or a list of them.

    Raises:
        TypeError: If one of them is not a `Strategy`.
    """
    strategies = []
    for item in given if isinstance(given, list | tuple) else [given]:
        strategy = item() if isinstance(item, type) and issubclass(item, Strategy) else item
        if not isinstance(strategy, Strategy):
            raise TypeError(
                "strategy takes Digest, Truncate, Relevance, Summarize, Facts or your own "
                f"Strategy, as a class, an instance or a list, not {item!r}."
            )
        strategies.append(strategy)
    return tuple(strategies)
