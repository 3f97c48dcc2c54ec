"""What this package notes on a message. Only this module knows the keys.

A reply has a receipt, which carries what a conversation has taught from call to call. It is the
only place where a limit or a correction is remembered, so neither can reach another conversation.
A receipt may come back from a client, so every value is checked. At most it can narrow the safety
margin: it cannot lift the model's limit or the user's cap.

A stored message that the model got in another form, as when a chain redacts its input, is kept as
it was given, with a note of what was sent. Whatever is shown to a model later, whole, summarised or
quoted, must go through `as_sent`.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Annotated, Any, Self, TypeVar

from langchain_core.messages import AIMessage, BaseMessage
from pydantic import Field, TypeAdapter, ValidationError

from langchain_tokenwindow.transcript.reported import MAX_COUNT, as_count

M = TypeVar("M", bound=BaseMessage)

RECEIPT = "tokenwindow"
"""The key of a message's `response_metadata` that this package writes under."""

CEILING_SECONDS = 3600
"""How long a limit holds that had to be inferred. It may be down to one odd request."""

_SENT = "sent"
_ALWAYS_WRITTEN = ("tokens", "budget", "exact", "dropped", "cut")
_LAST_SECOND = 2**33

Count = Annotated[int, Field(strict=True, ge=0, le=MAX_COUNT)]


@dataclass(frozen=True, kw_only=True)
class Learned:
    """What refusals have shown in one conversation. Zero means that nothing is known.

    Attributes:
        window: The context window that an error stated.
        input_cap: The limit on a request that an error stated.
        ceiling: A count that worked after a refusal that the stated limits did not explain.
        until: When the ceiling lapses, in Unix seconds.
        pictures: The most pictures in a request.
        bytes: The most bytes in a request.
        media_from: Pictures and files before this position are left out, as one was rejected.
        no_breakpoints: 1 if cache breakpoints were refused.
    """

    window: Count = 0
    input_cap: Count = 0
    ceiling: Count = 0
    until: Count = 0
    pictures: Count = 0
    bytes: Count = 0
    media_from: Count = 0
    no_breakpoints: Count = 0

    def current(self) -> Self:
        """What still holds now. A ceiling that would last too long is not one of ours."""
        lasts = 0 < self.until - time.time() <= 2 * CEILING_SECONDS
        return self if lasts else replace(self, ceiling=0, until=0)


@dataclass(frozen=True)
class Bills:
    """What one conversation's bills have shown of its offline counts. `Anchor` works with it.

    Attributes:
        counted: The offline count of the last request whose bill was believed, or 0.
        billed: That request's bill.
        rate: Billed tokens for each further token that is counted.
        evidence: How many counted tokens the rate was measured on.
        set_aside: The count and the bill of the last call, if it was too far from what was
            expected to be believed alone. The next bill can bear it out.
    """

    counted: Count = 0
    billed: Count = 0
    rate: float = 1.0
    evidence: Count = 0
    set_aside: tuple[Count, Count] | None = None


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """What was sent for one reply. Zero or empty means that nothing is known.

    Attributes:
        tokens: As in `Fit`. So are `budget`, `exact`, `dropped`, `clipped` and `parts`.
        recalled: How many old messages were quoted.
        model: The id of the model that was called.
        time: When, in Unix seconds.
        learned: What refusals have shown.
        prefix: A hash of the request, for models that bind signed thinking to it.
        cache_keys: Hashes of the request's first parts, for models that take cache breakpoints.
        cache_repeated: How many of them the call before had too, if it was recent enough.
        cache_ttl: The `ttl` in OpenAI's `prompt_cache_options`, which sets the price of a write.
        billed: The input tokens that the provider reported.
        counted: The offline count of the request.
        doubt: How much of `counted` was a guess at files that no bill had covered.
        seen: The bill that was expected for all but those files.
        head: The tokens of the system prompt.
        anchor: What earlier bills have shown.
        cut: The position from which messages were kept.
        floor: The cut that `compact` made, which later cuts never go back past.
        floor_key: The key of the messages before `floor`, which shows if they have changed.
        compacted: Whether the call was made with `compact`.
        saved: How many of the messages were in a store.
        landmarks: The positions among those that later fits need, however old they are.
        history_tools: Whether the model was offered the history tools.
        shortened: The positions of the clipped messages.
        history_key: The key of the messages that the request was fitted from, for those tools.
    """

    tokens: Count = 0
    budget: Count = 0
    exact: bool = False
    dropped: Count = 0
    clipped: Count = 0
    parts: Mapping[str, Count] = field(default_factory=dict)
    recalled: Count = 0
    model: str = ""
    time: Count = 0
    learned: Learned = Learned()
    prefix: str = ""
    cache_keys: tuple[Count, ...] = ()
    cache_repeated: Count = 0
    cache_ttl: str = ""
    billed: Count = 0
    counted: Count = 0
    doubt: Count = 0
    seen: Count = 0
    head: Count = 0
    anchor: Bills = Bills()
    cut: Count = 0
    floor: Count = 0
    floor_key: str = ""
    compacted: bool = False
    saved: Count = 0
    landmarks: tuple[Count, ...] = ()
    history_tools: bool = False
    shortened: tuple[Count, ...] = ()
    history_key: str = ""

    @staticmethod
    def read(reply: BaseMessage) -> "Receipt":
        """The receipt on a reply, less any value of the wrong type, or else an empty one."""
        # In a stream, the bill comes after the first chunk and its receipt.
        usage = getattr(reply, "usage_metadata", None) or {}
        values = {"billed": usage.get("input_tokens", 0), **noted(reply)}
        try:
            return _JSON.validate_python(values)
        except ValidationError as error:
            wrong = {each["loc"][0] for each in error.errors()}
            return _JSON.validate_python({k: v for k, v in values.items() if k not in wrong})

    def to_json(self) -> dict[str, Any]:
        """The receipt as it goes in `response_metadata`."""
        always = {name: getattr(self, name) for name in _ALWAYS_WRITTEN}
        return always | dict(_JSON.dump_python(self, mode="json", exclude_defaults=True))

    def after(self, earlier: "Receipt") -> Self:
        """This receipt, for messages that came out of an earlier fit of the whole conversation."""
        names = ("recalled", "cut", "floor", "floor_key", "compacted", "saved", "landmarks")
        return replace(
            self,
            dropped=earlier.dropped + self.dropped,
            clipped=earlier.clipped + self.clipped,
            **{name: getattr(earlier, name) for name in names},
        )

    def stamp(self, reply: M) -> M:
        """A copy of a reply, or of its first chunk, that bears this receipt.

        The original is left alone, as it may belong to LangChain's cache.
        """
        receipt = self.to_json()
        if type(reply) is AIMessage and (usage := vars(reply)["usage_metadata"]):
            # A client that sends the receipt back may well leave the usage out.
            receipt["billed"] = usage["input_tokens"]
        return with_notes(reply, receipt)


