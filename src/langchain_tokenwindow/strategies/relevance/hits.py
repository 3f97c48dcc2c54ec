"""`search_conversations`, for a sidebar's search box. NumPy loads at the first search."""

from dataclasses import dataclass
from datetime import datetime

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.stores.base import Store, check_store
from langchain_tokenwindow.stores.types import SessionId, session_key
from langchain_tokenwindow.transcript.messages import role
from langchain_tokenwindow.transcript.turns import opens_turn

_TEXT_TOKENS = 80


@dataclass(frozen=True)
class Hit:
    """A message that a search found.

    Attributes:
        session_id: Its conversation.
        position: Its place there, as `Store.read` counts.
        time: When it was written, in UTC, if that is known.
        text: Its text. Of a long message it is the passage that matches, with `…` for the rest.
    """

    session_id: str
    position: int
    time: datetime | None
    text: str


def search_conversations(
    store: Store, query: str, *, owner: SessionId, limit: int = 20
) -> list[Hit]:
    """Search what the user and the assistant said in one owner's conversations, by its words.

    It uses the index that `Relevance` keeps, and builds what is missing. Private conversations,
    system messages and tool work are not searched. It blocks, so async code runs it on a thread.

    Args:
        store: The store that holds the conversations.
        query: Words in any language. A message need not have them all.
        owner: Whose conversations to search.
        limit: The most hits to give.

    Returns:
        The hits, best first. There are none for a query of nothing but words such as "the".

    Raises:
        TypeError: `store` is not a `Store`, or `query` is not text.
        ValueError: `owner` is `None` or empty, or `limit` is negative.
        StoreError: The store could not be read.

    Example:
        for hit in search_conversations(store, "parking level", owner="ana"):
            print(hit.session_id, hit.text)
    """
    from .index import rough_tokens
    from .owner import Owner
    from .search import search_owner

    check_store(store)
    if not isinstance(query, str):
        raise TypeError(f"query must be text, not {type(query).__name__}.")
    if limit < 0:
        raise ValueError(f"limit cannot be negative, got {limit}.")
    owned = Owner(store, session_key(owner, name="owner"), None)
    search, found = search_owner(owned, query, limit, lambda _, entry: _spoken(entry.message))
    hits = []
    for one in found:
        assert one.source
        text = search.passage(one, _TEXT_TOKENS, rough_tokens)
        hits.append(Hit(one.source.listing.session_id, one.position, one.entry.time, text))
    return hits


def _spoken(message: BaseMessage) -> str:
    return str(message.text) if opens_turn(message) or role(message) == "assistant" else ""
