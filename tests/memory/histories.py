from langchain_core.chat_history import BaseChatMessageHistory


class Own(BaseChatMessageHistory):
    """A user's own chat history class."""

    def __init__(self, messages=()):
        self.messages = list(messages)

    def add_messages(self, messages):
        self.messages += messages

    def clear(self):
        self.messages = []
