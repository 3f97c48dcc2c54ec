"""`search_history` and `read_history` as LangChain tools."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool
from langgraph.prebuilt import ToolRuntime

from langchain_tokenwindow.agents.history import (
    NAMES,
    History,
    calling_reply,
    is_owner_wide,
    take_answer,
)
from langchain_tokenwindow.agents.model import NEEDS_STORE, AgentStep
from langchain_tokenwindow.agents.stored_turn import StoredTurn
from langchain_tokenwindow.models.chains import Step
from langchain_tokenwindow.transcript.messages import as_messages
from langchain_tokenwindow.transcript.receipt import Receipt
from langchain_tokenwindow.window.options import Options
from langchain_tokenwindow.window.request import Request
from langchain_tokenwindow.window.token_window import TokenWindow

_SEARCH = (
    "Search the parts of this conversation that are no longer shown: earlier messages, tool "
    "calls and results, and the omitted middle of long results. Use it before repeating work."
)
_READ = "Read an earlier message of this conversation, a page at a time."
_QUERY = {"type": "string", "description": "Words or names in the text."}
_REF = {"type": "integer", "description": "The message's number: 12 for #12."}
_OFFSET = {"type": "integer", "description": "The character to start at. Default 0."}
_ANY_REF = {"type": "string", "description": "What follows the #, such as 12 or 4@3fa9c2d1."}
# Each tool's description and arguments, of which the first is required. One pair is for this
# conversation alone, and one for all of an owner's.
_OWN = (_SEARCH, {"query": _QUERY}), (_READ, {"ref": _REF, "offset": _OFFSET})
_READ_ANY = "Read a message of this or another conversation, a page at a time."
_OWNER_WIDE = (
    (f"{_SEARCH} It also searches the user's other chats.", {"query": _QUERY}),
    (_READ_ANY, {"ref": _ANY_REF, "offset": _OFFSET}),
)
_UNANSWERED = "This call was changed or interrupted, and cannot be answered. Make it again: {}"


class HistoryTools:
    """Gives a plain LangGraph graph `search_history` and `read_history`.

    `TokenWindowMiddleware` does this by itself.

    Args:
        window: How to fit. By default, to the model's own limits, with a `Digest`.
        messages: Gives the conversation, from the graph's state; by default its `messages`. If the
            node redacts or filters them before it calls the model, pass the function that does so.
            A call can then be answered even after it is edited, or resumed in another process.

    Raises:
        TypeError: If `window` is not a `TokenWindow`.

    Example:
        history = HistoryTools(window)
        model = history.bind_tools(llm, tools)
        graph.add_node("tools", ToolNode([*tools, *history.tools]))
    """

    def __init__(
        self, window: TokenWindow | None = None, *, messages: Callable[[Any], Any] | None = None
    ) -> None:
        if window is not None and not isinstance(window, TokenWindow):
            raise TypeError(f"window must be a TokenWindow, not {type(window).__name__}.")
        self.window: TokenWindow = window or TokenWindow()
        self._messages = messages

    @cached_property
    def tools(self) -> list[BaseTool]:
        """The two tools, for the graph's `ToolNode`."""
        return [HistoryTool(name, self.window.options, self._messages).as_tool() for name in NAMES]

    def bind_tools(self, model: Step, tools: Sequence[Any], **options: Any) -> Step:
        """Like `window.wrap(model.bind_tools(tools))`, with the history tools added when due.

        Args:
            model: A chat model, with any fallbacks.
            tools: The graph's own tools.
            **options: The other keywords of the model's `bind_tools`.

        Returns:
            A runnable for the graph's node to `invoke` or `ainvoke`. Once it has left something
            out, it offers the history tools, and its markers name them.

        Raises:
            ValueError: If a strategy needs the owner's other conversations.
        """
        check_needs_no_store(self.window.options)
        step = AgentStep(self.window.options, self.tools)
        return step.bind(model, list(tools), options, may_offer=bool(tools))


@dataclass(frozen=True)
class HistoryTool:
    """One of the two tools. It reads a stored turn, or else the messages of the graph's state."""

    name: str
    options: Options
    messages: Callable[[Any], Any] | None = None
    turn: StoredTurn | None = None

    def as_tool(self) -> BaseTool:
        """The tool for LangChain to bind or run."""
        tools = _OWNER_WIDE if is_owner_wide(self.options) else _OWN
        text, arguments = tools[NAMES.index(self.name)]
        # LangChain does not enforce a JSON schema. So `History` can accept a near miss such as
        # "#12", and can say what to do about the rest.
        schema = {"type": "object", "properties": arguments, "required": [next(iter(arguments))]}
        return StructuredTool(
            name=self.name, description=text, args_schema=schema, func=self._answer
        )

    def _answer(self, /, runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
        name, options = self.name, self.options
        messages = as_messages((self.messages or _messages_of)(runtime.state))
        at = calling_reply(messages, runtime.tool_call_id)
        receipt = Receipt() if at is None else Receipt.read(messages[at])
        if answer := take_answer(receipt, runtime.config, runtime.tool_call_id, name, arguments):
            return answer
        # The call was edited, or made in another process.
        if self.turn and at is not None:
            request = self.turn.request_for(messages[at])
        else:
            # The state may hold what the model must not see, so it must be just what was sent.
            request = Request.of(messages[:at])
            is_as_sent = receipt.history_key == request.transcript.key(len(request.transcript))
            if receipt.model and not self.messages and not is_as_sent:
                return _UNANSWERED.format(arguments)
        return History(request, receipt, options, runtime.config).answer(name, arguments)


def check_needs_no_store(options: Options) -> None:
    """Raise `ValueError` if a strategy reads the owner's other conversations."""
    for strategy in options.strategies:
        if strategy.when == "owned":
            raise ValueError(f"{type(strategy).__name__} across an owner's threads {NEEDS_STORE}")


def _messages_of(state: Any) -> Any:
    if isinstance(state, list):
        return state
    return state["messages"] if isinstance(state, Mapping) else state.messages
