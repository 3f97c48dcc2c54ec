"""Learning about a model that a function calls, where the window cannot stand in front of it.

Such a call cannot be refitted, since there is no telling what else the function did. So a refusal
fails the turn, and what it showed is held for that conversation's next turn. It goes on a receipt
only when a turn has worked with it.
"""

import json
import time
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.outputs import LLMResult

from langchain_tokenwindow.counting.failures import causes
from langchain_tokenwindow.counting.overflow import Overflow
from langchain_tokenwindow.transcript.receipt import Learned
from langchain_tokenwindow.transcript.transcript import Transcript
from langchain_tokenwindow.window.fit import Fitted
from langchain_tokenwindow.window.send import lesson, overflow_in

_LESSON = "refusal"
_CHAT_PATHS = ("/chat/completions", "/responses", "/messages")


class ModelWatcher(BaseCallbackHandler):
    """Notes what each model in a turn was sent, what it said and what it raised.

    Args:
        history: The history that the chain was given.
    """

    run_inline = True

    def __init__(self, history: Sequence[BaseMessage]) -> None:
        self._history = history
        self._requests: dict[UUID, list[BaseMessage]] = {}
        self._errors: dict[UUID, BaseException] = {}
        self._words: dict[UUID, list[str]] = {}

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        self._requests[run_id] = messages[0]

    def on_llm_start(
        self, serialized: Any, prompts: list[str], *, run_id: UUID, **kwargs: Any
    ) -> None:
        self._requests[run_id] = [HumanMessage(prompts[0])]

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any) -> None:
        self._words.setdefault(run_id, []).append(chunk.text if chunk else str(token))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        self._words[run_id] = [each.text for first in response.generations for each in first[:1]]

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._errors[run_id] = error

    def requests(self) -> list[list[BaseMessage]]:
        """The requests that held the history, or all of them if none can be seen to."""
        return [self._requests[run] for run in self._runs()]

    def said(self) -> str:
        """What the last of those models has said so far."""
        return "".join(word for run in self._runs()[-1:] for word in self._words.get(run, [])[:])

    def lesson(self, error: Exception, fitted: Fitted) -> Learned | None:
        """What the error that ended a turn shows, if the model that got the history raised it."""
        raised = [self._errors.get(run) for run in self._runs()]
        for cause in causes(error, implicit=True):
            # A provider's own client makes no callbacks, but its error names the endpoint.
            url = getattr(getattr(cause, "request", None), "url", "")
            is_chat = not raised and str(url).partition("?")[0].endswith(_CHAT_PATHS)
            overflow = overflow_in(cause, fitted) if is_chat or cause in raised else None
            if overflow and _less_history_could_help(overflow, fitted.report.tokens):
                return lesson(overflow, fitted)[0]
        return None

    def _runs(self) -> list[UUID]:
        requests = self._requests.copy()
        return [run for run in requests if _holds(requests[run], self._history)] or list(requests)


class ErasureGuard(BaseCallbackHandler):
    """Stops a model from being sent history that has been erased since the chain was given it.

    It reads the store, so unlike the watcher it stays off the event loop and sees no tokens.
    """

    raise_error = ignore_llm = ignore_chain = True

    def __init__(self, transcript: Transcript, history: Sequence[BaseMessage]) -> None:
        self._transcript, self._history = transcript, history

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], **_: Any
    ) -> None:
        if _holds(messages[0], self._history):
            self._transcript.check()


def hold_lesson(transcript: Transcript, learned: Learned | None) -> None:
    """Keep what a refusal showed until the conversation changes: in the store, if it has one."""
    if not (learned and transcript):
        return
    held = {"at": transcript.key(len(transcript)), "learned": vars(learned)}
    if notes := transcript.notes:
        notes.put({_LESSON: json.dumps(held).encode()}, rank=time.time_ns() // 1000, covers=0)
    else:
        transcript.keep_memo(_LESSON, len(transcript), held)


def held_lesson(transcript: Transcript) -> Learned | None:
    """What `hold_lesson` kept, if no turn has been saved since."""
    if notes := transcript.notes:
        held = json.loads(notes.get([_LESSON])[0] or "{}")
    else:
        held = transcript.take_memo(_LESSON, len(transcript))
        transcript.keep_memo(_LESSON, len(transcript), held)
    is_current = held and held["at"] == transcript.key(len(transcript))
    return Learned(**held["learned"]) if is_current else None


def _holds(request: Sequence[BaseMessage], history: Sequence[BaseMessage]) -> bool:
    texts = [message.text for message in history[-4:] if message.text]
    return any(text in message.text for message in reversed(request) for text in texts)


def _less_history_could_help(overflow: Overflow, sent: int) -> bool:
    """False if what the function added to the `sent` tokens is over the limit by itself."""
    if not (overflow.limit and overflow.count):
        return True
    return overflow.kind in ("pictures", "bytes") or overflow.count - sent < overflow.limit
