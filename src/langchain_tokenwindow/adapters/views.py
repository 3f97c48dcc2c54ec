"""The requests that a conversation's history is fitted in."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.stores.conversation import StoredTranscript
from langchain_tokenwindow.transcript.entries import Transcript
from langchain_tokenwindow.transcript.lists import ListTranscript
from langchain_tokenwindow.window.request import Request


def continued(
    head: list[BaseMessage],
    transcript: Transcript,
    added: Sequence[BaseMessage] = (),
    **fields: Any,
) -> Request:
    """The request for a conversation with messages added."""
    if isinstance(transcript, StoredTranscript):
        fields |= {"store": transcript.store, "session_id": transcript.session_id}
        return Request.continuing(head, transcript.extended(added), **fields)
    return Request.continuing(head, ListTranscript([*transcript, *added]), **fields)


def history_alone(head: list[BaseMessage], transcript: Transcript, **fields: Any) -> Request:
    """All of the conversation as history, for a question that is asked out of sight."""
    return continued(head, transcript, turn_start=len(transcript), partial=True, **fields)
