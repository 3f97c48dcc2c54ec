"""An agent's model with its tools: it fits each request, and adds the history tools when due."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool

from langchain_tokenwindow.agents.history import NAMES, answer_ahead, is_owner_wide
from langchain_tokenwindow.agents.run import AgentRun
from langchain_tokenwindow.agents.stored_turn import StoredTurn
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.models.chains import Step, bound_model
from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.transcript.messages import as_messages, copy_message
from langchain_tokenwindow.window.fit import Fitted, leaves_out
from langchain_tokenwindow.window.fitted_model import FittedModel, replace_models
from langchain_tokenwindow.window.landmarks import last_receipts
from langchain_tokenwindow.window.options import Options
from langchain_tokenwindow.window.report import ContextBudgetError
from langchain_tokenwindow.window.request import Call, Request
from langchain_tokenwindow.window.send import answered, send

T = TypeVar("T")

NEEDS_STORE = "needs a store: TokenWindowMiddleware(window, store=...)."

_MOST_TOOLS = 128  # OpenAI refuses a request with more.


class _Streamed(BaseCallbackHandler):
    """Collects a reply as it is streamed, in case the stream is stopped."""

    run_inline = True

    def __init__(self) -> None:
        self.texts: list[str] = []

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        self.texts.append(chunk.text if chunk else token)


class AgentStep:
    """What the model calls of one step of an agent share. Retries and fallbacks make several.

    It is no dataclass, as tracing would then record all that it holds with each request.

    Args:
        options: How to fit.
        history_tools: The history tools, unless they are switched off.
        state: The private state, which the step may change. A plain graph has none.
        always: Whether an agent with no tools of its own gets the history tools too.
        compact: Whether the model has just asked for a cut.
        store: The agent's store, if it has one.
        turn: The turn in that store. A sub-agent has none, and only reads its owner's memory.

    Attributes:
        was_fitted: Whether any call has been fitted.
        streamed: What the last call has streamed, if there is a `turn`.
    """

    def __init__(
        self,
        options: Options,
        history_tools: Sequence[BaseTool],
        state: dict[str, Any] | None = None,
        *,
        always: bool = False,
        compact: bool = False,
        store: Store | None = None,
        turn: StoredTurn | None = None,
    ) -> None:
        self.options, self.history_tools, self.state = options, history_tools, state
        self.always, self.compact, self.store, self.turn = always, compact, store, turn
        self.was_fitted, self.streamed = False, _Streamed()

    def request(self, input: Any, config: RunnableConfig, *, can_look_up: bool) -> Request:
        """The request for what has reached a model. It also completes the call's own config.

        Raises:
            ValueError: If a setting needs a store, and there is none.
        """
        run, self.was_fitted = AgentRun(config), True
        for name, value in (("owner", run.owner), ("session_id", run.thread_id)):
            if value is not None:
                config["metadata"].setdefault(name, value)  # For usage and traces.
        if self.compact or run.is_sub_agent:  # A sub-agent inherits the config of its parent.
            config["configurable"]["compact"] = self.compact
        if self.turn:
            callbacks, self.streamed = config["callbacks"], _Streamed()
            if isinstance(callbacks, BaseCallbackManager) and callbacks.handlers:
                config["callbacks"] = callbacks = callbacks.copy()
                callbacks.add_handler(self.streamed)
            return self.turn.request(as_messages(input), self.state, can_look_up=can_look_up)
        if run.rewind_to is not None and not run.is_sub_agent:
            raise ValueError(f"rewind_to {NEEDS_STORE}")
        request = Request.of(input, state=self.state, can_look_up=can_look_up)
        if self.store and run.thread_id:
            return replace(request, store=self.store, session_id=run.thread_id, owner=run.owner)
        return request

    def bind(
        self,
        model: Step,
        tools: Sequence[Any] | None,
        keywords: Mapping[str, Any],
        *,
        may_offer: bool,
    ) -> Step:
        """A model with tools and keywords bound. Each of its fallbacks is fitted for itself."""
        is_wanted = self.history_tools and (may_offer or self.always)
        offers = is_wanted and _has_place_for_history_tools(tools or ())
        return replace_models(
            model, lambda bare: AgentModel(bare, self, tools, keywords, bool(offers))
        )


class AgentModel(FittedModel):
    """Binds its tools only when it is called, as the messages decide which are offered.

    Args:
        model: The bare chat model.
        step: The step of the agent that this is part of.
        tools: The arguments for `bind_tools`, or `None` if there are only keywords to bind.
        keywords: The keywords to bind.
        offers: Whether to add the history tools once something is left out.
    """

    def __init__(
        self,
        model: Step,
        step: AgentStep,
        tools: Sequence[Any] | None,
        keywords: Mapping[str, Any],
        offers: bool,
    ) -> None:
        super().__init__(step.options, model)
        self._step, self._tools, self._keywords, self._offers = step, tools, keywords, offers
        self._bound: dict[bool, tuple[Step, dict[str, Any]]] = {}

    def bound(self, history_tools: bool = False) -> tuple[Step, dict[str, Any]]:
        """The real model bound as the agent asked, and all the keywords that it is then sent."""
        if history_tools not in self._bound:
            tools = [*(self._tools or ()), *(self._step.history_tools if history_tools else ())]
            if self._tools is None and not history_tools:
                model = self.model.bind(**self._keywords)
            else:
                model = self.model.bind_tools(tools, **self._keywords)  # type: ignore[attr-defined]
            bindings = found.bindings if (found := bound_model(model)) else ()
            settings = {key: value for each in bindings for key, value in each.items()}
            if tools and "tools" not in settings:  # It keeps them to itself, but has to send them.
                settings = {"tools": tools, **self._keywords, **settings}
            self._bound[history_tools] = model, settings
        return self._bound[history_tools]

    def _send(
        self, input: Any, config: RunnableConfig, settings: Any, ask: Callable[[Fitted], Steps[T]]
    ) -> Steps[tuple[Fitted, T]]:
        request = self._step.request(input, config, can_look_up=self._offers)

        def call(history_tools: bool) -> Call:
            keywords = {**settings, **self.bound(history_tools)[1]}
            offered = replace(request, history_tools=history_tools)
            return Call.of(self.options, offered, self.model, keywords, config)

        # Once offered they stay, since a change of tools empties the provider's prompt cache.
        previous, _ = last_receipts(request.transcript, None)
        has_other_threads = request.owner and is_owner_wide(self.options)
        if self._offers and (
            has_other_threads
            or (previous and previous.receipt.history_tools)
            or leaves_out(call(False))
        ):
            try:
                return (yield from send(call(True), ask))
            except ContextBudgetError as error:
                if error.__cause__:  # The provider has refused it already.
                    raise
        return (yield from send(call(False), ask))  # It may have been over by just those tools.

    def _outgoing(self, fitted: Fitted, settings: dict[str, Any]) -> tuple[Step, Any, Any]:
        model, bound = self.bound(fitted.call.request.history_tools)
        unbound = {key: value for key, value in settings.items() if key not in bound}
        return model, *super()._outgoing(fitted, unbound)[1:]

    def _answered(self, fitted: Fitted, reply: AIMessage) -> Steps[None]:
        if self._step.turn:
            self._step.turn.said = {reply.id: copy_message(reply)}
        yield from answered(fitted, reply)
        if self._offers:
            answer_ahead(fitted, reply)


def _has_place_for_history_tools(tools: Sequence[Any]) -> bool:
    """Whether they can be added without a clash of names, or one tool too many."""
    if len(tools) <= _MOST_TOOLS < len(tools) + len(NAMES):
        return False
    return not any(_name_of(tool) in NAMES for tool in tools)


def _name_of(tool: Any) -> object:
    if isinstance(tool, Mapping):
        return tool.get("function", tool).get("name")
    return getattr(tool, "name", None) or getattr(tool, "__name__", None)
