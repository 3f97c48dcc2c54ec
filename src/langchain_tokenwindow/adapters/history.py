"""A chat message history whose `messages` always fit.

This is the only module that needs `BaseChatMessageHistory`, which langchain-core 2.0 removes.
"""

import sys
from collections import deque
from collections.abc import Sequence
from types import FrameType
from typing import Any

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage, get_buffer_string

from langchain_tokenwindow.adapters.sessions import open_session, open_source
from langchain_tokenwindow.adapters.views import continued, history_alone
from langchain_tokenwindow.bridge import offload, run
from langchain_tokenwindow.transcript.messages import as_messages
from langchain_tokenwindow.window.call import Call
from langchain_tokenwindow.window.report import ContextBudgetError
from langchain_tokenwindow.window.token_window import TokenWindow


class WindowedChatHistory(BaseChatMessageHistory):
    """One conversation. `messages` is the part that fits, and `transcript` is all of it.

    A history never sees the prompt or the next question, so the budget covers history alone.
    `RunnableWithMemory` budgets the whole request.

    Args:
        session_id: Text, a UUID or an integer.
        window: The `TokenWindow` that chooses the view.
        store: A URL, a `Store`, or a `get_session_history` function. By default, memory that
            belongs to this object.
    """

    def __init__(self, session_id: Any, window: TokenWindow, *, store: Any = None) -> None:
        if not isinstance(window, TokenWindow):
            raise TypeError(f"window must be a TokenWindow, not {type(window).__name__}.")
        window.check(None)
        self.session_id, self.window, self.store = session_id, window, open_source(store)
        self._session = open_session(self.store, session_id)
        self._served: deque[list[BaseMessage]] = deque(maxlen=32)

    @property
    def messages(self) -> list[BaseMessage]:  # type: ignore[override]
        served = self._served_to(sys._getframe(1))
        return self._view() if served is None else served

    async def aget_messages(self) -> list[BaseMessage]:
        served = self._served_to(sys._getframe(1))
        return await offload(self._view) if served is None else served

    @property
    def transcript(self) -> list[BaseMessage]:
        """Every message that was added."""
        return self._session.transcript()

    async def aget_transcript(self) -> list[BaseMessage]:
        return await offload(self._session.transcript)

    def add_messages(self, messages: Sequence[Any]) -> None:
        """Save messages, all or none."""
        if added := as_messages(messages):
            self._session.append(added, self.window.counter.count_text)

    async def aadd_messages(self, messages: Sequence[Any]) -> None:
        await offload(self.add_messages, messages)

    def clear(self) -> None:
        """Delete the conversation and all that was derived from it."""
        self._session.clear()

    async def aclear(self) -> None:
        await offload(self.clear)

    def __str__(self) -> str:
        return get_buffer_string(self.messages)

    def _view(self) -> list[BaseMessage]:
        conversation = self._session.load()
        try:
            view = run(Call(self.window, continued([], conversation, partial=True)).fit()).messages
        except ContextBudgetError:  # The last question is too big, and is evicted like any other.
            view = run(Call(self.window, history_alone([], conversation)).fit()).messages
        self._served.append(view)
        return [message.model_copy() for message in view]  # The originals are cached.

    def _served_to(self, caller: FrameType) -> list[BaseMessage] | None:
        """The view that a finished run of `RunnableWithMessageHistory` began with.

        That class reads `messages` again to learn how much of the run's input was history. If the
        view had changed meanwhile it would save old messages twice or lose the question, and
        only its frame tells which run is asking.
        """
        if caller.f_code.co_name not in ("_exit_history", "_aexit_history"):
            return None
        sent = [(m.type, m.content) for m in caller.f_locals.get("input_messages", ())]
        views = (
            view
            for view in self._served.copy()
            if len(view) < len(sent) and [(m.type, m.content) for m in view] == sent[: len(view)]
        )
        return max(views, key=len, default=None)
