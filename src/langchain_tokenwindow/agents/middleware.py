"""The window as middleware for `create_agent`."""

from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import takewhile
from typing import Any, Literal
from uuid import uuid4
from weakref import WeakValueDictionary

from langchain.agents import factory
from langchain.agents.middleware.types import (
    AgentMiddleware,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.utils.utils import LC_ID_PREFIX
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.types import Command

from langchain_tokenwindow import bridge
from langchain_tokenwindow.agents.checkpoints import threads_of
from langchain_tokenwindow.agents.history import NAMES, calling_reply
from langchain_tokenwindow.agents.history_tools import (
    HistoryTool,
    HistoryTools,
    check_needs_no_store,
)
from langchain_tokenwindow.agents.model import NEEDS_STORE, AgentStep
from langchain_tokenwindow.agents.owner_check import AgentBuilder
from langchain_tokenwindow.agents.run import AgentRun
from langchain_tokenwindow.agents.stand_in import FittedRequest
from langchain_tokenwindow.agents.state import WindowState
from langchain_tokenwindow.agents.stored_turn import StoredTurn
from langchain_tokenwindow.bridge import Steps, arun, offload, run, running_future
from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.stores.opening import open_store
from langchain_tokenwindow.stores.types import (
    HistoryChangedError,
    SessionId,
    session_key,
)
from langchain_tokenwindow.transcript.messages import as_messages, is_reply, is_result
from langchain_tokenwindow.transcript.receipt import RECEIPT, Receipt, noted
from langchain_tokenwindow.transcript.turns import has_calls
from langchain_tokenwindow.window.token_window import TokenWindow

_ToolResult = ToolMessage | Command[Any]
_Saver = BaseCheckpointSaver[Any]

# deepagents' tool leaves the work to its summarisation, which this middleware may have replaced.
_REPLACED, _COMPACT_TOOL = "SummarizationMiddleware", "compact_conversation"
_COMPACTED = "Conversation compacted. Older messages are no longer shown in full."

_CLOSING_SECONDS = 0.25
# For each store and thread with an async model call under way: done once its reply is stored.
_replies: WeakValueDictionary[object, Future[None]] = WeakValueDictionary()

factory.StateGraph = AgentBuilder  # type: ignore[attr-defined]


# The state is typed `Any`, or a list of this and other middleware would not pass a type checker.
class TokenWindowMiddleware(AgentMiddleware[Any, Any]):
    """Fits each of an agent's model calls, and can keep its threads in a store.

    The fit is made at the moment that the model is called, so it sees the request as all other
    middleware has left it, wherever this one is listed. It never shortens the agent's state.

    Args:
        window: How to fit. By default, to the model's own limits, with a `Digest`.
        store: A `Store`, or anything that `open_store` takes. Each thread is kept there under its
            `thread_id`, for its `owner`. With no checkpointer it is the agent's memory. With one,
            it follows the state. List the middleware first, to begin and end each turn.
        history_tools: Whether to offer the model `search_history` and `read_history` once
            something is out of view. Only with `"always"` does an agent with no tools get them.
        name: The middleware's name. deepagents puts it in the place of its own middleware of that
            name, so `"SummarizationMiddleware"` replaces its summarisation.

    Raises:
        TypeError: If an argument has the wrong type, or a subclass with a store has its own
            `before_agent` or `after_agent`.
        ValueError: If a strategy reads the owner's other threads, and there is no store.

    Example:
        window = TokenWindow(max_input_tokens=20_000)
        agent = create_agent(llm, tools, middleware=[TokenWindowMiddleware(window)])
    """

    state_schema = WindowState

    def __init__(
        self,
        window: TokenWindow | None = None,
        *,
        store: Any = None,
        history_tools: bool | Literal["always"] = True,
        name: str | None = None,
    ) -> None:
        if not isinstance(history_tools, bool) and history_tools != "always":
            raise TypeError(f'history_tools is True, False or "always", not {history_tools!r}.')
        self._history = HistoryTools(window)
        self._name = name
        self.window: TokenWindow = self._history.window
        self.history_tools: bool | Literal["always"] = history_tools
        self.store: Store | None = None if store is None else open_store(store)
        if self.store is None:
            check_needs_no_store(self.window.options)
        else:
            self.__class__ = _with_turn_hooks(type(self))

    @property
    def name(self) -> str:
        """The name that was given, or else the class's."""
        return self._name or super().name

    def erase(self, owner: SessionId, checkpointer: _Saver | None = None) -> int:
        """Erase an owner's conversations, and delete their threads from a checkpointer.

        Returns:
            How many conversations with messages were erased.

        Raises:
            ValueError: If there is no store.
        """
        return run(self._erase(owner, checkpointer))

    async def aerase(self, owner: SessionId, checkpointer: _Saver | None = None) -> int:
        """The async twin of `erase`."""
        return await arun(self._erase(owner, checkpointer))

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse]
    ) -> ModelResponse | ExtendedModelResponse:
        """Pass the request on, with a model that fits whatever finally reaches it."""
        fitted = run(self._fitted(request))
        try:
            response = handler(fitted)
        except BaseException:
            _save_streamed(fitted.step)
            raise
        return _finished(response, fitted)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse]],
    ) -> ModelResponse | ExtendedModelResponse:
        """`wrap_model_call`, for an agent that is run asynchronously."""
        fitted = await arun(self._fitted(request))
        saved = _replies[id(self.store), AgentRun(ensure_config()).thread_id] = running_future()
        try:
            response = await handler(fitted)
        except BaseException:
            await offload(_save_streamed, fitted.step)
            raise
        else:
            return await offload(_finished, response, fitted)
        finally:
            saved.set_result(None)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> _ToolResult:
        """Supply a history tool when the model calls one, and store each result."""
        return run(self._call_tool(request, handler))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[..., Any]
    ) -> _ToolResult:
        """`wrap_tool_call`, for an agent that is run asynchronously."""
        return await arun(self._call_tool(request, handler))

    def _turn(self, state: Any, run: AgentRun) -> StoredTurn | None:
        return StoredTurn(self.store, run, state) if self.store and not run.is_sub_agent else None

    def _enter(self, state: Any) -> Steps[StoredTurn | None]:
        """Check the owner, as a resumed run may begin at any step. Gives the stored turn."""
        if turn := self._turn(state, AgentRun(ensure_config())):
            yield from turn.enter()
        return turn

    def _begin(self, state: Any) -> Steps[dict[str, Any] | None]:
        if not (turn := self._turn(state, run := AgentRun(ensure_config()))):
            return None
        if saved := _replies.get((id(self.store), run.thread_id)):
            with suppress(TimeoutError):  # A stream that was left with `break` is still closing.
                yield from bridge.wait(saved, _CLOSING_SECONDS)
        reset = yield from turn.enter(starts=True)
        update = {RECEIPT: {"turn": turn.place}} | ({"messages": reset} if reset else {})
        return None if update == {RECEIPT: _private(state)} else update

    def _end(self, state: Any) -> Steps[None]:
        with suppress(HistoryChangedError):  # The caller still gets the reply, as with a chain.
            if turn := (yield from self._enter(state)):
                turn.save()

    def _fitted(self, request: ModelRequest[Any]) -> Steps[FittedRequest]:
        turn, private = (yield from self._enter(request.state)), {**_private(request.state)}
        if turn:
            private["turn"] = turn.place
        elif (run := AgentRun(ensure_config())).checkpoints and run.owner and not run.is_nested:
            private["owner"] = run.owner
        results = takewhile(is_result, reversed(request.messages))
        step = AgentStep(
            self.window.options,
            self._history.tools if self.history_tools else (),
            private,
            always=self.history_tools == "always",
            compact=any((m.name, m.content) == (_COMPACT_TOOL, _COMPACTED) for m in results),
            store=self.store,
            turn=turn,
        )
        return FittedRequest.of(request, step)

    def _call_tool(self, request: ToolCallRequest, handler: Any) -> Steps[_ToolResult]:
        turn, call = (yield from self._enter(request.state)), request.tool_call
        result: _ToolResult
        if (self.name, call["name"]) == (_REPLACED, _COMPACT_TOOL):
            # The next model call sees this answer, and cuts.
            result = ToolMessage(_COMPACTED, name=_COMPACT_TOOL, tool_call_id=call["id"])
        else:
            result = yield from bridge.call(handler, handler, self._with_tool(request, turn))
        if turn and not turn.is_checkpointed:
            # Its effects have happened, so the result is kept even if the run now fails.
            update = result.update if isinstance(result, Command) else {"messages": [result]}
            messages = as_messages(update.get("messages", [])) if isinstance(update, dict) else []
            if results := list(filter(is_result, messages)):
                turn.save(interim=results)
        return result

    def _with_tool(self, request: ToolCallRequest, turn: StoredTurn | None) -> ToolCallRequest:
        """The tools are not registered with the agent, or every request would list them."""
        name = request.tool_call["name"]
        if name not in NAMES or not self.history_tools:
            return request
        if request.tool is not None:  # The agent has its own, which this request may have hidden.
            messages = request.state["messages"]
            at = calling_reply(messages, request.tool_call["id"])
            if at is None or not Receipt.read(messages[at]).history_tools:
                return request
        return request.override(tool=HistoryTool(name, self.window.options, turn=turn).as_tool())

    def _erase(self, owner: SessionId, saver: _Saver | None) -> Steps[int]:
        if self.store is None:
            raise ValueError(f"erase {NEEDS_STORE}")
        name = session_key(owner, name="owner")
        threads = self.store.session_ids(name)
        count = self.store.erase(name)  # First, as that stops the runs that are under way.
        if saver:
            for thread in threads | (yield from threads_of(saver, name)):
                if not self.store.read(thread, 0, 0).owner:  # Or it has been given to another.
                    yield from bridge.call(saver.delete_thread, saver.adelete_thread, thread)
        return count


