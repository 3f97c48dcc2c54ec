"""Counting for any model behind a chat template, which adds a fixed cost around each message."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.counting.chat_templates import Measured, Template, template_for
from langchain_tokenwindow.counting.content import (
    Item,
    WireCall,
    calls_in,
    generic_item,
    is_result,
    reply_calls,
    split_content,
)
from langchain_tokenwindow.counting.images import vision_for
from langchain_tokenwindow.counting.media import block_size
from langchain_tokenwindow.counting.reasoning import Reasoning, reasoning_in
from langchain_tokenwindow.counting.request import RequestCounter
from langchain_tokenwindow.counting.scaling import Scaling, scaled
from langchain_tokenwindow.counting.schemas import Schema, compact, spaced
from langchain_tokenwindow.counting.size import Size, estimate, total
from langchain_tokenwindow.counting.tokenizer import Tokenizer
from langchain_tokenwindow.models.spec import ModelSpec
from langchain_tokenwindow.transcript.blocks import is_thinking, parsed_json


class TemplateCounter(RequestCounter):
    """Estimates a request from its text and a `Template`.

    Claude's and Gemini's counters override how a tool, a call or reasoning is written out.

    Args:
        spec: The model.
        body: The request without its messages.
        tokenizer: The model's own; by default an estimate from o200k.
        measured: Overheads for plain text that replace those known for the model's name.
    """

    def __init__(
        self,
        spec: ModelSpec,
        body: Mapping[str, Any],
        tokenizer: Tokenizer | None = None,
        measured: Measured | None = None,
    ) -> None:
        self._template = template = replace(self._known_template(spec, body), **measured or {})
        self._vision = vision_for(spec, body.get("media_resolution"))
        super().__init__(spec, body, tokenizer or self._known_tokenizer())
        offer = self._offer
        self._fixed = offer.unseen(self.text) + template.priming
        if offer.functions:
            tools = sum(max(1, template.tool + self._definition(f)) for f in offer.functions)
            self._fixed += estimate(self._tool_prompt() + tools)
        if offer.schema and template.schema is not None:
            schema = offer.schema.get("schema", offer.schema)
            self._fixed += estimate(template.schema + self._schema(schema))
        self._user = template.message
        self._assistant = template.message + template.assistant
        self.exact = template.exact and self._fixed.exact and self.tokenizer.exact
        self.key = self.tokenizer, hash((spec, template, self._vision))

    def reply(self, message: BaseMessage) -> int:
        text, blocks = split_content(message.content)
        reasoning = reasoning_in(generic_item(message), blocks)
        return self.text(text) + self.text(reasoning.text) + self._calls(reply_calls(message))

    def _known_template(self, spec: ModelSpec, body: Mapping[str, Any]) -> Template:
        """The overheads for this model and these settings."""
        return Template(text=Scaling()) if spec.family == "openai" else template_for(spec.name)

    def _known_tokenizer(self) -> Tokenizer:
        """What counts a text when the user gave no tokenizer."""
        template = self._template
        return scaled(Scaling(*(weight * template.scale for weight in template.text)))

    def _tool_prompt(self) -> int:
        """The instructions on how to call tools."""
        return self._template.tools

    def _definition(self, function: Schema) -> int:
        """One tool's definition."""
        return self.text(spaced({"type": "function", "function": declaration(function)}))

    def _schema(self, schema: Schema) -> int:
        """A response schema."""
        return self.text(spaced(schema))

    def _call(self, name: str, arguments: Any) -> int:
        """The name and the arguments of one call."""
        return self.text(name) + self.text(spaced(arguments))

    def _calls(self, calls: Sequence[WireCall]) -> int:
        """All the calls of one message, with their markup."""
        template = self._template
        tokens = template.calls if calls else 0
        for call in calls:
            arguments = parsed_json(call.arguments)
            tokens += template.call + self._call(call.name, arguments)
            tokens += template.argument * len(arguments) if isinstance(arguments, dict) else 0
        return tokens

    def _result(self, text: str) -> int:
        """The text that a tool returned."""
        return self.text(text)

    def _reasoning(self, reasoning: Reasoning, item: Item, earlier: bool) -> int:
        """The reasoning that an assistant's message sends back."""
        return 0 if earlier and not self._template.keeps_reasoning else self.text(reasoning.text)

    def _overhead(self, system: str | None) -> Size:
        template = self._template
        return self._fixed + (template.default_system if system is None else template.system)

    def _count_round(
        self, messages: Sequence[BaseMessage], names: dict[Any, str], earlier: bool
    ) -> Size:
        return total(self._count_item(generic_item(message), earlier) for message in messages)

    def _count_items(self, items: Sequence[Item]) -> Size:
        turn = max((i for i, item in enumerate(items) if _is_question(item)), default=0)
        return total(self._count_item(item, i < turn) for i, item in enumerate(items))

    def _count_item(self, item: Item, earlier: bool) -> Size:
        template = self._template
        content = item.get("content", item.get("output"))
        if is_result(item):
            return self._count_result(content) + template.message
        text, blocks = split_content(content)
        size = Size(template.message + self.text(text) + self.text(item.get("name") or ""))
        if item.get("role") == "assistant":
            size += template.assistant
            if thought := self._reasoning(reasoning_in(item, blocks), item, earlier):
                size += estimate(thought)
        if calls := calls_in(item):
            size += estimate(self._calls(calls))
        return size + total(map(self._block, blocks))

    def _count_result(self, content: Any) -> Size:
        text, blocks = split_content(content)
        # Bedrock keeps a result that is JSON as data.
        text += "".join(compact(block["json"]) for block in blocks if "json" in block)
        others = total(self._block(block) for block in blocks if "json" not in block)
        return estimate(self._template.result + self._result(text)) + others

    def _block(self, block: Item) -> Size:
        if block.get("type") == "tool_result":
            return self._count_result(block.get("content"))
        return Size(0) if is_thinking(block) else block_size(block, self._vision, self.text)


def declaration(function: Schema) -> dict[str, Any]:
    """Return the part of a tool that reaches the prompt: its name, description and parameters."""
    parameters = function.get("parameters", function.get("input_schema"))
    parts = {"name": function.get("name"), "description": function.get("description")}
    return {key: value for key, value in {**parts, "parameters": parameters}.items() if value}


def _is_question(item: Item) -> bool:
    blocks = split_content(item.get("content"))[1]
    return item.get("role") == "user" and all(b.get("type") != "tool_result" for b in blocks)
