"""Where conversations are kept."""

from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.stores.memory import InMemoryStore
from langchain_tokenwindow.stores.opening import open_store
from langchain_tokenwindow.stores.types import Listing, Page, SessionId, StoreError, session_key

__all__ = [
    "InMemoryStore",
    "Listing",
    "Page",
    "SessionId",
    "Store",
    "StoreError",
    "open_store",
    "session_key",
]
