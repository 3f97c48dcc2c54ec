"""Counting the requests to one model with one set of settings: what every family shares."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
)

from langchain_tokenwindow.cache import cached_property
from langchain_tokenwindow.counting.content import (
    Item,
    split_content,
    without_program_calls,
)
from langchain_tokenwindow.counting.keys import message_key
from langchain_tokenwindow.counting.offer import Offer
from langchain_tokenwindow.counting.schemas import compact
from langchain_tokenwindow.counting.size import Size
from langchain_tokenwindow.counting.tokenizer import Tokenizer, remember
from langchain_tokenwindow.models.settings import max_output
from langchain_tokenwindow.models.spec import ModelSpec
from langchain_tokenwindow.transcript.blocks import is_compaction
from langchain_tokenwindow.transcript.messages import role
from langchain_tokenwindow.transcript.reported import as_mapping, first_text
from langchain_tokenwindow.transcript.turns import (
    holds_results,
    last_compaction,
    last_question,
    leading_system,
)

_NO_REFUSAL = {"refusal": None}
"""The `additional_kwargs` of an ordinary reply from `ChatOpenAI`."""
_SERVER_HISTORY = ("use_previous_response_id", "previous_response_id", "conversation")


class RequestCounter(ABC):
    """Counts billed tokens, which add up: `overhead_size(messages[0]) + size(messages)`.

    Get one from `TokenCounter.for_call`. Each family of models has a subclass, which supplies the
    attributes below and the abstract methods. This class supplies the caching and the quick path
    for plain text.

    Args:
        spec: The model.
        body: The request without its messages, from `request_body`.
        tokenizer: Gives the billed tokens of a text, with any scale applied.
    """

    exact: bool
    """Whether the model and the settings can be counted exactly. A `Size` may still not be."""
    key: Hashable
    """Two counters with equal keys give equal counts for every message."""
    _user: int
    """What a user or system message of plain text costs beyond the text."""
    _assistant: int
    """The same for the assistant."""
    default_effort: str | None = None
    """How hard the model reasons unless told otherwise; `None` if that is not known."""

    def __init__(self, spec: ModelSpec, body: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self.spec = spec
        self.body = body
        self.tokenizer = tokenizer
        self.text = tokenizer.count
        """Gives the tokens of a bare text."""
        self._offer = offer = Offer.of(body)
        self._instructions = split_content(body.get("instructions") or body.get("system"))[0]
        self.max_output: int | None = max_output(body)
        """The limit on the reply that is set on the model or the call."""
        self.has_tools: bool = bool(body.get("tools") or body.get("functions"))
        self.server_side_history: bool = any(map(body.get, _SERVER_HISTORY))
        """Whether the provider holds the history, so that the request does not show it."""
        self.cache_ttl: str = first_text(as_mapping(body.get("prompt_cache_options")), "ttl") or ""
        """How long OpenAI is asked to keep what it caches, if the call says."""
        prompt = compact([offer.functions, offer.other_tools, offer.schema, self._instructions])
        self.settings_digest: str = hashlib.sha256(prompt.encode(errors="replace")).hexdigest()[:16]
        """A hash of the tools, the schema and the instructions, the same in every process."""
        self._last_overhead: tuple[int, Size] | None = None
        """A hash of the last system prompt that was seen, and the overhead that goes with it."""

    @abstractmethod
    def _overhead(self, system: str | None) -> Size:
        """All but the messages, given the text of the leading system message if there is one."""

    @abstractmethod
    def _count_round(
        self, messages: Sequence[BaseMessage], names: dict[Any, str], earlier: bool
    ) -> Size:
        """The size of a message that is more than plain text and the results after it.

        `names` has the function of each call so far, by its id. The answer is cached by content.
        """

    @abstractmethod
    def _count_items(self, items: Sequence[Item]) -> Size:
        """The total for messages that are already in an API's own form."""

    @abstractmethod
    def reply(self, message: BaseMessage) -> int:
        """The billed completion tokens of a reply to this request, hidden reasoning aside."""

    @cached_property
    def reasons(self) -> bool:
        """Whether the bill may include reasoning that the reply does not show."""
        effort = as_mapping(self.body.get("reasoning")).get("effort")
        effort = effort or self.body.get("reasoning_effort") or self.default_effort
        thinking = self.body.get("thinking")
        thinks = isinstance(thinking, Mapping) and thinking.get("type") != "disabled"
        return thinks or effort not in (None, "none")

    def total(self, messages: Sequence[BaseMessage]) -> int:
        """The tokens of the whole request that has these messages."""
        compacts = self.spec.family == "claude" or self.spec.client == "openai-responses"
        if compacts and (at := last_compaction(messages)):
            # The provider drops the history before its own summary.
            messages = [*messages[: min(at, leading_system(messages))], *messages[at:]]
        turn = last_question(messages) or 0
        if turn + 1 < len(messages) and role(messages[turn + 1]) == "tool":
            turn = 0  # The question came between a call and its result, which are counted together.
        history = self.size(messages[:turn], earlier=True) + self.size(messages[turn:])
        return (self.overhead_size(messages[0] if messages else None) + history).tokens

    def overhead_size(self, first: BaseMessage | None) -> Size:
        """All but the messages. It takes the first, as tools can merge into a system message."""
        system = first.content if first is not None and role(first) == "system" else None
        key = hash(repr(system) if isinstance(system, list) else (system,))
        if (last := self._last_overhead) is None or last[0] != key:
            last = self._last_overhead = key, self._overhead_after(system)
        return last[1]

    def items(self, items: Sequence[Item]) -> Size:
        """The whole of a request whose messages are already in the API's own form."""
        leads = items and items[0].get("role") in ("system", "developer")
        system = items[0].get("content") if leads else None
        blocks = ([item, *split_content(item.get("content"))[1]] for item in items)
        last = max((at for at, b in enumerate(blocks) if any(map(is_compaction, b))), default=0)
        kept = [*items[:1], *items[last:]] if leads and last else items[last:]
        return self._overhead_after(system) + self._count_items(kept)

    def size(self, messages: Sequence[BaseMessage], *, earlier: bool = False) -> Size:
        """The size of some messages of a request.

        Args:
            messages: A slice of the request that keeps calls with their results.
            earlier: Whether they come before the current turn, where some models drop thinking.
        """
        # This runs over the whole window on every turn, so plain text makes no further calls.
        known, count = self.tokenizer.texts.get, self.tokenizer.count
        plain = 0
        rounds: list[list[BaseMessage]] = []
        in_round = False
        for message in messages:
            # Pydantic's attribute hook makes `message.content` twice as slow as this.
            kind, fields = type(message), message.__dict__
            text, extra = fields["content"], fields["additional_kwargs"]
            if type(text) is list and len(text) == 1 and type(block := text[0]) is dict:
                text = block.get("text") if block.get("type") == "text" else None
            if kind is AIMessage:
                calls = fields["tool_calls"] or fields["invalid_tool_calls"]
                is_plain = not calls and (not extra or extra == _NO_REFUSAL)
            else:
                is_plain = kind in (HumanMessage, SystemMessage) and not extra
            if is_plain and type(text) is str and fields["name"] is None:
                plain += self._assistant if kind is AIMessage else self._user
                plain += known(hash(text) + len(text)) or count(text)
                in_round = False
            elif in_round and holds_results(message):
                rounds[-1].append(message)
            else:
                rounds.append([message])
                in_round = True
        names: dict[Any, str] = {}
        return sum([self._cached_round(group, names, earlier) for group in rounds], Size(plain))

    def _cached_round(self, group: list[BaseMessage], names: dict[Any, str], earlier: bool) -> Size:
        """The size of a message and its results. `names` gathers each call's function, by id."""
        if isinstance(first := group[0], AIMessage):
            for call in (*first.tool_calls, *first.invalid_tool_calls):
                names[call["id"]] = call["name"] or ""
        # A result is billed with its function's name, and its call may be in an earlier round.
        called = [names.get(vars(message).get("tool_call_id")) for message in group]
        key = hash((self.key, earlier, *called, *map(message_key, group)))
        if (size := self.tokenizer.rounds.get(key)) is None:
            size = self._count_round(without_program_calls(group), names, earlier)
            remember(self.tokenizer.rounds, key, size)
        return size

    def _overhead_after(self, system: Any) -> Size:
        if self._instructions:
            return self._overhead(self._instructions) + self._user + self.text(self._instructions)
        return self._overhead(None if system is None else split_content(system)[0])