_JSON = TypeAdapter(Receipt)


def noted(message: BaseMessage) -> Mapping[str, Any]:
    """All that is noted on a message, unchecked."""
    notes = message.response_metadata.get(RECEIPT)
    return notes if isinstance(notes, dict) else {}


def with_notes(message: M, notes: Mapping[str, Any]) -> M:
    """A copy of a message with these notes in place of its own."""
    metadata = {**message.response_metadata, RECEIPT: notes}
    if not notes:
        del metadata[RECEIPT]
    return message.model_copy(update={"response_metadata": metadata})


def model_of(reply: BaseMessage) -> object:
    """`Receipt.model`, without reading the rest. It is `None` if there is no receipt."""
    return noted(reply).get("model")


def prefix_of(reply: BaseMessage) -> str:
    """`Receipt.prefix`, without reading the rest."""
    prefix = noted(reply).get("prefix")
    return prefix if isinstance(prefix, str) else ""


def time_of(reply: BaseMessage) -> datetime | None:
    """`Receipt.time` as a date and time, without reading the rest."""
    seconds = as_count(noted(reply).get("time"))
    return datetime.fromtimestamp(seconds, UTC) if 0 < seconds < _LAST_SECOND else None


class _OwnNotes(dict[str, Any]):
    """Notes that this package wrote or read from a store. No client's JSON can have this type."""


def with_sent(message: BaseMessage, content: str | list[Any] | dict[str, Any]) -> BaseMessage:
    """A copy of a message to store, which notes the content that the model got in its place.

    If more than the content was changed, such as a call's arguments, give a dict of those fields.
    """
    return with_notes(message, _OwnNotes({**noted(message), _SENT: content}))


def as_sent(message: BaseMessage) -> BaseMessage:
    """A stored message as the model got it. That is nearly always the message itself."""
    if not isinstance(content := noted(message).get(_SENT), str | list | dict):
        return message
    fields = content if isinstance(content, dict) else {"content": content}
    return as_given(message).model_copy(update=fields)


def as_given(message: BaseMessage) -> BaseMessage:
    """A stored message as it was given, without the note of what the model got."""
    if _SENT not in (notes := noted(message)):
        return message
    return with_notes(message, {name: value for name, value in notes.items() if name != _SENT})


def from_store(message: BaseMessage) -> BaseMessage:
    """A message that was read from storage, marked so that a copy of it stays redacted."""
    return with_sent(message, noted(message)[_SENT]) if _SENT in noted(message) else message


def for_store(message: BaseMessage) -> BaseMessage:
    """A message to store. A note from a client is dropped, or it could hide text for the model."""
    notes = noted(message)
    return with_notes(message, dict(notes)) if type(notes) is _OwnNotes else as_given(message)
