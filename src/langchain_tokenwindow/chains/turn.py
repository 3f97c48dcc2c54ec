"""One turn of a remembered chain: all that is known of it, and how it ends."""

from contextlib import suppress
from dataclasses import replace
from operator import is_
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.runnables import RunnableConfig

from langchain_tokenwindow.bridge import Steps
from langchain_tokenwindow.chains.conversations import Conversation
from langchain_tokenwindow.chains.hidden_model import ModelWatcher, hold_lesson
from langchain_tokenwindow.chains.layout import ChainLayout, TurnInput
from langchain_tokenwindow.chains.redaction import LEFT_OUT, Contents, follow
from langchain_tokenwindow.chains.replies import ReplyReader, joined, without_echo
from langchain_tokenwindow.chains.saving import Exchange, OpenTurn
from langchain_tokenwindow.counting.failures import was_accepted
from langchain_tokenwindow.stores.types import StoreError
from langchain_tokenwindow.transcript.messages import is_reply, role
from langchain_tokenwindow.transcript.quoting import MOST_CHARACTERS_A_TOKEN
from langchain_tokenwindow.transcript.receipt import Receipt, as_given, noted, with_notes, with_sent
from langchain_tokenwindow.transcript.turns import last_question
from langchain_tokenwindow.window.fit import Fitted
from langchain_tokenwindow.window.options import Options
from langchain_tokenwindow.window.report import ContextBudgetError
from langchain_tokenwindow.window.send import answered

TURN = "__tokenwindow_turn"
"""The key of the running `Turn` in `configurable`. The underscores keep it out of traces."""


