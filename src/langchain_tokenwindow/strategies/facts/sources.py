"""An owner's own messages, which facts come from, and which of them the model has yet to read.

Each conversation has a bookmark among its notes: the position and time of the last message read.
A message past either is unread, so a bookmark stays right through rewinds, deletions and forks.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from math import inf
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.cache import derived
from langchain_tokenwindow.stores.base import Store, cache_name
from langchain_tokenwindow.stores.types import HistoryChangedError, Listing, Page
from langchain_tokenwindow.stores.withheld import note_name
from langchain_tokenwindow.transcript.receipt import as_sent
from langchain_tokenwindow.transcript.turns import opens_turn

_PAGE = 64
_RECENT = 64  # Conversations that a turn looks through.
_FURTHEST_MOVE = 2048  # How far up to look for a message, once earlier turns have been deleted.


class Said(NamedTuple):
    """One of the user's messages, as the chat model got it."""

    session_id: str
    position: int
    time: datetime | None
    message: BaseMessage

    @property
    def mark(self) -> str:
        """Stands for the message wherever it has moved to. It names the note that withholds it."""
        return note_name(self.message, self.time)

    @property
    def seconds(self) -> float:
        """Its time as a number, or 0 if that is not known."""
        return self.time.timestamp() if self.time else 0


class Unread(NamedTuple):
    """Where an unread message is."""

    seconds: float
    position: int
    conversation: Listing


@dataclass(frozen=True)
class Sources:
    """Reads one owner's conversations."""

    store: Store
    owner: str

    def find(self, session_id: str, position: int, mark: str) -> tuple[Said, bool] | None:
        """A message that was at that position, and whether its conversation is private.

        Gives `None` if the message has been removed, or is no longer this owner's.
        """
        for start in (position, max(position - _FURTHEST_MOVE, 0)):
            page = self.store.read(session_id, start, position + 1)
            for said in self._said_in(session_id, page):
                if said.mark == mark:
                    return said, page.private
        return None

    def load(self, unread: Unread) -> Said | None:
        """An unread message, or `None` if the owner has had it forgotten.

        Raises:
            HistoryChangedError: If it has been removed, moved, or made private since it was found.
        """
        session_id = unread.conversation.session_id
        page = self.store.read(session_id, unread.position, unread.position + 1)
        said = next(self._said_in(session_id, page), None)
        if said is None or page.private or said.seconds != unread.seconds:
            raise HistoryChangedError(f"Conversation {session_id!r:.80} has changed.")
        return None if self.store.get_notes(session_id, page.epoch, [said.mark])[0] else said

    def unread(self, limit: float = inf, *, everywhere: bool = False) -> list[Unread]:
        """The unread messages, oldest first.

        Args:
            limit: The search, which begins with the newest, ends once it has found this many.
            everywhere: Whether to search all conversations, and not just the recent ones.
        """
        listed = self.store.conversations(owner=self.owner, limit=None if everywhere else _RECENT)
        found = list[Unread]()
        for conversation in listed:
            if len(found) < limit and not conversation.private:
                found += (
                    Unread(*turn, conversation) for turn in self._unread_in(conversation, limit)
                )
        return sorted(found, key=lambda u: (u.seconds, u.conversation.session_id, u.position))

    def mark_read(self, batch: list[Unread]) -> None:
        """Move the bookmarks past these messages."""
        for conversation in {unread.conversation for unread in batch}:
            own = [unread for unread in batch if unread.conversation == conversation]
            seconds, _, version = self._bookmark(conversation)
            latest = max(seconds, *(unread.seconds for unread in own))
            value = json.dumps([latest, max(unread.position for unread in own), version + 1])
            session_id, epoch = conversation.session_id, conversation.epoch
            note = {self._name: value.encode()}
            self.store.put_derived(session_id, epoch, note, covers=0, key="", rank=version + 1)

    @property
    def _name(self) -> str:
        """The bookmark's. A conversation that changes hands is unread for its new owner."""
        return f"facts-read-{self.owner}"

    def _bookmark(self, conversation: Listing) -> tuple[float, int, int]:
        (value,) = self.store.get_notes(conversation.session_id, conversation.epoch, [self._name])
        return json.loads(value) if value else (0, -1, 0)

    def _unread_in(self, conversation: Listing, limit: float) -> list[tuple[float, int]]:
        """The time and position of each unread message, found by going back from the end.

        The answer is cached, so that an agent's many tool rounds are gone through only once.
        """
        session_id = conversation.session_id
        name = cache_name(self.store, (self._name, session_id, conversation.epoch))
        length, key, known = derived.get(name) or (0, "", [])
        if (length, key, known) == (conversation.length, conversation.key, []):
            return []
        last_seconds, last_position, _ = self._bookmark(conversation)
        if length and self.store.read(session_id, length, length).keys[0] != key:
            length, known = 0, []
        new, stop = list[tuple[float, int]](), conversation.length

        def is_unread(turn: tuple[float, int]) -> bool:
            return turn[0] > last_seconds or turn[1] > last_position

        while stop > length and (not new or is_unread(new[0])):
            if len(new) >= limit:
                return new
            page = self.store.read(session_id, start := max(stop - _PAGE, length), stop)
            new[:0] = [(said.seconds, said.position) for said in self._said_in(session_id, page)]
            stop = start
        turns = list(filter(is_unread, known + new))
        derived.put(name, (conversation.length, conversation.key, turns), 512 + 128 * len(turns))
        return turns

    def _said_in(self, session_id: str, page: Page) -> Iterator[Said]:
        for position, (message, time) in enumerate(zip(page.messages, page.times, strict=True)):
            if page.owner == self.owner and opens_turn(message):
                yield Said(session_id, page.start + position, time, as_sent(message))
