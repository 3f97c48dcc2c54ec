"""The same window, for `create_agent`."""

from collections.abc import Awaitable, Callable, Hashable
from threading import Lock
from typing import Annotated, Any, NotRequired

from cachetools import LRUCache
from langchain_core.messages import BaseMessage
from langchain_core.runnables import ensure_config

try:
    from langchain.agents.middleware.types import (
        AgentMiddleware,
        AgentState,
        ExtendedModelResponse,
        ModelRequest,
        ModelResponse,
        PrivateStateAttr,
    )
    from langchain.agents.structured_output import (
        AutoStrategy,
        OutputToolBinding,
        ProviderStrategy,
        ToolStrategy,
    )
    from langgraph.types import Command
except ImportError as error:
    raise ImportError(
        "TokenWindowMiddleware needs the agents extra: pip install 'langchain-tokenwindow[agents]'"
    ) from error

from langchain_tokenwindow import _compat
from langchain_tokenwindow.bridge import Steps, arun, run
from langchain_tokenwindow.window.call import Call
from langchain_tokenwindow.window.request import Request
from langchain_tokenwindow.window.token_window import TokenWindow

__all__ = ["TokenWindowMiddleware"]


class _State(AgentState[Any]):
    tokenwindow: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]


class TokenWindowMiddleware(AgentMiddleware[_State, Any]):
    """Fits each of an agent's model calls. The messages in its state are never changed.

    List it last, so that it sees the request as other middleware has left it.
    """

    state_schema = _State

    def __init__(self, window: TokenWindow | None = None) -> None:
        if window is not None and not isinstance(window, TokenWindow):
            raise TypeError(f"window must be a TokenWindow, not {type(window).__name__}.")
        self.window = window or TokenWindow()
        self._bindings: LRUCache[Hashable, tuple[object, dict[str, Any]]] = LRUCache(64)
        self._lock = Lock()

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse]
    ) -> ModelResponse | ExtendedModelResponse:
        return run(self._steps(request, handler))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse]],
    ) -> ModelResponse | ExtendedModelResponse:
        return await arun(self._steps(request, handler))

    def _steps(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]
    ) -> Steps[ModelResponse | ExtendedModelResponse]:
        state = dict(_saved(request))
        system = [request.system_message] if request.system_message else []
        parts = Request.of([*system, *request.messages], state=state)
        call = Call(self.window, parts, request.model, self._settings(request), ensure_config())

        def send(messages: list[BaseMessage]) -> Any:
            return handler(_with(request, messages))

        response: ModelResponse = yield from call.send(send, send)
        response.result[:1] = map(call.stamp, response.result[:1])
        yield from call.answered(next(iter(response.result), None))
        if state == _saved(request):
            return response
        return ExtendedModelResponse(response, Command(update={"tokenwindow": state}))

    def _settings(self, request: ModelRequest[Any]) -> dict[str, Any]:
        """What the agent will bind to the model. Cached, since rendering tools is slow."""
        tools = (
            repr(tool) if isinstance(tool, dict) else (id(tool), getattr(tool, "description", ""))
            for tool in request.tools
        )
        options = repr((request.tool_choice, request.model_settings))
        key = (id(request.model), id(request.response_format), options, *tools)
        with self._lock:
            if key not in self._bindings:
                # Holding the objects keeps their ids from being reused.
                held = (request.model, request.response_format, [*request.tools])
                self._bindings[key] = (held, _bindings(request))
            return self._bindings[key][1]


def _bindings(request: ModelRequest[Any]) -> dict[str, Any]:
    """The agent adds structured output only after all middleware has run, so it is added here."""
    model, tools, output = request.model, [*request.tools], request.response_format
    options = {"tool_choice": request.tool_choice}
    if output is not None and not isinstance(output, ToolStrategy | ProviderStrategy):
        schema = output.schema if isinstance(output, AutoStrategy) else output
        native = _compat.supports_provider_strategy(model, tools)
        output = ProviderStrategy(schema) if native else ToolStrategy(schema)
    if isinstance(output, ToolStrategy):
        tools += [OutputToolBinding.from_schema_spec(spec).tool for spec in output.schema_specs]
        options = {"tool_choice": "any"}
    elif isinstance(output, ProviderStrategy):
        options = output.to_model_kwargs()
    elif not tools:
        return request.model_settings
    bound = model.bind_tools(tools, **{**options, **request.model_settings})
    # A model that keeps its tools to itself still has to send them.
    return {"tools": tools, **options, **getattr(bound, "kwargs", request.model_settings)}


def _saved(request: ModelRequest[Any]) -> Any:
    return request.state.get("tokenwindow", {})


def _with(request: ModelRequest[Any], messages: list[BaseMessage]) -> ModelRequest[Any]:
    fitted: list[Any] = messages[1:] if request.system_message else messages
    return request.override(messages=fitted)
