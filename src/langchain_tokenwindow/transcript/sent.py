"""Stored messages that the model got in another form, as when a chain redacts its input.

The store keeps such a message as it was given, with the content that the model got beside it.
Whatever is shown to a model later, whole, summarised or quoted, must go through `as_sent`.
"""

from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.transcript.messages import RECEIPT, receipt_of

_SENT = "sent"


def with_sent(message: BaseMessage, content: str | list[Any]) -> BaseMessage:
    """A copy of a message to store, which notes the content that the model got in its place."""
    metadata = {**message.response_metadata, RECEIPT: {**receipt_of(message), _SENT: content}}
    return message.model_copy(update={"response_metadata": metadata})


def as_sent(message: BaseMessage) -> BaseMessage:
    """A stored message as the model got it. That is nearly always the message itself."""
    if RECEIPT not in message.response_metadata:
        return message
    content = receipt_of(message).get(_SENT)
    if not isinstance(content, str | list):
        return message
    return as_given(message).model_copy(update={"content": content})


def as_given(message: BaseMessage) -> BaseMessage:
    """A stored message as it was given, without the note of what the model got."""
    if _SENT not in receipt_of(message):
        return message
    metadata = dict(message.response_metadata)
    if rest := {key: value for key, value in metadata.pop(RECEIPT).items() if key != _SENT}:
        metadata[RECEIPT] = rest
    return message.model_copy(update={"response_metadata": metadata})