def _with_turn_hooks(kind: Any) -> Any:
    """A subclass for middleware that has a store.

    LangChain adds a step to the graph for each hook that a class has, and other agents need none.
    """
    for hook in ("before_agent", "abefore_agent", "after_agent", "aafter_agent"):
        if getattr(kind, hook) is not getattr(AgentMiddleware, hook):
            raise TypeError(f"store= needs {kind.__name__}.{hook}. Move yours to other middleware.")

    class Storing(kind):  # type: ignore[misc]
        def before_agent(self, state: Any, runtime: Any) -> Any:
            return run(self._begin(state))

        async def abefore_agent(self, state: Any, runtime: Any) -> Any:
            return await arun(self._begin(state))

        def after_agent(self, state: Any, runtime: Any) -> None:
            run(self._end(state))

        async def aafter_agent(self, state: Any, runtime: Any) -> None:
            await arun(self._end(state))

    Storing.__name__ = kind.__name__
    return Storing


def _private(state: Mapping[str, Any]) -> Any:
    return state.get(RECEIPT) or {}


def _save_streamed(step: AgentStep) -> None:
    """Store what a reply had streamed when it was stopped or cut off."""
    if step.turn and not step.turn.is_checkpointed and (text := "".join(step.streamed.texts)):
        step.turn.save(interim=[AIMessage(text, response_metadata={"interrupted": True})])


