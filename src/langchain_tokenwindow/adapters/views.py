"""The requests that a conversation's history is fitted in."""

from collections.abc import Sequence
from copy import copy

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.transcript.turns import last_question, last_turn
from langchain_tokenwindow.window.conversation import Conversation, Joined
from langchain_tokenwindow.window.request import Request


def continued(
    head: list[BaseMessage],
    conversation: Conversation,
    added: Sequence[BaseMessage] = (),
    tail: Sequence[BaseMessage] = (),
    *,
    partial: bool = False,
) -> Request:
    """The conversation with messages added. Its last turn, and `tail`, are the current turn."""
    conversation = copy(conversation)
    messages = Joined(conversation.messages, len(conversation.messages), added)
    conversation.messages, split = messages, last_turn(messages)
    return Request(head, conversation, split, [*messages[split:], *tail], partial=partial)


def history_alone(
    head: list[BaseMessage], conversation: Conversation, question: BaseMessage | None = None
) -> Request:
    """All of the conversation as history, for a question that is asked out of sight."""
    messages = conversation.messages
    if question is None and (asked := last_question(messages)) is not None:
        question = messages[asked]
    return Request(head, conversation, len(messages), [], question, partial=True)
