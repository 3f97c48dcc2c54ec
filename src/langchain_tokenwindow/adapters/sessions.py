"""Loading and saving one conversation, whether it is in a `Store` or in a user's own history."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.stores import Store, open_store, session_key
from langchain_tokenwindow.stores.conversation import note_figures, open_transcript
from langchain_tokenwindow.transcript.entries import Transcript
from langchain_tokenwindow.transcript.lists import ListTranscript
from langchain_tokenwindow.transcript.messages import as_messages, whole

Source: TypeAlias = Store | Callable[..., Any]


class Session(Protocol):
    def load(self) -> Transcript: ...

    def transcript(self) -> list[BaseMessage]: ...

    def append(self, messages: Sequence[BaseMessage], count: Callable[[str], int]) -> None: ...

    def clear(self) -> None: ...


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


class StoredSession:
    def __init__(self, store: Store, key: str) -> None:
        self.store, self.key = store, key

    def load(self) -> Transcript:
        return open_transcript(self.store, self.key)

    def transcript(self) -> list[BaseMessage]:
        return self.store.read(self.key).messages

    def append(self, messages: Sequence[BaseMessage], count: Callable[[str], int]) -> None:
        note_figures(self.store, self.key, self.store.append(self.key, messages), messages, count)

    def clear(self) -> None:
        self.store.clear(self.key)


class HistorySession:
    """A LangChain chat history, which can only be read whole."""

    def __init__(self, history: Any) -> None:
        if not hasattr(history, "add_messages"):
            raise TypeError(
                "A function given as store= must return a chat message history, not "
                f"{type(history).__name__}."
            )
        self._history = history

    def load(self) -> Transcript:
        return ListTranscript(self.transcript())

    def transcript(self) -> list[BaseMessage]:
        history = self._history
        return as_messages(self._call(lambda: history.messages, history.aget_messages))

    def append(self, messages: Sequence[BaseMessage], count: Callable[[str], int]) -> None:
        self._call(self._history.add_messages, self._history.aadd_messages, [*map(whole, messages)])

    def clear(self) -> None:
        self._call(self._history.clear, self._history.aclear)

    def _call(self, blocking: Callable[..., Any], awaitable: Callable[..., Any], *args: Any) -> Any:
        # SQLChatMessageHistory refuses its async methods unless it was given an async engine.
        return blocking(*args)
