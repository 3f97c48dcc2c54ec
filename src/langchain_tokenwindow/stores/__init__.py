"""Where conversations are kept."""

from langchain_tokenwindow.stores.base import Listing, Page, Store, StoreError, session_key
from langchain_tokenwindow.stores.memory import InMemoryStore
from langchain_tokenwindow.stores.opening import open_store

__all__ = [
    "InMemoryStore",
    "Listing",
    "Page",
    "Store",
    "StoreError",
    "open_store",
    "session_key",
]
