"""A chat message history whose `messages` always fit.

This is the only module that needs `BaseChatMessageHistory`, which langchain-core 2.0 removes.
"""

import sys
from collections.abc import Sequence
from typing import Any

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage
from langchain_core.runnables import ensure_config

from langchain_tokenwindow._compat import is_saving_history
from langchain_tokenwindow.bridge import Steps, arun, run
from langchain_tokenwindow.chains.conversations import open_conversation, open_source
from langchain_tokenwindow.chains.saving import drop_open_turns, save_stopped_turns
from langchain_tokenwindow.stores.types import Asker, SessionId
from langchain_tokenwindow.transcript.messages import as_messages, copy_message
from langchain_tokenwindow.transcript.receipt import for_store, from_store
from langchain_tokenwindow.window.budget import check_budget
from langchain_tokenwindow.window.fit import fit
from langchain_tokenwindow.window.report import ContextBudgetError
from langchain_tokenwindow.window.request import Call
from langchain_tokenwindow.window.token_window import TokenWindow

# `RunnableWithMessageHistory` puts the history ahead of a run's input. To find what is new, it
# later drops as many messages as the history has by then, which is wrong if another run has saved
# meanwhile. So it is told to drop none, and the old messages are known by this mark instead.
_REPLAYED = "tokenwindow_replayed"


class WindowedChatHistory(BaseChatMessageHistory):
    """One conversation. `messages` is the part that fits, and `transcript` is all of it.

    A history never sees the prompt or the next question, so the budget covers history alone.
    `RunnableWithMemory` budgets the whole request.

    Args:
        session_id: Text, a UUID or an integer.
        window: The `TokenWindow` that chooses the view.
        store: A URL, a `Store`, or a `get_session_history` function. By default, memory that
            belongs to this object.
        owner: Who is asking. Leave it out for your server's own access, which is not checked.

    Raises:
        PermissionError: From each method, if `owner` is given and the conversation has another.
        StoreError: From each method, if the store cannot be read or written.
        TypeError: If `window` is not a `TokenWindow`.
        ValueError: If the window has no limit, or `session_id` is empty.

    Example:
        ```python
        history = WindowedChatHistory("ana", TokenWindow("gpt-4o"), store="sqlite:///chat.db")
        history.add_messages([("user", "Hello"), ("ai", "Hello, Ana.")])
        print(history.messages)
        ```
    """

    def __init__(
        self,
        session_id: SessionId,
        window: TokenWindow,
        *,
        store: Any = None,
        owner: Asker = ...,
    ) -> None:
        if not isinstance(window, TokenWindow):
            raise TypeError(f"window must be a TokenWindow, not {type(window).__name__}.")
        check_budget(window.options, None)
        self.session_id, self.window = session_id, window
        self.store: Any = open_source(store)
        self._conversation = open_conversation(self.store, {"session_id": session_id}, owner)

    @property
    def messages(self) -> list[BaseMessage]:  # type: ignore[override]
        """The messages that fit, as a model should see them. They are copies."""
        return [] if is_saving_history(sys._getframe(1)) else run(self._view())

    async def aget_messages(self) -> list[BaseMessage]:
        """The async twin of `messages`."""
        return [] if is_saving_history(sys._getframe(1)) else await arun(self._view())

    @property
    def transcript(self) -> list[BaseMessage]:
        """Every message, as it was added."""
        return run(self._conversation.read())

    async def aget_transcript(self) -> list[BaseMessage]:
        """The async twin of `transcript`."""
        return await arun(self._conversation.read())

    def add_messages(self, messages: Sequence[Any]) -> None:
        """Save messages, all or none.

        Args:
            messages: Message objects, tuples or dicts.
        """
        run(self._add(messages))

    async def aadd_messages(self, messages: Sequence[Any]) -> None:
        """The async twin of `add_messages`."""
        await arun(self._add(messages))

    def clear(self) -> None:
        """Delete the conversation and all that was derived from it. No turn in flight is saved."""
        run(self._clear())

    async def aclear(self) -> None:
        """The async twin of `clear`."""
        await arun(self._clear())

    def _view(self) -> Steps[list[BaseMessage]]:
        conversation, options = self._conversation, self.window.options
        conversation.check_owner()
        transcript = yield from conversation.load()
        try:
            fitted = yield from fit(
                Call.of(options, conversation.request([], transcript, partial=True))
            )
        except ContextBudgetError:  # The last question is too big, and is treated like any other.
            request = conversation.request([], transcript, partial=True, turn_start=len(transcript))
            fitted = yield from fit(Call.of(options, request))
        messages = list(map(copy_message, fitted.report.messages))
        if ensure_config()["configurable"].get("message_history") is self:
            for message in messages:
                message.response_metadata[_REPLAYED] = True
        return messages

    def _add(self, messages: Sequence[Any]) -> Steps[None]:
        new = (m for m in as_messages(messages) if _REPLAYED not in m.response_metadata)
        if added := [from_store(for_store(message)) for message in new]:
            epoch = self._conversation.begin()
            yield from save_stopped_turns(self._conversation)
            yield from self._conversation.save(added, epoch=epoch)

    def _clear(self) -> Steps[None]:
        self._conversation.check_owner()
        yield from drop_open_turns(self._conversation)
        yield from self._conversation.clear()
