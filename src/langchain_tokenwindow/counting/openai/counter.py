"""The request counter for OpenAI's models."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow import _compat
from langchain_tokenwindow.counting.content import (
    Item,
    generic_item,
    reasoning_tokens,
    reply_calls,
    split_content,
)
from langchain_tokenwindow.counting.images import vision_for
from langchain_tokenwindow.counting.openai.items import ItemCounter
from langchain_tokenwindow.counting.openai.overhead import Overhead
from langchain_tokenwindow.counting.openai.reasoning import count_reasoning, keeps_earlier
from langchain_tokenwindow.counting.openai.rules import GENERATIONS
from langchain_tokenwindow.counting.request import RequestCounter
from langchain_tokenwindow.counting.scaling import Scaling, scaled
from langchain_tokenwindow.counting.size import Size
from langchain_tokenwindow.counting.tokenizer import Tokenizer, named
from langchain_tokenwindow.models import catalogue
from langchain_tokenwindow.models.spec import ModelSpec

_GATEWAY_REASONING = ("reasoning_content", "reasoning_details")
_SPACED = re.compile(r'\{"[^"]*": ')
"""Models write compact JSON. Spaces show that the server took a call out of the wrapper."""


class OpenAICounter(RequestCounter):
    """Counts messages as `ChatOpenAI` sends them, by the rules of the model's generation."""

    def __init__(
        self, spec: ModelSpec, body: Mapping[str, Any], tokenizer: Tokenizer | None = None
    ) -> None:
        row = catalogue.OPENAI.get(spec.base or "", catalogue.NEWEST)
        generation = GENERATIONS[row.rules]
        self.default_effort = row.effort
        responses = spec.client == "openai-responses"
        rules = generation.responses if responses else generation.chat
        scale = generation.scale
        tokenizer = tokenizer or (scaled(Scaling(scale)) if scale else named(generation.encoding))
        super().__init__(spec, body, tokenizer)
        self._offered = offered = Overhead(self._offer, rules, tokenizer, responses)
        self._user = rules.message
        self._assistant = rules.message + rules.assistant + (0 if responses else offered.label)
        if not offered.has_tools:
            rules = replace(rules, image_with_tools=0)
        if body.get("store") is False:  # The server then cannot look a call up by its id.
            rules = replace(rules, stored_call=0)
        self._items = ItemCounter(rules, tokenizer, vision_for(spec), responses, self._assistant)
        self._keeps_reasoning = keeps_earlier(body, generation.keeps_reasoning)
        # Azure bills the token that ends a reply, which the rules for Responses already include.
        # No model before gpt-4o was seen to pay it.
        self._bills_end = spec.azure and generation.encoding == "o200k_base" and not responses
        self.exact = spec.exact and offered.exact and tokenizer.exact
        self.key = tokenizer, hash((spec, self._items, self._keeps_reasoning))

    def reply(self, message: BaseMessage) -> int:
        items, offered, count = self._items, self._offered, self.text
        rules = items.rules
        text, blocks = split_content(message.content)
        text += message.additional_kwargs.get("refusal") or ""
        calls = reply_calls(message)
        tokens = count(text) + sum(count(str(block.get("thinking", ""))) for block in blocks)
        metadata = message.response_metadata
        if metadata.get("finish_reason") == "length" or metadata.get("status") == "incomplete":
            return tokens + sum(count(call.arguments) for call in calls)

        # A Responses reply shows by itself whether the model thought first.
        shows = "reasoning" in message.additional_kwargs or any(map(_is_reasoning, blocks))
        reasoned = shows if items.responses else self.reasons
        tokens += rules.reply_reasoning if reasoned else 0
        tokens += self._bills_end
        if not calls:
            labelled = offered.label if rules.dialect == "harmony" or offered.has_tools else 0
            offering = rules.reply_offered if offered.has_tools else 0
            return tokens + rules.reply_text + labelled + offering
        if text:
            tokens += rules.message + rules.assistant
        first = calls[0]
        if len(calls) == 1 and offered.forced and rules.named_choice is not None:
            return tokens + count(first.arguments) + rules.reply_text
        unwraps = not items.responses and rules.dialect in ("namespace", "harmony")
        if len(calls) > 1 or (unwraps and _SPACED.match(first.arguments)):
            return tokens + items.batch(calls) + rules.reply_batch
        return tokens + items.recipient(first.name) + count(first.arguments) + rules.reply_call

    def _overhead(self, system: str | None) -> Size:
        return self._offered.size(system)

    def _count_items(self, items: Sequence[Item]) -> Size:
        turn = max((at for at, item in enumerate(items) if item.get("role") == "user"), default=0)
        billed = items if self._keeps_reasoning else items[turn:]
        reasoning = count_reasoning([item for item in billed if _is_reasoning(item)])
        others = [item for item in items if not _is_reasoning(item)]
        return reasoning + self._items.size(others, {})

    def _count_round(
        self, messages: Sequence[BaseMessage], names: dict[Any, str], earlier: bool
    ) -> Size:
        try:
            converted, exact = [self._wire_items(message) for message in messages], True
        except (_compat.UpstreamError, ValueError, KeyError, Warning):
            # It is for the model to refuse what it cannot send. The count becomes an estimate.
            converted, exact = [[generic_item(message)] for message in messages], False
        shown = [item for items in converted for item in items if not _is_reasoning(item)]
        size = Size(0, exact=exact) + self._items.size(shown, names)
        if self._keeps_reasoning or not earlier:
            size += self._count_reasoning(messages[0], converted[0])
        return size

    def _count_reasoning(self, message: BaseMessage, items: Sequence[Item]) -> Size:
        reasoning = [item for item in items if _is_reasoning(item)]
        extra = message.additional_kwargs
        # `ChatOpenAI` drops these, but a gateway's own client, such as OpenRouter's, sends them.
        if self.spec.client == "other" and any(map(extra.get, _GATEWAY_REASONING)):
            reasoning.append({})
        if not reasoning:
            return Size(0)
        output = (getattr(message, "usage_metadata", None) or {}).get("output_tokens", 0)
        return count_reasoning(reasoning, reasoning_tokens(message), output - self.reply(message))

    def _wire_items(self, message: BaseMessage) -> Sequence[Item]:
        if self._items.responses:
            return _compat.responses_items(message, self.body.get("store"))
        return [_compat.chat_completions_message(message)]


def _is_reasoning(item: Item) -> bool:
    return item.get("type") == "reasoning"