def _finished(
    response: ModelResponse, request: FittedRequest
) -> ModelResponse | ExtendedModelResponse:
    """Store a response, and give it with any change to the private state.

    Raises:
        RuntimeError: If a model has answered a request that was not fitted.
    """
    for reply in () if request.step.was_fitted else filter(is_reply, response.result):
        # A reply that middleware has made up itself has none of these.
        is_models = reply.usage_metadata or "model_provider" in reply.response_metadata
        if (is_models or (reply.id or "").startswith(LC_ID_PREFIX)) and not noted(reply):
            raise RuntimeError(
                "The agent's model was called without a fit. Middleware that is listed after "
                "TokenWindowMiddleware must pass the request on, changed only with "
                "request.override(). If it does, upgrade langchain-tokenwindow for this LangChain."
            )
    if turn := request.step.turn:
        # A reader who stops now stops the run too, so this cannot wait for its end.
        is_unfinished = not turn.is_checkpointed and any(map(has_calls, response.result[-1:]))
        for message in response.result:
            message.id = message.id or str(uuid4())
        turn.save([] if is_unfinished else response.result)
    # LangGraph streams every write to the state, so it is written only when it has changed.
    if request.step.state == _private(request.state):
        return response
    return ExtendedModelResponse(response, Command(update={RECEIPT: request.step.state}))
