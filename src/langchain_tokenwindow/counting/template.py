"""Counting for any model behind a chat template, which adds a fixed cost around each message."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.counting.content import (
    Item,
    calls_in,
    generic_item,
    is_result,
    reply_calls,
    split_content,
)
from langchain_tokenwindow.counting.guess import Guess
from langchain_tokenwindow.counting.images import vision_for
from langchain_tokenwindow.counting.media import image_cost, is_image, opaque_cost
from langchain_tokenwindow.counting.offer import Offer
from langchain_tokenwindow.counting.request import RequestCounter
from langchain_tokenwindow.counting.schemas import compact, spaced
from langchain_tokenwindow.counting.tokenizer import Tokenizer, named
from langchain_tokenwindow.models import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Template:
    """What a chat template adds, in tokens. The defaults cover the templates seen so far."""

    message: int = 6
    assistant: int = 0
    """Extra for an assistant's message."""
    priming: int = 10
    """Opens the reply."""
    default_system: int = 0
    """The system prompt that the template supplies when the request has none."""
    tools: int = 250
    schema: int = 125
    call: int = 25
    result: int = 25
    scale: float = 1.25
    """Billed tokens for each one of cl100k, where the model's own tokenizer is not given."""
    exact: bool = False
    """Whether these figures reproduced the model's bills for plain text."""


class TemplateCounter(RequestCounter):
    """An estimate from the text and a `Template`."""

    def __init__(
        self,
        spec: ModelSpec,
        body: Mapping[str, Any],
        tokenizer: Tokenizer | None = None,
        template: Template | None = None,
    ) -> None:
        self._template = template = template or Template()
        # cl100k is the dearer vocabulary outside English, which is the safe side for a stranger.
        tokenizer = tokenizer or named("cl100k_base", template.scale)
        self._vision = vision_for(spec)
        offer = Offer.of(body)
        self._fixed = template.priming + offer.unseen(tokenizer.count)
        if offer.functions:
            self._fixed += Guess(template.tools + tokenizer.count(spaced(offer.functions)), 0)
        if offer.schema:
            self._fixed += Guess(template.schema + tokenizer.count(compact(offer.schema)), 0)
        if offer.thinks:
            self._fixed += Guess(40, 0)
        super().__init__(
            spec,
            body,
            tokenizer,
            user=template.message,
            assistant=template.message + template.assistant,
            exact=template.exact and not isinstance(self._fixed, Guess),
            rules=template,
        )

    def reply(self, message: BaseMessage) -> int:
        text, blocks = split_content(message.content)
        thinking = sum(self.text(str(block.get("thinking", ""))) for block in blocks)
        calls = sum(self.text(c.name) + self.text(c.arguments) + 8 for c in reply_calls(message))
        return self.text(text) + thinking + calls

    def _overhead(self, system: str | None) -> int:
        return self._fixed + (self._template.default_system if system is None else 0)

    def _count_round(
        self, messages: Sequence[BaseMessage], names: dict[Any, str], earlier: bool
    ) -> Sequence[int]:
        return [self._count_item(generic_item(message)) for message in messages]

    def _count_items(self, items: Sequence[Item]) -> int:
        return sum(map(self._count_item, items))

    def _count_item(self, item: Item) -> int:
        template = self._template
        text, blocks = split_content(item.get("content", item.get("output")))
        tokens = self.text(text) + self.text(item.get("name") or "") + template.message
        tokens += self.text(item.get("reasoning_content") or "")
        tokens += template.assistant if item.get("role") == "assistant" else 0
        tokens += Guess(template.result, 0) if is_result(item) else 0
        for call in calls_in(item):
            tokens += Guess(template.call + self.text(call.name) + self.text(call.arguments), 0)
        return tokens + sum(
            image_cost(block, self._vision)
            if is_image(block)
            else opaque_cost(block, self._vision, self.text)
            for block in blocks
        )
