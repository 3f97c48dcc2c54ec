"""Loading and saving one conversation, whether it is in a `Store` or in a user's own history."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from langchain_core.messages import BaseMessage

from langchain_tokenwindow import bridge
from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.cache import derived
from langchain_tokenwindow.stores.base import Store, cache_name
from langchain_tokenwindow.stores.conversation import open_stored
from langchain_tokenwindow.stores.opening import open_store
from langchain_tokenwindow.stores.types import (
    Asker,
    Page,
    SessionId,
    check_owner,
    owner_key,
    session_key,
)
from langchain_tokenwindow.stores.withheld import repeats_withheld, withhold
from langchain_tokenwindow.transcript.messages import as_messages, role, whole
from langchain_tokenwindow.transcript.receipt import as_given, as_sent
from langchain_tokenwindow.transcript.transcript import Transcript
from langchain_tokenwindow.window.request import Request

Source: TypeAlias = Store | Callable[..., Any]
"""Where conversations are: a store, or the user's `get_session_history` function."""


class StoredConversation:
    """One conversation in a `Store`, as one caller may see it.

    A store's calls are short, so they are made in place. The methods that give `Steps` never wait,
    and do so only because those of `OwnHistory` may.

    Args:
        store: The store that holds it.
        session_id: Its id there.
        owner: Who is asking. `...` is the server itself, which is not checked.

    Attributes:
        name: Its group in the cache. Every object that stands for the conversation has the same.
    """

    def __init__(self, store: Store, session_id: SessionId, owner: Asker) -> None:
        self._store, self._id, self._asker = store, session_key(session_id), owner_key(owner)
        self._owner = None if self._asker is ... else self._asker
        self.name = cache_name(store, self._id)

    def begin(self) -> str:
        """Check the owner, or claim the conversation, before a write. Gives the epoch."""
        return self._store.begin_turn(self._id, owner=self._asker)

    def check_owner(self) -> None:
        """Raise `PermissionError` if the conversation is someone else's. It is not claimed."""
        self._checked(self._store.read(self._id, 0, 0))

    def load(self, rewind_to: Any = None) -> Steps[Transcript]:
        """The messages as a model may see them, up to the one that `rewind_to` names."""
        yield from ()
        stored = open_stored(self._store, self._id)
        if stored.length:  # It may have been cleared since the last check, and have a new owner.
            check_owner(self._id, stored.owner, self._asker)
        if rewind_to is not None:
            stored.length = min(stored.length, self._store.locate(self._id, rewind_to))
        return Transcript(stored=stored, name=self.name)

    def read(self) -> Steps[list[BaseMessage]]:
        """Every message as it was given."""
        yield from ()
        self.check_owner()  # First, so that nothing of another's is even read.
        return list(map(as_given, self._checked(self._store.read(self._id)).messages))

    def request(self, head: list[BaseMessage], transcript: Transcript, **fields: Any) -> Request:
        """The request for a transcript of this conversation. See `Request.continuing`."""
        fields |= {"store": self._store, "session_id": self._id, "owner": self._owner}
        return Request.continuing(head, transcript, **fields)

    def save(self, messages: Sequence[BaseMessage], **turn: Any) -> Steps[bool]:
        """Add messages. `turn` has the keywords of `Store.save_turn`, apart from the owner."""
        yield from ()
        start = turn["replace_from"][0] if turn.get("replace_from") and messages else None
        repeats = start is not None and repeats_withheld(self._store, self._id, start, messages[0])
        saved = self._store.save_turn(self._id, messages, owner=self._asker, **turn)
        if not saved:  # It was cleared during the turn, which may have cached more of it since.
            derived.forget(self.name)
        elif repeats and self._owner:
            withhold(self._store, self._owner, self._id, start or 0)
        return saved

    def clear(self) -> Steps[None]:
        """Delete the messages, and all that was derived from them."""
        yield from ()
        self._store.clear(self._id)
        derived.forget(self.name)  # A user's own store does not know of the cache.

    def has_turn(self, messages: list[BaseMessage], start: int) -> bool:
        """Whether a turn that was saved at or after `start` is still there."""
        return self._find_turn(messages, start) is not None

    def remove_turn(self, messages: list[BaseMessage], start: int) -> None:
        """Remove such a turn, if the store can."""
        if (last := self._find_turn(messages, start)) is not None:
            with suppress(NotImplementedError):
                self._store.delete_turn(self._id, last)

    def _checked(self, page: Page) -> Page:
        if page.length or page.owner:
            check_owner(self._id, page.owner, self._asker)
        return page

    def _find_turn(self, messages: list[BaseMessage], start: int) -> int | None:
        """The position of the turn's last message. It has moved up if earlier ones were deleted."""
        for first in dict.fromkeys((start, 0)):
            stored = self._store.read(self._id, first).messages
            for stop in range(len(messages), len(stored) + 1):
                answered = "assistant" in map(role, stored[stop : stop + 1])
                if stored[stop - len(messages) : stop] == messages and not answered:
                    return first + stop - 1
        return None


