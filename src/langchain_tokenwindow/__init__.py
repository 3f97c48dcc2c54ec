"""Keep a LangChain conversation inside the context window, and know what it cost."""
