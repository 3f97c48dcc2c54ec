"""Loading and saving one conversation, whether it is in a `Store` or in a user's own history."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.adapters.stored import StoredSession
from langchain_tokenwindow.bridge import call
from langchain_tokenwindow.stores import Store, open_store, session_key
from langchain_tokenwindow.transcript.messages import as_messages, whole
from langchain_tokenwindow.window.conversation import Conversation

Source: TypeAlias = Store | Callable[..., Any]


class Session(Protocol):
    def load(self) -> Conversation: ...

    def transcript(self) -> list[BaseMessage]: ...

    def append(self, messages: Sequence[BaseMessage], count: Callable[[str], int]) -> None: ...

    def clear(self) -> str:
        """Delete the conversation, and give the `Conversation.name` that it had."""


def open_source(store: Any) -> Source:
    """What `store=` names: a `Store`, or the user's `get_session_history` function."""
    if isinstance(store, type) and issubclass(store, Store):
        raise TypeError(f"store= takes an instance: {store.__name__}().")
    return store if callable(store) and not isinstance(store, Store) else open_store(store)


def open_session(source: Source, session_id: Any) -> Session:
    key = session_key(session_id)
    if isinstance(source, Store):
        return StoredSession(source, key)
    return HistorySession(source(session_id))


class HistorySession:
    """A LangChain chat history, which can only be read whole."""

    def __init__(self, history: Any) -> None:
        if not hasattr(history, "add_messages"):
            raise TypeError(
                "A function given as store= must return a chat message history, not "
                f"{type(history).__name__}."
            )
        self._history = history

    def load(self) -> Conversation:
        return Conversation(self.transcript())

    def transcript(self) -> list[BaseMessage]:
        history = self._history
        return as_messages(self._call(lambda: history.messages, history.aget_messages))

    def append(self, messages: Sequence[BaseMessage], count: Callable[[str], int]) -> None:
        self._call(self._history.add_messages, self._history.aadd_messages, [*map(whole, messages)])

    def clear(self) -> str:
        self._call(self._history.clear, self._history.aclear)
        return ""

    def _call(self, blocking: Callable[..., Any], awaitable: Callable[..., Any], *args: Any) -> Any:
        # SQLChatMessageHistory refuses its async methods unless it was given an async engine.
        if getattr(self._history, "async_mode", True):
            return call(blocking, awaitable, *args)
        return blocking(*args)