class OwnHistory:
    """A LangChain chat history, which can only be read whole, added to and cleared.

    It has the methods of `StoredConversation`, which describes them.
    """

    def __init__(self, history: Any, name: Hashable) -> None:
        if not hasattr(history, "add_messages"):
            raise TypeError(
                "A function given as store= must return a chat message history, not "
                f"{type(history).__name__}."
            )
        self._history, self.name = history, name

    def begin(self) -> str:
        return ""

    def check_owner(self) -> None:
        """Do nothing, as only a store keeps owners."""

    def load(self, rewind_to: Any = None) -> Steps[Transcript]:
        if rewind_to is not None:
            raise _needs_store("rewind_to")
        return Transcript(map(as_sent, (yield from self._messages())), name=self.name)

    def read(self) -> Steps[list[BaseMessage]]:
        return list(map(as_given, (yield from self._messages())))

    def request(self, head: list[BaseMessage], transcript: Transcript, **fields: Any) -> Request:
        return Request.continuing(head, transcript, **fields)

    def save(self, messages: Sequence[BaseMessage], **_: Any) -> Steps[bool]:
        history = self._history
        yield from self._call(history.add_messages, history.aadd_messages, [*map(whole, messages)])
        return True

    def clear(self) -> Steps[None]:
        yield from self._call(self._history.clear, self._history.aclear)
        derived.forget(self.name)

    def has_turn(self, messages: list[BaseMessage], start: int) -> bool:
        return True

    def remove_turn(self, messages: list[BaseMessage], start: int) -> None:
        """Do nothing, as a history cannot."""

    def _messages(self) -> Steps[list[BaseMessage]]:
        read = partial(getattr, self._history, "messages")
        return as_messages((yield from self._call(read, self._history.aget_messages)))

    def _call(self, blocking: Any, awaitable: Any, *args: Any) -> Steps[Any]:
        # SQLChatMessageHistory refuses its async methods unless it was given an async engine.
        if getattr(self._history, "async_mode", True):
            return bridge.call(blocking, awaitable, *args)
        return bridge.in_thread(blocking, *args)


Conversation: TypeAlias = StoredConversation | OwnHistory


def open_source(store: Any) -> Source:
    """What `store=` names.

    Raises:
        TypeError: If it is neither a function nor anything that `open_store` takes.
    """
    if isinstance(store, type) and issubclass(store, Store):
        raise TypeError(f"store= takes an instance: {store.__name__}().")
    return store if callable(store) and not isinstance(store, Store) else open_store(store)


def open_conversation(source: Source, ids: Mapping[str, Any], owner: Any = None) -> Conversation:
    """The conversation with these ids. Only a `get_session_history` function takes several.

    Raises:
        NotImplementedError: If an owner is named and the source is not a `Store`.
    """
    keys = tuple(map(session_key, ids.values()))
    if isinstance(source, Store):
        return StoredConversation(source, keys[0], owner)
    if owner not in (None, ...):
        raise _needs_store("owner")
    history = source(**ids) if len(ids) > 1 else source(*ids.values())
    return OwnHistory(history, (id(source), *keys))


def _needs_store(key: str) -> NotImplementedError:
    return NotImplementedError(
        f"A get_session_history function cannot honour {key!r}. Pass a Store or a URL as store=."
    )