class Turn(OpenTurn):
    """One run of the chain. `placement.py` fills it in, and `finish` or `fail` ends it.

    Args:
        conversation: Where the turn is loaded from and saved.
        layout: The chain.
        given: The turn's input.
        replies: Finds the reply in the chain's output.
        options: How to fit.
        config: The turn's config.

    Attributes:
        input: The chain's input, with any history that it may read.
        config: The chain's config, in which its steps find this turn.
        system: The system messages that lead the input, which are this turn's prompt.
        added: The rest of the input's messages, which the turn adds to the conversation.
        original: Copies of `added`, as a step may change the messages themselves.
        sent: The same messages, as the latest step has passed them on.
        passed: All the messages that the latest step produced, or `None` if none has been seen.
        reached_model: Whether a model has been called with `sent`.
        values: What the latest prompt's variables were filled with, apart from the history.
        history: The history that the chain was given, as it was then.
        handed: The very list that the chain was given.
        early: The latest fit that was made ahead of the model.
        examples: How many of the prompt's messages, besides system ones, precede the history.
        watcher: Sees any models that are inside functions.
        receipt: That of the last visible model that was sent the history. A visible model is a
            step of the chain, not a call inside a function.
        reply: The last complete reply of a visible model.
        reply_chunks: What the chain's last visible model has said so far.
    """

    input: Any
    system: list[BaseMessage]
    added: list[BaseMessage]
    original: list[BaseMessage]
    sent: list[BaseMessage]
    passed: list[BaseMessage] | None = None
    early: Fitted | None = None
    watcher: ModelWatcher | None = None
    receipt: Receipt | None = None
    reply: AIMessage | None = None
    examples = 0
    reached_model = _has_shown_receipt = False

    def __init__(
        self,
        conversation: Conversation,
        layout: ChainLayout,
        given: TurnInput,
        replies: ReplyReader,
        options: Options,
        config: RunnableConfig,
    ) -> None:
        super().__init__(conversation)
        self.layout, self.given, self._replies, self.options = layout, given, replies, options
        self.config = config.copy()
        self.config["configurable"] = {**config["configurable"], TURN: self}
        self.values: dict[str, Any] = {}
        self.history: list[BaseMessage] = []
        self.handed: list[BaseMessage] = []
        self.reply_chunks: list[Any] = []

    @property
    def question(self) -> BaseMessage | None:
        """The user's last message as it was passed on, which is what strategies go by."""
        asked = last_question(self.sent)
        return None if asked is None else self.sent[asked]

    def follow(self, before: list[BaseMessage], after: list[BaseMessage]) -> None:
        """Follow the input through steps that were given `before`, and passed on `after`."""
        ours = ""  # Any text of the window's that is ahead of the question in the same message.
        if self.early and self.history and not any(map(is_reply, after)):
            ours = self.history[-1].text
        elif self.early:
            view = self.early.view
            ours = "".join(each.text for each in view.added if each.carrier >= view.turn_start)
        self.sent, self.passed = follow(self.sent, before, after, ours), after

    def work_ahead(self, reply: BaseMessage) -> Steps[None]:
        """Let the strategies of an early fit start on the next cut, once there is a reply."""
        if self.early:
            yield from answered(self.early, AIMessage(reply.text))  # It may be another model's.

    def show(self, chunk: Any) -> Any:
        """Note a chunk that the reader is about to get. The first message gets the receipt."""
        if is_reply(chunk) and not (self._has_shown_receipt and isinstance(chunk, AIMessageChunk)):
            chunk, self._has_shown_receipt = self._stamped(chunk), True
        elif is_reply(chunk) and noted(chunk):  # Merging would add the two receipts up.
            chunk = with_notes(chunk, {})
        self.chunks.append(chunk)
        self.pause.begin()
        return chunk

    def finish(self, output: Any, *, streamed: bool = False) -> Steps[Any]:
        """Save a turn that has run to its end. Gives the whole output, with its receipt."""
        try:
            if streamed:
                shown, own = self.chunks, self.reply_chunks
                is_merged = self.reply and len(shown) == len(own) and all(map(is_, shown, own))
                output = self.reply if is_merged else joined(shown, self.reply)
            elif is_reply(output):
                output = self._stamped(output)
            reply = self._replies.messages(output, self.reply, self.input)
            if not isinstance(output, BaseMessage | str):
                reply = without_echo(reply, [*self.history, *self.added], self.history, self.added)
            exchange = self._exchange(reply, self._replies.kept(output, complete=True))
            if self.receipt is None and reply:
                yield from self.work_ahead(reply[-1])
            yield from self.save(exchange)
        finally:
            self.close()
        return output

    def fail(self, error: BaseException, *, streamed: bool = False) -> Steps[None]:
        """End a turn that raised. Only a stream that was stopped or cut off is saved."""
        # The next turn must see this at once, and an async caller runs the steps only later.
        self.is_abandoned = streamed and not isinstance(error, Exception)
        return self._fail(error)

    def so_far(self, chunks: list[Any]) -> Exchange:
        output, said = joined(chunks, None), self._said()
        if self.watcher and not said and self.layout.may_hide_model(self.given.history_key):
            said = self.watcher.said()
        text, metadata = self._replies.stopped(output, said, self.input), {"interrupted": True}
        reply = AIMessage(text, id=getattr(output, "id", None), response_metadata=metadata)
        return self._exchange([reply] if text else [], self._replies.kept(output, complete=False))

    def _fail(self, error: BaseException) -> Steps[None]:
        try:
            if isinstance(error, ContextBudgetError):
                error.variable = error.variable or self._oversized_variable(error.budget)
            if self.is_abandoned or self._was_cut_off(error):
                yield from self.save()
            elif isinstance(error, Exception) and self.early and self.watcher and not self.receipt:
                # The next turn gets less history, if a model in a function found this too long.
                with suppress(StoreError):  # The model's own error matters more.
                    hold_lesson(self.transcript, self.watcher.lesson(error, self.early))
        finally:
            self.close()

    def _was_cut_off(self, error: BaseException) -> bool:
        """Whether the error ended a stream that had shown some of its reply."""
        is_open = self.chunks and was_accepted(error, stream_opened=True)
        return bool(is_open and self.so_far(self.chunks)[1])

    def _oversized_variable(self, budget: int) -> str | None:
        """The prompt's longest variable, if it is a large part of a budget and not the input."""
        texts = {name: str(value) for name, value in self.values.items()}
        name = max(texts, key=lambda name: len(texts[name]), default=None)
        if name in (None, self.given.input_key) or any(m.text == texts[name] for m in self.sent):
            return None
        sample = texts[name][: budget * MOST_CHARACTERS_A_TOKEN]
        return name if self.options.for_call(None, {})[0].text(sample) > budget // 4 else None

    def _exchange(self, reply: list[BaseMessage], outputs: dict[str, Any]) -> Exchange:
        """The turn's input and reply as they are to be stored."""
        added = self.original if self.layout.plain else self._input_to_store(bool(reply))
        reply = list(map(as_given, reply))
        if reply and is_reply(last := reply[-1]):
            last = last if noted(last) else self._stamped(last)
            metadata = last.response_metadata | ({"outputs": outputs} if outputs else {})
            reply[-1] = last = last.model_copy(update={"response_metadata": metadata})
            # A chain that hides names from the model may well put them back into its reply.
            if self.sent != self.original and (said := self._said()) and last.text not in said:
                reply[-1] = with_sent(last, said)
        return added, reply

    def _input_to_store(self, has_reply: bool) -> list[BaseMessage]:
        """The input as it was given, with a note of what the model got wherever that differs."""
        # With no reply yet, the calls so far may only have been preparing the input.
        requests = self.watcher.requests() if self.watcher and has_reply else []
        question = self.question if requests and not self.receipt else None
        # Only the question is followed, as a window inside the function may clip the rest.
        if question and question in Contents(self.passed or self.added):
            holders = (request for request in requests if question in Contents(request))
            self.follow([question], next(holders, requests[0]))
        # A model that is called without LangChain cannot be seen, but its reply can.
        is_unseen = has_reply and self.layout.may_hide_model(self.given.history_key)
        if not (self.reached_model or requests or is_unseen):
            # No model got the input, so a step may have been about to redact it.
            return [m if role(m) == "system" else with_sent(m, LEFT_OUT) for m in self.original]
        pairs = zip(self.original, self.sent, strict=True)
        return [given if sent is given else with_sent(given, sent.content) for given, sent in pairs]

    def _said(self) -> str:
        return "".join(chunk.text for chunk in self.reply_chunks[:] if is_reply(chunk))

    def _stamped(self, reply: Any) -> Any:
        """A reply with the turn's receipt, unless a model's step has given it one."""
        if self.receipt or not self.early:
            return self.receipt.stamp(reply) if self.receipt and not noted(reply) else reply
        # The bill covers more than was counted, so it must not correct the count.
        receipt = replace(self.early.receipt, counted=0, doubt=0)
        if noted(reply):  # The function has wrapped its model.
            receipt = Receipt.read(reply).after(receipt)
        return receipt.stamp(reply)
