"""What a fit needs to know of a conversation's past, however far back that lies.

A list is searched whole. A stored conversation must not be read whole, so each receipt lists the
positions of the messages that matter, and only those and the newer messages are looked at. A
position is a hint, not a claim: the message there is examined again, so a forged one does nothing.
"""

import heapq
import re
from typing import NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, ToolCall

from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.counting.request import RequestCounter
from langchain_tokenwindow.providers.lasting import lasting, still_in_force
from langchain_tokenwindow.providers.repair import repair_messages
from langchain_tokenwindow.transcript.messages import is_reply, plain_text
from langchain_tokenwindow.transcript.receipt import Receipt, model_of
from langchain_tokenwindow.transcript.transcript import Transcript
from langchain_tokenwindow.transcript.turns import has_compaction

_REACH = 512  # How far back to look for a receipt, and at stored messages if there is none.
_MOST_READINGS = 64
_LONGEST_PATH = 500
_INSTRUCTION_FILE = re.compile(
    r"[^\s'\"]*(?<![\w-])(?:(?:SKILL|AGENTS?|CLAUDE|GEMINI|copilot-instructions)\.md|\.cursorrules)\b"
)


class Answered(NamedTuple):
    """A reply that has a receipt."""

    position: int
    reply: AIMessage
    receipt: Receipt


class Landmarks:
    """The messages of one transcript that matter to a call to one model.

    Attributes:
        previous: The last reply that has a receipt, from any model.
        last: The last one from this model. Limits and bills hold only for the model that gave them.
        compaction: The position of the provider's last summary of all before it, if it made one.
        lasting: The changes to the tools or the settings, by position.
        readings: The positions of the replies that called a tool on an instruction file.
        has_pins: Whether any of those three are there to be kept after a cut.
        floor: The cut that `compact` last made, unless the messages before it have changed since.
        first_call: The position of the first reply that called a tool, if any did.
    """

    def __init__(self, transcript: Transcript, counter: RequestCounter) -> None:
        self._transcript, self._counter = transcript, counter
        self.previous, self.last = last_receipts(transcript, counter.spec.id)
        saved, start, known = transcript.saved, max(transcript.saved - _REACH, 0), list[int]()
        if self.previous:
            receipt = self.previous.receipt
            # If the reply has moved up, an earlier turn was deleted and the positions are stale.
            start = min(receipt.saved, saved) if receipt.saved <= self.previous.position else 0
            known = sorted({position for position in receipt.landmarks if position < start})
        transcript.load(known)
        self._positions = [*known, *range(start, len(transcript))]
        self._messages = [*map(transcript.__getitem__, known), *transcript[start:]]

        self.lasting: dict[int, BaseMessage] = {}
        self.readings: list[int] = []
        self.compaction: int | None = None
        self.first_call: int | None = None
        for position, message in zip(self._positions, self._messages, strict=True):
            fields = message.__dict__  # A list is searched whole on every turn, so speed matters.
            for call in fields.get("tool_calls") or ():
                if self.first_call is None:
                    self.first_call = position
                if instruction_file(call):
                    self.readings.append(position)
            if type(fields["content"]) is str:
                continue
            if change := lasting(message):
                self.lasting[position] = change
            # Another provider's summary is removed in repair.
            valid = repair_messages([message], counter.spec) if has_compaction(message) else ()
            if any(map(has_compaction, valid)):
                self.compaction = position
        self.has_pins = bool(self.lasting or self.readings) or self.compaction is not None

        self.floor = 0
        if self.previous and 0 < (floor := receipt.floor) <= self.previous.position:
            self.floor = floor if transcript.key(floor) == receipt.floor_key else 0

    @cached_property
    def longest_reply(self) -> tuple[int, int]:
        """The most output tokens that any reply took, and that reply's position."""
        sizes, unreported = [(0, 0)], {}
        for index, fields in enumerate(map(vars, self._messages)):
            if usage := fields.get("usage_metadata"):
                sizes.append((usage["output_tokens"], index))
            elif "tool_calls" in fields:  # Every reply has this field, and no other message has.
                arguments = [v for call in fields["tool_calls"] for v in call["args"].values()]
                unreported[index] = sum(map(len, map(str, [fields["content"], *arguments])))
        # Characters follow tokens closely enough that only the longest few texts need counting.
        for index in heapq.nlargest(4, unreported, key=unreported.__getitem__):
            sizes.append((self._counter.text(plain_text(self._messages[index])), index))
        tokens, index = max(sizes)
        return tokens, tokens and self._positions[index]

    def lasting_before(self, cut: int) -> dict[int, BaseMessage]:
        """The changes before a position that are still in force there."""
        earlier = {at: part for at, part in self.lasting.items() if at < cut}
        return still_in_force(earlier) if earlier else {}

    def to_carry(self) -> tuple[int, ...]:
        """The positions for the next receipt."""
        if not (saved := self._transcript.saved):
            return ()
        cut = self.previous.receipt.cut if self.previous else 0
        found = {*self.lasting_before(cut), *(at for at in self.lasting if at >= cut)}
        found |= {*self.readings[-_MOST_READINGS:], self.longest_reply[1]}
        found |= {self.compaction or 0, self.first_call or 0}
        return tuple(sorted(position for position in found if position < saved))


def last_receipts(
    transcript: Transcript, model: str | None
) -> tuple[Answered | None, Answered | None]:
    """The last reply that has a receipt, and the last from this model if one is named."""
    previous = None
    for position, message in transcript.backwards(range(len(transcript))[-_REACH:]):
        source = model_of(message)
        if source and is_reply(message) and (source == model or not previous):
            answered = Answered(position, message, Receipt.read(message))
            if model in (source, None):
                return previous or answered, answered
            previous = answered
    return previous, None


def instruction_file(call: ToolCall) -> str | None:
    """The path of the instruction file, such as `SKILL.md`, that a call names, if it names one."""
    for value in call["args"].values():
        if type(value) is not str or len(value) > _LONGEST_PATH:
            continue
        if (".md" in value or "rules" in value) and (found := _INSTRUCTION_FILE.search(value)):
            return found[0]
    return None
