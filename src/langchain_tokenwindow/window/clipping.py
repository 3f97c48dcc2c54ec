"""Shortening a turn that is too big by itself: clip its results, then drop its oldest rounds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from langchain_tokenwindow.counting import RequestCounter
from langchain_tokenwindow.transcript.messages import plain_text, role
from langchain_tokenwindow.transcript.quoting import clip_text
from langchain_tokenwindow.transcript.turns import last_question
from langchain_tokenwindow.window.ledger import block_cut

_STEP = 0.7
_SMALLEST_CLIP = 16
KEPT_SHARE = 8  # Rounds are dropped before a result is cut below this fraction of the room.


@dataclass
class Turn:
    """A view of one turn, or of several."""

    messages: list[BaseMessage]
    tokens: int
    dropped: int = 0
    clipped: int = 0
    crowded: bool = False
    """The turn gave up so much that old turns may not have the space that this left."""


class Shrinker:
    """Gives ever smaller views of a turn.

    The views come from a fixed series that depends on `room` and `block` alone, so a turn that
    grows by a round mostly gets the same view with that round added.
    """

    def __init__(
        self, messages: list[BaseMessage], meter: RequestCounter, room: int, block: int
    ) -> None:
        self._meter, self._room, self._block = meter, room, block
        self._messages = messages
        self._costs = meter.messages(messages)
        question = last_question(messages)
        self._first = 0 if question is None else question + 1
        self.whole = Turn(messages, sum(self._costs))
        self.question_tokens = sum(self._costs[: self._first])

    def within(self, tokens: int) -> Turn:
        """The fullest view that fits, or else the smallest there is."""
        turn = self.whole
        if turn.tokens > tokens and self._first < len(self._messages):
            for turn in self._views(tokens):
                if turn.tokens <= tokens:
                    break
        return turn

    def _views(self, tokens: int) -> Iterator[Turn]:
        roles = [role(message) for message in self._messages]
        after_first = range(self._first + 1, len(roles))
        rounds = [self._first, *(i for i in after_first if roles[i] == "assistant")]
        caps = [max(self._room, 0)]
        while caps[-1] > _SMALLEST_CLIP:
            caps.append(int(caps[-1] * _STEP))

        results = ("tool", "user")

        def offsets(cap: int) -> list[int]:
            capped = zip(roles, self._costs, strict=True)
            totals = [0, *accumulate(min(c, cap) if r in results else c for r, c in capped)]
            return [totals[start] - totals[self._first] for start in (*rounds, len(roles))]

        free = tokens - self.question_tokens
        for cap in caps[1:] or caps:
            if (planned := offsets(cap))[-1] <= free:
                yield self._view(self._first, cap, rounds[-1])
            if cap <= self._room // KEPT_SHARE:
                break
        # The plan leaves out each message's framing, so a view may come out a little over.
        while (drop := block_cut(planned, free, self._block)) < len(rounds) - 1:
            yield self._view(rounds[drop], cap, rounds[-1])
            free = planned[-1] - planned[drop] - 1
        for cap in caps:
            yield self._view(rounds[-1], cap, rounds[-1])
        for cap in caps:
            yield self._view(rounds[-1], cap, None)

    def _view(self, start: int, cap: int, newest: int | None) -> Turn:
        """Rounds from `start`. The assistant's own words and the media in the `newest` round are
        spared, unless that is None."""
        view = self._messages[: self._first]
        view += [m for m in self._messages[self._first : start] if role(m) == "system"]
        clipped = 0
        for index in range(start, len(self._messages)):
            short = message = self._messages[index]
            if self._costs[index] > cap:
                if role(message) == "tool":
                    spare_media = newest is not None and index >= newest
                    short = self._clip_result(message, cap, spare_media)
                elif role(message) == "user":
                    short = self._clip_inline_results(message, cap)
                elif newest is None and isinstance(message, AIMessage):
                    short = self._clip_reply(message, cap)
            clipped += short is not message
            view.append(short)
        dropped = len(self._messages) - len(view)
        crowded = bool(dropped) or cap < self._room // 2
        return Turn(view, sum(self._meter.messages(view)), dropped, clipped, crowded)

    def _clip_result(self, message: BaseMessage, cap: int, spare_media: bool) -> BaseMessage:
        text = plain_text(message)
        short = clip_text(text, cap, self._meter.text)
        if short == text and (spare_media or isinstance(message.content, str)):
            return message
        return message.model_copy(update={"content": short})

    def _clip_inline_results(self, message: BaseMessage, cap: int) -> BaseMessage:
        """Anthropic's own form, in which results are blocks of a user message."""
        blocks = [
            {**block, "content": clip_text(block["content"], cap, self._meter.text)}
            if isinstance(block, dict) and isinstance(block.get("content"), str)
            else block
            for block in message.content
        ]
        return (
            message if blocks == message.content else message.model_copy(update={"content": blocks})
        )

    def _clip_reply(self, message: AIMessage, cap: int) -> AIMessage:
        def clip(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: clip(item) for key, item in value.items()}
            text = value if isinstance(value, str) else str(value)
            short = clip_text(text, cap, self._meter.text)
            return value if short == text else short

        # Content blocks can repeat the calls in a provider's own form, so only the text is kept.
        return message.model_copy(
            update={
                "content": clip(str(message.text)),
                "tool_calls": [{**c, "args": clip(c["args"])} for c in message.tool_calls],
                "invalid_tool_calls": [
                    {**call, "args": clip(call["args"])} for call in message.invalid_tool_calls
                ],
            }
        )
