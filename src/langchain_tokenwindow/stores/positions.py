"""Finding a message, a safe cut or a turn in a stored conversation, reading little of it."""

import json
from collections.abc import Sequence
from numbers import Integral
from uuid import UUID

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.stores.backend import (
    FAR,
    Backend,
    Expected,
    Row,
    label,
)
from langchain_tokenwindow.stores.codec import decode, to_bytes
from langchain_tokenwindow.stores.types import HistoryChangedError
from langchain_tokenwindow.transcript.messages import role
from langchain_tokenwindow.transcript.transcript import Messages
from langchain_tokenwindow.transcript.turns import holds_results, leading_system, opens_turn

_BLOCK = 32
_LONGEST_READ = 2048  # Redis serves nobody else during one.


class Snapshot:
    """A conversation as it stood at one instant, read on demand from its end.

    A write that depends on what was found passes `expected` as its condition. A method raises
    `HistoryChangedError` if another worker has removed messages meanwhile: take a new snapshot.
    """

    def __init__(self, backend: Backend, session_id: str) -> None:
        self._backend, self._session_id, self._slot = backend, session_id, label(session_id)
        header, _, rows = backend.read(self._slot, -_BLOCK, FAR)
        self.epoch, self.length, self.owner = header.epoch, header.length, header.owner
        self.expected = Expected(self.epoch, self.length, rows[-1].token if rows else "")
        self._rows = dict(enumerate(rows, self.length - len(rows)))

    def cut(self, at: object) -> int:
        """The position of `at`, moved back if it would part tool calls from their results."""
        given = position = self._position(at, self.length)
        if position == self.length:
            return position
        while position and holds_results(self._message(position)):
            position -= 1
        if role(self._message(position)) != "assistant":
            return given
        # Some clients give each of several parallel calls a message of its own.
        while position and getattr(self._message(position - 1), "tool_calls", None):
            position -= 1
        return position

    def turn(self, at: object) -> range:
        """The positions of the turn that holds `at`.

        System messages just before a question belong to its turn, unless they open the
        conversation.
        """
        position = self._position(at, self.length - 1)
        lead = leading_system(Messages(self.length, lambda at, _: [self._message(at)]))
        if position < lead:
            raise ValueError(
                f"Message {position} is one of the system messages that open the conversation, "
                "which belong to no turn."
            )
        # A greeting that comes before any question is a turn too.
        start = next(filter(self._starts_turn, range(position, lead, -1)), lead)
        later = filter(self._starts_turn, range(position + 1, self.length))
        return range(start, next(later, self.length))

    def _starts_turn(self, position: int) -> bool:
        following = map(self._message, range(position, self.length))
        first = next((message for message in following if role(message) != "system"), None)
        return bool(first and opens_turn(first)) and role(self._message(position - 1)) != "system"

    def _position(self, at: object, highest: int) -> int:
        if isinstance(at, str | UUID):
            return self._find(str(at))
        if not isinstance(at, Integral) or isinstance(at, bool):
            raise TypeError(f"Expected a position or a message id, got {type(at).__name__}.")
        position = int(at) + (self.length if int(at) < 0 else 0)
        if not 0 <= position <= highest:
            raise ValueError(
                f"Conversation {self._session_id!r:.80} has {self.length:,} messages, so there is "
                f"no position {at}."
            )
        return position

    def _find(self, message_id: str) -> int:
        """Search from the end, a part at a time. Only bodies that mention the id are decoded."""
        mention = to_bytes(json.dumps(message_id, ensure_ascii=False))
        stop, size = self.length, _BLOCK
        while stop:
            start = max(stop - size, 0)
            for position, row in reversed([*enumerate(self._read(start, stop), start)]):
                if mention in row.body and decode(row.body).id == message_id:
                    return position
            stop, size = start, min(4 * size, _LONGEST_READ)
        raise ValueError(
            f"Conversation {self._session_id!r:.80} has no message with the id {message_id!r:.80}. "
            "To name a message by its position, pass an integer."
        )

    def _message(self, position: int) -> BaseMessage:
        if position not in self._rows:
            start = max(position - _BLOCK, 0)
            rows = self._read(start, min(position + _BLOCK, self.length))
            self._rows.update(enumerate(rows, start))
        return decode(self._rows[position].body)

    def _read(self, start: int, stop: int) -> Sequence[Row]:
        rows = self._backend.read(self._slot, start, stop).rows
        now, token, _ = self._backend.read(self._slot, self.length, self.length)
        if now.length < self.length or not self.expected.allows(now, token):
            raise HistoryChangedError
        return rows
