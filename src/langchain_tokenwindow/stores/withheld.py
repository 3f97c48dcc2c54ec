"""Messages that their owner asked to have forgotten, and that no other conversation may be shown.

Each has a note in its own conversation. The note covers no messages and is named after the message
itself, not its position, so it outlives the removal of other turns and is copied by a fork.
"""

from datetime import datetime
from hashlib import blake2b
from itertools import takewhile

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.stores.types import Listing, Page
from langchain_tokenwindow.transcript.messages import plain_text
from langchain_tokenwindow.transcript.receipt import as_sent
from langchain_tokenwindow.transcript.turns import opens_turn

ANY_WITHHELD = "withheld"
"""The note of a conversation that has any such message. Most have none, so one look is enough."""

_LONGEST_TURN = 1000


def withhold(store: Store, owner: str, session_id: str, position: int) -> None:
    """Keep a message out of the owner's other conversations, on every worker and for good.

    The rest of its turn is withheld too, since a reply tends to repeat what it was told. So are
    the copies that forks have. The messages stay in their own conversation.

    Args:
        store: The store that holds the conversation.
        owner: Whose it is. Nothing is done if it is someone else's, or if the message has gone.
        session_id: The conversation.
        position: The message's present position in it.

    Raises:
        StoreError: The store could not be read or written.
    """
    source = store.read(session_id, position, position + 1)
    if source.owner not in (owner, None) or not source.messages:
        return
    wanted = _note_names(source)
    for listing in store.conversations(owner=owner):
        if _note_names(store.read(listing.session_id, position, position + 1)) == wanted:
            page = store.read(listing.session_id, position + 1, position + _LONGEST_TURN)
            replies = sum(1 for _ in takewhile(lambda m: not opens_turn(m), page.messages))
            notes = dict.fromkeys([ANY_WITHHELD, *wanted, *_note_names(page)[:replies]], b"1")
            store.put_derived(listing.session_id, page.epoch, notes, covers=0, key="")


def repeats_withheld(store: Store, session_id: str, position: int, message: BaseMessage) -> bool:
    """Whether a message says the same as a withheld one that it replaces, as on a regenerate."""
    page = store.read(session_id, position, position + 1)
    if not page.messages or plain_text(page.messages[0]) != plain_text(message):
        return False
    return store.get_notes(session_id, page.epoch, _note_names(page)) != [None]


def shown_name(store: Store, listing: Listing) -> str:
    """A conversation's title, or else its id. A title may well repeat a withheld message."""
    if listing.title and not store.get_notes(listing.session_id, listing.epoch, [ANY_WITHHELD])[0]:
        return listing.title
    return listing.session_id


def note_name(message: BaseMessage, time: datetime | None) -> str:
    """The name of the note that withholds a message, given the message as the model got it."""
    identity = f"{time and time.timestamp()}:{plain_text(message)}".encode(errors="surrogatepass")
    return f"{ANY_WITHHELD}:{blake2b(identity, digest_size=8).hexdigest()}"


def _note_names(page: Page) -> list[str]:
    return list(map(note_name, map(as_sent, page.messages), page.times))
