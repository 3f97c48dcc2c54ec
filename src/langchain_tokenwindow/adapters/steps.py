"""The steps that take the place of a remembered chain's prompts and models.

They are shared by every turn, and find the running one in the config. Neither adds a run to traces.
"""

from collections.abc import Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.prompt_values import PromptValue
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import Runnable, RunnableConfig, RunnablePassthrough, ensure_config

from langchain_tokenwindow.adapters.calls import TurnCall
from langchain_tokenwindow.adapters.layout import ChainLayout
from langchain_tokenwindow.adapters.placement import Placement
from langchain_tokenwindow.adapters.prompts import Prompt, placeholders, variables
from langchain_tokenwindow.bridge import Steps, arun, run
from langchain_tokenwindow.models.chains import Step, rebuild
from langchain_tokenwindow.window.call import Call
from langchain_tokenwindow.window.fitted_model import FittedModel, merged
from langchain_tokenwindow.window.token_window import TokenWindow

PLACEMENT = "__tokenwindow_placement"
"""The key of the turn's `Placement` in `configurable`. The underscores keep it out of traces."""


class PromptStep(Runnable[Any, PromptValue]):
    """Takes the place of a prompt.

    Args:
        prompt: The user's prompt.
        later: The steps that follow it, in running order.

    Attributes:
        model: The model that the prompt is for, if that can be seen.
        leads_to_model: True if no step comes between the two.
    """

    def __init__(self, prompt: Prompt, later: Sequence[Step]) -> None:
        self.prompt, self.variables, self.slots = prompt, variables(prompt), {*placeholders(prompt)}
        first = next((s for s in later if isinstance(s, BaseChatModel | BasePromptTemplate)), None)
        self.model = first if isinstance(first, BaseChatModel) else None
        self.leads_to_model = self.model is not None and later[0] is self.model

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> PromptValue:
        return run(self._render(input, config))

    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **_: Any
    ) -> PromptValue:
        return await arun(self._render(input, config))

    def _render(self, input: Any, config: RunnableConfig | None) -> Steps[PromptValue]:
        placement, config = _find_placement(config)
        return placement.render(self, input, config)


class ModelStep(FittedModel):
    """Takes the place of a model. `prompt` is the last one ahead of it in the chain, if any."""

    def __init__(self, window: TokenWindow, model: Step, prompt: PromptStep | None) -> None:
        super().__init__(window, model)
        self._prompt = prompt

    def may_get(self, history_key: str) -> bool:
        """False for a model whose prompt has no place for history, such as a translator."""
        return self._prompt is None or history_key in self._prompt.variables

    def _call(self, input: Any, config: RunnableConfig | None, settings: dict[str, Any]) -> Call:
        placement, config = _find_placement(config)
        return placement.call(self, input, settings, config)

    def _answered(self, call: Call, chunks: list[Any]) -> Steps[None]:
        assert isinstance(call, TurnCall)
        yield from call.answered(merged(chunks))
        call.answer.chunks = chunks


def with_memory_steps(layout: ChainLayout, window: TokenWindow) -> Step:
    """A copy of the chain with its prompts and models replaced."""
    found = layout.steps
    later = {id(step): found[index:] for index, step in enumerate(found, 1)}
    for index, step in enumerate(found, 1):
        # A prompt that is used twice is treated as having steps after it if either use has.
        if not isinstance(next(iter(found[index:]), None), BaseChatModel):
            later[id(step)] = found[index:]
    prompt: PromptStep | None = None

    def replaced(step: Step) -> Step:
        nonlocal prompt
        if isinstance(step, BasePromptTemplate):
            # One that a call's config has chosen was not seen, and stands where the last one does.
            known = step if id(step) in later else next(reversed(layout.prompts), None)
            prompt = PromptStep(step, later.get(id(known), ()))
            return prompt
        if isinstance(step, TokenWindow):  # The model's step does its work, and sees more.
            return RunnablePassthrough()
        own_window, model = window, step
        if isinstance(step, FittedModel):
            own_window, model = step.window, step.model
        return ModelStep(own_window, model, prompt) if isinstance(model, BaseChatModel) else step

    return rebuild(layout.chain, replaced)


def _find_placement(config: RunnableConfig | None) -> tuple[Placement, RunnableConfig]:
    if not config or "configurable" not in config:  # A streamed fallback passes it by context.
        config = ensure_config(config)
    return config["configurable"][PLACEMENT], config
