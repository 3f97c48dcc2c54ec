"""The ways into LangChain."""
