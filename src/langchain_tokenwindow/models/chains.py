"""Looking inside a chain, and rebuilding it with some steps replaced."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, cast

from langchain_core.language_models import BaseChatModel, BaseLanguageModel
from langchain_core.runnables import (
    Runnable,
    RunnableAssign,
    RunnableBranch,
    RunnableConfig,
    RunnableParallel,
    RunnableSequence,
    RunnableWithFallbacks,
    ensure_config,
)
from langchain_core.runnables.base import RunnableBindingBase, RunnableEachBase
from langchain_core.runnables.config import merge_configs
from langchain_core.runnables.configurable import DynamicRunnable

from langchain_tokenwindow import _compat

Step: TypeAlias = Runnable[Any, Any]


def rebuild(chain: Step, replace: Callable[[Step], Step]) -> Step:
    """A copy of the chain with `replace` applied to each innermost step, in running order.

    Bindings, retries and fallbacks stay outside the replacement, so a step that stands in for a
    model receives the bound tools as keyword arguments. Where a call's config chooses a step,
    `replace` is applied to the default now and to the chosen step at each call. A model from
    `init_chat_model` that has no default shows as an `UnchosenModel` until then.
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
    elif isinstance(chain, _Configured):
        update = {"default": inner(chain.default), "replacements": (*chain.replacements, replace)}
    elif isinstance(chain, DynamicRunnable):
        return inner(_Configured.model_construct(default=chain.default, original=chain))
    elif _compat.is_configurable_model(chain):
        default: Any = _default_model(chain)
        return inner(_ConfiguredModel.model_construct(default=default, original=chain))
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


class Bound(NamedTuple):
    """A model as a chain calls it."""

    model: BaseLanguageModel[Any]
    bindings: tuple[Mapping[str, Any], ...] = ()
    """The keywords that are bound to it, innermost first."""
    has_fallbacks: bool = False


def bound_model(chain: object, config: RunnableConfig | None = None) -> Bound | None:
    """The first model that a chain calls under this config or its own, with what is bound to it."""
    if isinstance(chain, BaseLanguageModel):
        return Bound(chain)
    if isinstance(chain, RunnableBindingBase):
        found = bound_model(chain.bound, config and merge_configs(chain.config, config))
        return found and found._replace(bindings=(*found.bindings, chain.kwargs))
    if isinstance(chain, RunnableWithFallbacks):
        found = bound_model(chain.runnable, config)
        return found and found._replace(has_fallbacks=True)
    if isinstance(chain, _ConfiguredModel):
        return bound_model(chain.original, config)
    if isinstance(chain, DynamicRunnable):
        return bound_model(chain.prepare(config)[0], config)
    if isinstance(chain, RunnableSequence | RunnableParallel):
        inner = chain.steps if isinstance(chain, RunnableSequence) else chain.steps__.values()
        return next(filter(None, (bound_model(step, config) for step in inner)), None)
    if not _compat.is_configurable_model(chain):
        return None
    return bound_model(_compat.chosen_model(chain, config) if config else _default_model(chain))


class UnchosenModel(BaseChatModel):
    """Marks the place of a model that only a call's config names. Nothing is known about it."""

    @property
    def _llm_type(self) -> str:
        return "unchosen"

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("No model was chosen. Pass config={'configurable': {'model': ...}}.")


def _default_model(configurable: Any) -> Step:
    if _compat.has_default_model(configurable):
        return _compat.chosen_model(configurable, {"configurable": {}})
    return UnchosenModel()


class _Configured(_compat.ChosenPerCall):
    """A step with configurable fields or alternatives, rebuilt once a call has chosen it."""

    original: Any
    replacements: tuple[Callable[[Step], Step], ...] = ()

    @property
    def config_specs(self) -> list[Any]:
        return list(self.original.config_specs)

    def choose(self, config: RunnableConfig | None) -> tuple[Step, RunnableConfig]:
        chosen, config = self.original.prepare(config)
        return self.default if chosen is self.original.default else self.rebuilt(chosen), config

    def rebuilt(self, chosen: Step) -> Step:
        for replace in self.replacements:
            chosen = rebuild(chosen, replace)
        return chosen

    def with_config(self, config: RunnableConfig | None = None, **kwargs: Any) -> Step:
        # The inherited method validates `default` again, which a replaced step may not pass.
        merged = merge_configs(self.config, config, cast(RunnableConfig, kwargs))
        return self.model_copy(update={"config": merged})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Pickle and deepcopy ask before there is a `default` to ask.
            raise AttributeError(name)
        return super().__getattr__(name)


class _ConfiguredModel(_Configured):
    """A model from `init_chat_model(configurable_fields=...)`, which is made anew for each call."""

    def choose(self, config: RunnableConfig | None) -> tuple[Step, RunnableConfig]:
        return self.rebuilt(_compat.chosen_model(self.original, config)), ensure_config(config)

    def bind_tools(self, *args: Any, **kwargs: Any) -> Step:
        return self._over(self.original.bind_tools(*args, **kwargs))

    def with_structured_output(self, *args: Any, **kwargs: Any) -> Step:
        return self._over(self.original.with_structured_output(*args, **kwargs))

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.default.get_input_schema(config)

    def get_output_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.default.get_output_schema(config)

    def get_graph(self, config: RunnableConfig | None = None) -> Any:
        return self.default.get_graph(config)

    def _over(self, original: Any) -> Step:
        default = self.rebuilt(_default_model(original))
        return self.model_copy(update={"default": default, "original": original})
