"""A request, split into the parts that the window treats differently."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.transcript.turns import last_turn, leading_system
from langchain_tokenwindow.window.conversation import Conversation


@dataclass(frozen=True)
class Request:
    head: list[BaseMessage]
    """The prompt's own messages ahead of the history, which are sent intact."""
    conversation: Conversation
    split: int
    """The history is the conversation's first `split` messages."""
    current: list[BaseMessage]
    """All that follows the history: the question and its tool rounds."""
    question: BaseMessage | None = None
    """The question as the user put it, if a prompt has since dressed it up."""
    system: Sequence[BaseMessage] = ()
    """Sent in place of the system messages that the history opens with."""
    partial: bool = False
    """More will be added out of the window's sight, such as a prompt or the last calls' results."""

    @classmethod
    def of(cls, messages: list[BaseMessage], state: MutableMapping[str, Any] | None = None) -> Self:
        lead, turn = leading_system(messages), last_turn(messages)
        history = Conversation(messages[lead:], state)
        return cls(messages[:lead], history, turn - lead, messages[turn:])
