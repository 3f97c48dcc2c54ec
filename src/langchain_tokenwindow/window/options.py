"""A window's options, checked once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral, Real
from uuid import UUID, uuid4

from langchain_tokenwindow.strategies.base import Strategy
from langchain_tokenwindow.window.report import Fit


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `TokenWindow`, which describes them.

    Raises:
        TypeError: If `on_fit` is not a function.
        ValueError: If a number is out of its range.
    """

    strategies: tuple[Strategy, ...]
    max_input_tokens: int | None
    context_window: int | None
    reserve: int | None
    cut_to: float | None
    keep_first: int
    on_fit: Callable[[Fit], object] | None
    id: UUID = field(default_factory=uuid4)
    """Keeps the memos of this window's strategies apart from those of other windows."""

    def __post_init__(self) -> None:
        least = {"max_input_tokens": 1, "context_window": 1, "reserve": 0, "keep_first": 0}
        for name, low in least.items():
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
                raise ValueError(f"{name} must be a whole number of at least {low}, not {value!r}.")
            object.__setattr__(self, name, int(value))
        share = 1 if self.cut_to is None else self.cut_to
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < share <= 1:
            raise ValueError(f"cut_to must be above 0 and at most 1, not {share!r}.")
        if self.on_fit is not None and not callable(self.on_fit):
            raise TypeError(f"on_fit must be a function that takes a Fit, not {self.on_fit!r}.")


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
                "strategy takes Digest, Truncate, Relevance, Summarize or your own Strategy, as a "
                f"class, an instance or a list, not {item!r}."
            )
        strategies.append(strategy)
    return tuple(strategies)
