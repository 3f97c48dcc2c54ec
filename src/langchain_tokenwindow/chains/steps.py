"""The steps that take the place of a remembered chain's prompts and models.

They are shared by every turn, and find the running one in the config. Neither adds a run to traces.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.prompt_values import PromptValue
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import Runnable, RunnableConfig, RunnablePassthrough, ensure_config

from langchain_tokenwindow.bridge import Steps, arun, run
from langchain_tokenwindow.chains import placement
from langchain_tokenwindow.chains.layout import ChainLayout, PromptPlace
from langchain_tokenwindow.chains.turn import TURN, Turn
from langchain_tokenwindow.models.chains import Step, rebuild
from langchain_tokenwindow.transcript.messages import as_messages
from langchain_tokenwindow.transcript.transcript import Transcript
from langchain_tokenwindow.window.budget import check_budget
from langchain_tokenwindow.window.fit import Fitted
from langchain_tokenwindow.window.fitted_model import FittedModel
from langchain_tokenwindow.window.options import Options
from langchain_tokenwindow.window.request import Call, Request
from langchain_tokenwindow.window.send import answered, send
from langchain_tokenwindow.window.token_window import TokenWindow

T = TypeVar("T")


class PromptStep(Runnable[Any, PromptValue]):
    """Takes the place of a prompt, and has the turn render it."""

    def __init__(self, place: PromptPlace) -> None:
        self._place = place

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> PromptValue:
        return run(placement.render(self._place, input, ensure_config(config)))

    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **_: Any
    ) -> PromptValue:
        return await arun(placement.render(self._place, input, ensure_config(config)))


class ModelStep(FittedModel):
    """Takes the place of a model, and asks the turn what to send.

    Args:
        options: How to fit.
        model: The bare chat model.
        after: The last prompt ahead of it in the chain, if any.
    """

    def __init__(self, options: Options, model: Step, after: PromptPlace | None) -> None:
        check_budget(options, model)
        super().__init__(options, model)
        self._after = after

    def _send(
        self, input: Any, config: RunnableConfig, settings: Any, ask: Callable[[Fitted], Steps[T]]
    ) -> Steps[tuple[Fitted, T]]:
        turn: Turn = config["configurable"][TURN]
        request = Request.continuing([], Transcript(as_messages(input), name=turn.transcript.name))
        as_it_is = Call.of(self.options, request, self.model, settings, config)
        if not (call := placement.call(turn, self._after, input, as_it_is)):
            return (yield from send(as_it_is, ask))
        fitted, reply = yield from send(call, ask)
        turn.receipt = fitted.receipt
        return fitted, reply

    def _began(self, fitted: Fitted, chunks: list[Any]) -> None:
        if self._after is None or self._after.is_last:
            fitted.call.config["configurable"][TURN].reply_chunks = chunks

    def _is_stopped(self, fitted: Fitted) -> bool:
        return bool(fitted.call.config["configurable"][TURN].is_abandoned)

    def _answered(self, fitted: Fitted, reply: AIMessage) -> Steps[None]:
        turn: Turn = fitted.call.config["configurable"][TURN]
        turn.reply = reply
        yield from answered(fitted, reply)
        if fitted.call.earlier:
            yield from turn.work_ahead(reply)


def with_memory_steps(layout: ChainLayout, options: Options) -> Step:
    """A copy of the chain with its prompts and models replaced."""
    place: PromptPlace | None = None
    ends = [at for at, step in enumerate(layout.steps, 1) if isinstance(step, BasePromptTemplate)]
    upcoming = iter(ends)

    def replaced(step: Step) -> Step:
        nonlocal place
        if isinstance(step, BasePromptTemplate):
            # One that a call's config has chosen was not seen, and stands where the last one does.
            place = PromptPlace(step, layout.steps[next(upcoming, max(ends, default=0)) :])
            return PromptStep(place)
        if isinstance(step, TokenWindow):  # The model's step does its work, and sees more.
            return RunnablePassthrough()
        own, model = (
            (step.options, step.model) if isinstance(step, FittedModel) else (options, step)
        )
        return ModelStep(own, model, place) if isinstance(model, BaseChatModel) else step

    return rebuild(layout.chain, replaced)
