"""The contract that every store keeps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial, wraps
from types import EllipsisType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar
from uuid import UUID

from langchain_tokenwindow.bridge import offload
from langchain_tokenwindow.stores.types import (
    Asker,
    Listing,
    Page,
    SessionId,
    check_owner,
)

S = TypeVar("S")
P = ParamSpec("P")
T = TypeVar("T")


def _async_twin(
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """An async method that runs a blocking one, or a subclass's override, on a worker thread."""

    @wraps(method, assigned=("__doc__", "__annotations__"), updated=())
    async def twin(store: S, /, *args: P.args, **options: P.kwargs) -> T:
        blocking: Callable[P, T] = getattr(store, method.__name__)
        return await offload(partial(blocking, *args, **options))

    return twin


class Store(ABC):
    """Conversations, each with its messages and the notes that are derived from them.

    A store of your own writes `read`, `append`, `clear`, `get_notes` and `put_notes`. They block,
    and must be safe to call from many threads. The async twins run them on a worker thread. What
    cannot be built from those five raises `NotImplementedError` until you write it too.

    Any method raises `StoreError` if the database cannot be reached, read or written.

    Example:
        ```python
        store = open_store("sqlite:///chat.db")
        store.append("trip", [("user", "Plan a day in Kyoto."), ("ai", "Start at Fushimi Inari.")])
        store.update("trip", owner="ana", title="Kyoto")
        store.fork("trip", "trip-2", at=1)
        print([found.title for found in store.conversations(owner="ana")])
        ```
    """

    @abstractmethod
    def read(self, session_id: SessionId, start: int = 0, stop: int | None = None) -> Page:
        """Read `messages[start:stop]` as new objects, from one consistent snapshot.

        Returns:
            The page. A conversation that does not exist has the epoch `""` and the length 0.
        """

    @abstractmethod
    def append(self, session_id: SessionId, messages: Any) -> str:
        """Add all of the messages or none of them.

        Args:
            session_id: The conversation, which is created if it does not exist.
            messages: Anything that LangChain takes as messages. Each is stored with the time in
                its `response_metadata["created_at"]`, or else the present time. The conversation
                is listed and expires by the newest of those times.

        Returns:
            The conversation's epoch.

        Raises:
            TypeError: A message holds a value that would not come back as it is.
            ValueError: A message is too large or too deeply nested, or its time is not a time.
        """

    @abstractmethod
    def clear(self, session_id: SessionId) -> None:
        """Remove a conversation, if it exists: its messages, notes, owner and title."""

    @abstractmethod
    def get_notes(
        self, session_id: SessionId, epoch: str, keys: Iterable[str]
    ) -> list[bytes | None]:
        """Fetch derived data, such as summaries and embeddings.

        Returns:
            A value for each key. It is `None` if there is no such note, or if the epoch is over.
        """

    @abstractmethod
    def put_notes(
        self, session_id: SessionId, epoch: str, values: Mapping[str, bytes], *, rank: int = 0
    ) -> None:
        """Keep data that is derived from the whole conversation, unless the epoch is over.

        A note that exists is replaced only by one of a strictly higher rank, atomically.
        """

    def put_derived(
        self,
        session_id: SessionId,
        epoch: str,
        values: Mapping[str, bytes],
        *,
        covers: int,
        key: str,
        rank: int = 0,
    ) -> None:
        """Keep notes that are derived from only the first messages, for as long as those stay.

        Args:
            session_id: The conversation.
            epoch: As in `put_notes`.
            values: As in `put_notes`.
            covers: How many messages the notes are derived from. 0 is for notes that hold no text.
            key: The key of those messages, from `Page.keys`. If it has changed, nothing is kept.
            rank: As in `put_notes`.
        """
        self.put_notes(session_id, epoch, values, rank=rank)

    def delete_notes(self, session_id: SessionId, epoch: str, keys: Iterable[str]) -> None:  # noqa: B027
        """Drop notes that are no longer needed. A store that cannot may keep them."""

    def get_owner_notes(self, owner: SessionId, keys: Iterable[str]) -> list[bytes | None]:
        """Fetch notes that belong to an owner: a value, or `None`, for each key."""
        raise self._lacks("keep notes for an owner", "get_owner_notes")

    def put_owner_notes(
        self, owner: SessionId, values: Mapping[str, bytes], *, rank: int = 0
    ) -> None:
        """Keep notes for as long as the owner has a conversation with messages.

        They outlive any one conversation, so they must hold none of its text. `rank` is as in
        `put_notes`.
        """
        raise self._lacks("keep notes for an owner", "put_owner_notes")

    def begin_turn(self, session_id: SessionId, *, owner: Asker = ...) -> str:
        """Check a conversation's owner and give its epoch, without reading any message.

        The conversation is created, empty, if it does not exist. That lets `clear` and `erase` win
        over a first turn too.

        Args:
            session_id: The conversation.
            owner: Who is asking, or `None` for a caller with no owner. A conversation that is new,
                or has neither owner nor messages, becomes theirs. Leave it out for your server's
                own access, which is not checked.

        Returns:
            The epoch to pass to `save_turn`.

        Raises:
            PermissionError: The conversation's owner is not `owner`. `None` is an owner too.
        """
        if owner not in (None, ...):
            raise self._lacks("keep a conversation's owner", "begin_turn")
        if (page := self.read(session_id, 0, 0)).epoch:
            check_owner(session_id, page.owner, owner)
            return page.epoch
        with suppress(Exception):  # A store may refuse to hold an empty conversation.
            self.append(session_id, [])
        return self.read(session_id, 0, 0).epoch

    def save_turn(
        self,
        session_id: SessionId,
        messages: Any,
        *,
        epoch: str,
        replace_from: tuple[int, str] | None = None,
        times: Sequence[datetime] = (),
        owner: Asker = ...,
    ) -> bool:
        """Append a turn, unless the conversation was cleared or erased since the turn began.

        Args:
            session_id: The conversation.
            messages: As in `append`.
            epoch: The epoch in which the turn began.
            replace_from: A position, and the key of the messages before it. Everything from that
                position on is removed in the same atomic step. Without it the turn goes at the
                end, even if another worker has added or removed messages meanwhile.
            times: The times of the first messages, such as when the question was asked. One that
                has its own `created_at` keeps that. With `times` the conversation counts as
                written now, whatever its messages say. Without, it is dated as by `append`.
            owner: As in `begin_turn`. It is checked in the same atomic step.

        Returns:
            False if the epoch is over, in which case nothing was written.

        Raises:
            PermissionError: The conversation's owner is not `owner`. Nothing was written.
            StoreError: The messages before `replace_from` have changed. Nothing was written.
        """
        if replace_from is not None:
            raise self._lacks("replace messages", "save_turn")
        page = self.read(session_id, 0, 0)
        # The epoch "" says nothing: another first turn may have created the conversation since.
        if epoch and page.epoch != epoch:
            return False
        if page.epoch:
            check_owner(session_id, page.owner, owner)
        self.append(session_id, messages)
        return True

    def locate(self, session_id: SessionId, at: int | str | UUID) -> int:
        """Find the position at which `rewind` or `fork` would cut.

        Args:
            session_id: The conversation.
            at: A position, negative from the end, or a message's id. Of several messages with
                that id, the last is meant.

        Returns:
            How many messages come before the cut. A cut between tool calls and their results
            moves back to before the calls.

        Raises:
            ValueError: There is no such position or message.
        """
        raise self._lacks("rewind a conversation", "locate")

    def rewind(self, session_id: SessionId, to: int | str | UUID) -> None:
        """Remove a message and all that follow it, with the notes derived from them, atomically.

        Args:
            session_id: The conversation.
            to: The first message to remove, as in `locate`.

        Raises:
            ValueError: There is no such position or message.
        """
        raise self._lacks("rewind a conversation", "rewind")

    def fork(
        self, session_id: SessionId, new_id: SessionId, at: int | str | UUID | None = None
    ) -> None:
        """Copy a conversation, with its owner, title, privacy, times and the notes that still hold.

        Args:
            session_id: The conversation to copy. It does not change.
            new_id: The id of the copy.
            at: The first message to leave out, as in `locate`. By default all are copied.

        Raises:
            ValueError: There is no such conversation, position or message, or `new_id` is in use.
        """
        raise self._lacks("fork a conversation", "fork")

    def delete_turn(self, session_id: SessionId, at: int | str | UUID) -> None:
        """Remove one question with its tool rounds and its reply, atomically.

        Later messages move up. Notes derived from the turn or from later messages are removed.

        Args:
            session_id: The conversation.
            at: The position or id of any message of the turn.

        Raises:
            ValueError: There is no such message, or it is one of the leading system messages.
        """
        raise self._lacks("delete a turn", "delete_turn")

    def update(
        self,
        session_id: SessionId,
        *,
        owner: SessionId | EllipsisType = ...,
        title: str | EllipsisType | None = ...,
        private: bool | EllipsisType = ...,
    ) -> None:
        """Set a conversation's owner, title or privacy. What is left out stays as it is.

        Args:
            session_id: The conversation, which is created empty if it does not exist.
            owner: The new owner, in place of any other. Together with a title or privacy it never
                takes the conversation from another owner, so pass it from a background task.
            title: The new title, or `None` for no title.
            private: Whether to keep the conversation out of its owner's memory and search. It then
                neither feeds nor reads that memory.

        Raises:
            PermissionError: A title or privacy came with an owner who is not the conversation's.
            ValueError: A title or privacy came within an hour of the conversation's removal, with
                no owner or with the one who was erased.
        """
        raise self._lacks("keep a conversation's owner, title or privacy", "update")

    def conversations(
        self, *, owner: SessionId | EllipsisType = ..., limit: int | None = None, offset: int = 0
    ) -> list[Listing]:
        """List the conversations that have messages, the most recently written first.

        Args:
            owner: Whose to list. Leave it out to list everyone's.
            limit: The most to give.
            offset: How many to skip.

        Raises:
            ValueError: `owner` is `None`, so that a missing user is never shown everyone's.
        """
        raise self._lacks("list its conversations", "conversations")

    def session_ids(self, owner: SessionId) -> set[str]:
        """The ids of all of an owner's conversations, including those with no messages yet."""
        return {each.session_id for each in self.conversations(owner=owner)}

    def erase(self, owner: SessionId) -> int:
        """Clear all of an owner's conversations.

        Returns:
            How many conversations with messages were cleared.
        """
        raise self._lacks("erase an owner's conversations", "erase")

    def expire(self, idle: timedelta) -> int:
        """Clear idle conversations. Nothing expires unless this is called.

        Args:
            idle: How long a conversation's messages must have been unchanged.

        Returns:
            How many conversations with messages were cleared.

        Raises:
            TypeError: If `idle` is a bare number, which could mean seconds or days.
            ValueError: If it is not positive.
        """
        raise self._lacks("expire its conversations", "expire")

    def export(self, owner: SessionId | EllipsisType) -> list[dict[str, Any]]:
        """Give an owner's conversations as JSON values, for `restore` or for the user to download.

        Args:
            owner: Whose to export. `...` is everyone's, including those that have no owner.

        Returns:
            A dict for each conversation, private ones too, with `session_id`, `owner`, `title`,
            `private`, `updated_at`, `messages`, `times` and `forgotten`, the positions of the
            messages that `Facts.forget` keeps out of the owner's memory. Other notes are left out.

        Raises:
            ValueError: `owner` is `None`, so that a missing user is never given anyone's.
        """
        raise self._lacks("export conversations", "export")

    def restore(self, records: Iterable[Mapping[str, Any]]) -> int:
        """Create conversations from what `export` gave, each whole or not at all.

        A conversation that already has messages is left as it is, so this can be run again.

        Returns:
            How many were restored.

        Raises:
            PermissionError: Some ids are in use with another owner. The rest were restored.
            ValueError: A record is malformed. Those before it were restored.
        """
        raise self._lacks("restore conversations", "restore")

    def close(self) -> None:  # noqa: B027 (not every store has something to release)
        """Release connections. Others may share the store, so using it again reconnects."""

    aread = _async_twin(read)
    aappend = _async_twin(append)
    aclear = _async_twin(clear)
    abegin_turn = _async_twin(begin_turn)
    asave_turn = _async_twin(save_turn)
    alocate = _async_twin(locate)
    arewind = _async_twin(rewind)
    afork = _async_twin(fork)
    adelete_turn = _async_twin(delete_turn)
    aupdate = _async_twin(update)
    aconversations = _async_twin(conversations)
    aerase = _async_twin(erase)
    aexpire = _async_twin(expire)
    aexport = _async_twin(export)
    arestore = _async_twin(restore)
    aclose = _async_twin(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A store stands for a database, so a copy of a chain keeps the same conversations.
        return self

    def _lacks(self, ability: str, method: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} cannot {ability}. Write its {method}() method, or use a "
            "built-in store."
        )


def check_store(store: object) -> None:
    """Raise `TypeError` unless this is a `Store`. Its URL is the usual mistake."""
    if not isinstance(store, Store):
        raise TypeError(f"store must be a Store, as open_store(url) gives, not {type(store)}.")


def cache_name(store: Store, key: Hashable) -> Hashable:
    """Give the name in `cache.derived` of something that was read from one store object.

    A conversation has the key `session_key(session_id)`, and an owner the key `("owner", owner)`.
    A built-in store drops the groups with those names when it removes any of their messages.
    """
    # `vars` also works on a frozen dataclass, and `Store` gives a slotted one a `__dict__`. The id
    # keeps a copy of the store from using the original's token.
    return vars(store).setdefault(f"_cache_token_{id(store)}", object()), key
