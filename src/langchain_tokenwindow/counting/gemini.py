"""Counting for Gemini, on Google's own API and on Vertex AI."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from langchain_tokenwindow.counting import scaling
from langchain_tokenwindow.counting.chat_templates import Template
from langchain_tokenwindow.counting.content import Item
from langchain_tokenwindow.counting.reasoning import Reasoning
from langchain_tokenwindow.counting.schemas import (
    Schema,
    can_inline,
    check_depth,
    compact,
    follow,
)
from langchain_tokenwindow.counting.template import TemplateCounter, declaration
from langchain_tokenwindow.models.spec import ModelSpec
from langchain_tokenwindow.transcript.blocks import parsed_json

_BARE = Template(
    text=scaling.GEMMA,
    priming=0,
    message=0,
    tools=0,
    tool=3,
    schema=None,
    call=-2,
    result=0,
    keeps_reasoning=False,
)
"""Vertex AI and Gemini 2.0 bill the words of a request, and none of the markup around them."""
_GEMINI_2_5 = replace(_BARE, message=1, tool=17, value=11, call=13)
_GEMINI_3 = replace(_GEMINI_2_5, value=14)
_NEWEST = replace(_GEMINI_3, keeps_reasoning=True)
_ROWS = {
    r"gemini-(1\b|pro$)": replace(_BARE, tool=10, value=11),
    r"gemini-2\.0": replace(_BARE, schema=0),
    r"gemini-2": _GEMINI_2_5,
    r"gemini-3(-|\.[0-4])": _GEMINI_3,
}
_EMPTY_SIGNATURE, _SIGNATURE_CHARACTERS = 80, 4.8
"""A signature's length with no thinking in it, and the characters that each token adds."""
_UNBILLED_KEYS = ("type", "$defs", "definitions", "$schema", "additionalProperties", "required")


class GeminiCounter(TemplateCounter):
    """Estimates Gemini's bill, from o200k unless a tokenizer such as Gemma's is given."""

    def _known_template(self, spec: ModelSpec, body: Mapping[str, Any]) -> Template:
        name = (spec.name or "").lower()
        rows = (row for pattern, row in _ROWS.items() if re.search(pattern, name))
        template = next(rows, _NEWEST)
        bare = replace(_BARE, schema=template.schema, keeps_reasoning=template.keeps_reasoning)
        return bare if body.get("vertexai") else template

    def _definition(self, function: Schema) -> int:
        declared = declaration(function)
        root = declared.pop("parameters", {})
        words = sum(self.text(str(value)) for value in declared.values())
        return words + self._parameters(root, root if can_inline(root) else {}, (), 0)

    def _parameters(self, node: Any, root: Schema, opened: tuple[str, ...], depth: int) -> int:
        """A schema's names, descriptions and values, with each reference written out."""
        check_depth(depth)
        if not isinstance(node, Mapping):
            return 0
        tokens = 0
        children: list[Any] = []
        for key, value in node.items():
            if key == "$ref" and value not in opened and (target := follow(root, str(value))):
                tokens += self._parameters(target, root, (*opened, value), depth)
            elif key == "properties" and isinstance(value, Mapping):
                tokens += sum(self.text(str(name)) for name in value)
                children += value.values()
            elif key in ("items", "anyOf", "oneOf", "allOf", "prefixItems"):
                children += value if isinstance(value, list) else [value]
            elif key == "$defs" and not root:
                tokens += self.text(compact(value))
            elif key not in _UNBILLED_KEYS and value is not None:
                values = value if isinstance(value, list) else [value]
                tokens += sum(self.text(str(one)) + (key != "description") for one in values)
        inner = sum(self._parameters(child, root, opened, depth + 1) for child in children)
        return tokens + inner + self._template.value * len(children)

    def _schema(self, schema: Schema) -> int:
        # Gemini 2.0 bills a schema in Google's own form, whose types are in capitals, and not one
        # in JSON Schema.
        return sum(map(self.text, _words(schema))) if str(schema.get("type")).isupper() else 0

    def _call(self, name: str, arguments: Any) -> int:
        # The function is named again in its result.
        return 2 * self.text(name) + self.text(compact(arguments))

    def _result(self, text: str) -> int:
        # The client sends JSON as data, and wraps anything else in an object.
        value = parsed_json(text)
        if isinstance(value, dict):
            return self.text(compact(value))
        return self.text(text) + 4

    def _reasoning(self, reasoning: Reasoning, item: Item, earlier: bool) -> int:
        summary = self.text(reasoning.text)
        signed = sum(map(len, (item.get("call_signatures") or {}).values()))
        if not signed or (earlier and not self._template.keeps_reasoning):
            return summary
        # A call's signature costs the thinking that it holds. Gemini 2.5 and Vertex AI often
        # leave that out of the bill, but nothing in the request tells when.
        guessed = max(0, round((signed - _EMPTY_SIGNATURE) / _SIGNATURE_CHARACTERS))
        return summary + int(item.get("reasoning_tokens") or guessed)


def _words(node: Any) -> Iterator[str]:
    """The names of a schema's properties and all of its texts, without its keywords."""
    if isinstance(node, str):
        yield node
    elif isinstance(node, Mapping):
        names = node["properties"] if isinstance(node.get("properties"), Mapping) else ()
        yield from _words([*names, *node.values()])
    elif isinstance(node, list):
        for inner in node:
            yield from _words(inner)
