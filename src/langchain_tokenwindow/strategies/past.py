"""What a strategy may look at."""

from collections.abc import Callable, Collection, Hashable, MutableMapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, tzinfo
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig

from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.stores.base import Store
from langchain_tokenwindow.transcript.quoting import day_tag, escape, speaker_tag
from langchain_tokenwindow.transcript.times import local_time
from langchain_tokenwindow.transcript.transcript import Memo, Notes, Transcript

QUOTE_TOKENS = 4
"""The least that quoting a message costs beyond its text."""


@dataclass(frozen=True, kw_only=True)
class Past:
    """What a strategy may look at. A position is an index into `evicted`.

    Attributes:
        evicted: The conversation from its start up to the cut. In a long turn that includes the
            question and its oldest tool rounds. Stored messages load as they are read.
        recent: The turns between the cut and the question.
        latest: The oldest turn or round that is kept. It stays the same until the next cut, so an
            answer that goes by it keeps the provider's prompt cache.
        question: The user's current message.
        asked_at: The position at which the current turn begins.
        settled: How many messages were evicted when the question was asked. Tool rounds may evict
            more, so a strategy that chooses among these gives the same answer in every round.
        pinned: The positions in `evicted` that are sent all the same, as by `keep_first`.
        allowance: The tokens that the answer may take.
        budget: The budget of the whole request, as `Strategy.allowance` was given it.
        count: Gives the tokens in a text. It is cached.
        notes: Storage that lasts as long as the conversation, if that is in a `Store`.
        state: A dict of small JSON values that is checkpointed, if the conversation is an agent's.
        model: The chat model that the window fits for, without its tools.
        capacity: Gives the input tokens that a model which the strategy calls can take.
        config: The turn's config, for calls of your own.
        now: When the question was asked.
        timezone: The zone in which the conversation's dates are shown.
        store: The store that holds the conversation, if one does.
        session_id: The conversation's id in that store.
        owner: Whose conversation it is, if this turn names an owner.
        history_tools: Whether the model can call `search_history` and `read_history`.
        focus: What a summary should dwell on, if this turn's `compact` is a text.
        summarized: Whether the window has a strategy that summarises the evicted messages.
        transcript: The whole conversation, with the current turn at its end.
    """

    evicted: Sequence[BaseMessage]
    recent: Sequence[BaseMessage]
    latest: Sequence[BaseMessage]
    question: BaseMessage
    asked_at: int
    settled: int
    pinned: Collection[int]
    allowance: int
    budget: int
    count: Callable[[str], int]
    notes: Notes | None
    state: MutableMapping[str, Any] | None
    model: Runnable[Any, Any] | None
    capacity: Callable[[Runnable[Any, Any]], int]
    config: RunnableConfig | None
    now: datetime
    timezone: tzinfo = UTC
    store: Store | None = None
    session_id: str | None = None
    owner: str | None = None
    history_tools: bool = False
    focus: str | None = None
    summarized: bool = False
    transcript: Transcript = field(repr=False)
    _memo: Callable[[Hashable | None], Memo] = field(repr=False)

    def memo(self, name: Hashable | None = None) -> dict[str, Any]:
        """A dict that this process keeps for this conversation, as for an index.

        It is emptied if an evicted message changes or memory runs short. A value's `nbytes` is
        taken as its size. It may have seen messages beyond `evicted`, which must be ignored.
        No other request has it until `recall` returns.

        Args:
            name: Shares the dict with every strategy that gives the same name. It must then hold
                only what follows from `evicted`. By default the dict is this strategy's own.
        """
        return self._memo(name)

    def check(self) -> None:
        """Make sure that the messages still exist. Call it before sending any of them elsewhere.

        Raises:
            HistoryChangedError: If some were removed, or the conversation has changed hands.
                Let it pass: the window then starts again from what the store holds.
        """
        self.transcript.check()

    def time(self, position: int) -> datetime | None:
        """When the message at a position was written, or `None` if that is not known."""
        return self.transcript.time(position)

    def day(self, time: datetime | None) -> date | None:
        """The date of a time in the conversation's zone."""
        local = local_time(time, self.timezone)
        return local.date() if local else None

    def quote_tokens(self, message: BaseMessage, text: str = "") -> int:
        """The tokens that quoting a message takes, given the text to quote of it."""
        markup = max(self.count(speaker_tag(message)) + 1, QUOTE_TOKENS)
        return markup + (self.count(escape(text)) if text else 0)

    @cached_property
    def day_tokens(self) -> int:
        """The tokens of a date line. Each day that is quoted takes one, and so does today."""
        return self.count(day_tag(date(2000, 12, 27)))
