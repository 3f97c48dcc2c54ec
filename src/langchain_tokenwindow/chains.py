"""Looking inside a chain, and rebuilding it with some steps replaced."""

from collections.abc import Callable
from typing import Any, TypeAlias

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import (
    Runnable,
    RunnableAssign,
    RunnableBranch,
    RunnableConfig,
    RunnableParallel,
    RunnableSequence,
    RunnableWithFallbacks,
)
from langchain_core.runnables.base import RunnableBindingBase, RunnableEachBase
from langchain_core.runnables.configurable import DynamicRunnable

Step: TypeAlias = Runnable[Any, Any]


def rebuild(chain: Step, replace: Callable[[Step], Step]) -> Step:
    """A copy of the chain with `replace` applied to each innermost step, in running order.

    Bindings, retries and fallbacks stay outside the replacement, so a step that stands in for a
    model receives the bound tools as keyword arguments.
    """

    def inner(step: Step) -> Step:
        return rebuild(step, replace)

    update: dict[str, Any]
    if isinstance(chain, RunnableSequence):
        first, *middle, last = map(inner, chain.steps)
        update = {"first": first, "middle": middle, "last": last}
    elif isinstance(chain, RunnableBindingBase | RunnableEachBase):
        update = {"bound": inner(chain.bound)}
    elif isinstance(chain, RunnableWithFallbacks):
        update = {"runnable": inner(chain.runnable), "fallbacks": [*map(inner, chain.fallbacks)]}
    elif isinstance(chain, RunnableParallel):
        update = {"steps__": {key: inner(step) for key, step in chain.steps__.items()}}
    elif isinstance(chain, RunnableAssign):
        update = {"mapper": inner(chain.mapper)}
    elif isinstance(chain, RunnableBranch):
        branches = [(condition, inner(step)) for condition, step in chain.branches]
        update = {"branches": branches, "default": inner(chain.default)}
    elif isinstance(chain, DynamicRunnable):
        default: Any = inner(chain.default)
        return _Configured.model_construct(default=default, original=chain, replace=replace)
    else:
        return replace(chain)
    return chain.model_copy(update=update)


def steps(chain: Step) -> list[Step]:
    """The innermost steps of a chain, in running order."""
    found: list[Step] = []

    def note(step: Step) -> Step:
        found.append(step)
        return step

    rebuild(chain, note)
    return found


def chat_model(chain: object) -> BaseChatModel | None:
    """The first chat model in a chain, without its bindings."""
    if not isinstance(chain, Runnable):
        return None
    return next((step for step in steps(chain) if isinstance(step, BaseChatModel)), None)


class _Configured(DynamicRunnable[Any, Any]):
    """A step that each call's config chooses, rebuilt once it is chosen."""

    original: DynamicRunnable[Any, Any]
    replace: Callable[[Step], Step]

    @property
    def config_specs(self) -> list[Any]:
        return self.original.config_specs

    def _prepare(self, config: RunnableConfig | None = None) -> tuple[Step, RunnableConfig]:
        chosen, config = self.original.prepare(config)
        if chosen is self.original.default:
            return self.default, config
        return rebuild(chosen, self.replace), config
