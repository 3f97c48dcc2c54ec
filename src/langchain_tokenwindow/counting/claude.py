"""Counting for Claude, on Anthropic's API or any other host."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from langchain_tokenwindow.counting import scaling
from langchain_tokenwindow.counting.chat_templates import Template
from langchain_tokenwindow.counting.content import Item, WireCall, calls_in, split_content
from langchain_tokenwindow.counting.own_tokenizer import OwnTokenizer
from langchain_tokenwindow.counting.reasoning import Reasoning
from langchain_tokenwindow.counting.schemas import Schema, spaced
from langchain_tokenwindow.counting.template import TemplateCounter, declaration
from langchain_tokenwindow.counting.tokenizer import Tokenizer
from langchain_tokenwindow.models import names
from langchain_tokenwindow.models.spec import ModelSpec


class _ToolPrompt(NamedTuple):
    """The instructions that come with tools, by `tool_choice`."""

    auto: int
    forced: int
    serial: tuple[int, int] | None = None
    """The same two with parallel calls turned off, where that is known to change them."""


_CLAUDE_3 = Template(
    text=scaling.CLAUDE_3,
    priming=4,
    message=3,
    system=-3,
    tool=6,
    schema=81,
    calls=8,
    call=17,
    argument=6,
    result=5,
)
_CLAUDE_4_7 = replace(
    _CLAUDE_3, text=scaling.CLAUDE_4_7, priming=9, message=2, system=-1, tool=7, schema=119, call=20
)
_CLAUDE_4_8 = replace(_CLAUDE_4_7, priming=4, system=-2, calls=2, call=5, result=4)

# A model takes the last row that is not newer than it and is for its tier, or for any.
_TEMPLATES = {(0, 0): _CLAUDE_3, (4, 7): _CLAUDE_4_7, (4, 8): _CLAUDE_4_8}
_TOOL_PROMPTS = {
    ((0, 0), ""): _ToolPrompt(264, 357),
    ((3, 0), "sonnet"): _ToolPrompt(159, 235),
    ((3, 0), "opus"): _ToolPrompt(530, 281),
    ((3, 5), "sonnet"): _ToolPrompt(314, 316),
    ((4, 0), ""): _ToolPrompt(314, 316, serial=(314, 275)),
    ((4, 5), ""): _ToolPrompt(497, 590, serial=(290, 592)),
    ((4, 7), ""): _ToolPrompt(676, 804),
    ((4, 8), ""): _ToolPrompt(356, 477),
    ((4, 8), "opus"): _ToolPrompt(290, 410),
}
_JUNE_2024_SONNET = _ToolPrompt(294, 278)
_NEWEST = names.Claude("", (99, 0))

_THINKING_PROMPT = 29
_TOOL_NAME = 6
"""About what the name of a forced tool adds to the instructions."""
_PARALLEL_CALLS = 36
_THINKING_BLOCK = 6
_EMPTY_SIGNATURE, _SIGNATURE_CHARACTERS = 290, 5
"""A signature's length with no thinking in it, and the characters that each token adds."""


class ClaudeCounter(TemplateCounter):
    """Estimates Claude's bill: closely with the `claude` extra, and from o200k without it."""

    def _known_template(self, spec: ModelSpec, body: Mapping[str, Any]) -> Template:
        claude = names.claude(spec.name) or _NEWEST
        template = _TEMPLATES[max(since for since in _TEMPLATES if since <= claude.version)]
        return replace(
            template,
            priming=template.priming + (_THINKING_PROMPT if _has_thinking_budget(body) else 0),
            keeps_reasoning=spec.keeps_earlier_thinking or claude is _NEWEST,
        )

    def _known_tokenizer(self) -> Tokenizer:
        version = "3.0" if self._template.text is scaling.CLAUDE_3 else "4.8"
        return _ctok(version) or super()._known_tokenizer()

    def _tool_prompt(self) -> int:
        name, choice = self.spec.name or "", self._offer.choice
        claude = names.claude(name) or _NEWEST
        rows = (k for k in _TOOL_PROMPTS if k[0] <= claude.version and k[1] in ("", claude.tier))
        prompt = _JUNE_2024_SONNET if "20240620" in name else _TOOL_PROMPTS[max(rows)]
        options = choice if isinstance(choice, Mapping) else {"type": choice or "auto"}
        # Bedrock's kind of choice is its only key.
        forced = (options.get("type") or next(iter(options), "auto")) not in ("auto", "none")
        serial = options.get("disable_parallel_tool_use") or self._offer.serial
        named = forced and options.get("type") not in ("any", "required") and "any" not in options
        tokens = (prompt.serial if serial and prompt.serial else prompt[:2])[forced]
        return tokens + (_TOOL_NAME if named else 0)

    def _definition(self, function: Schema) -> int:
        return self.text(json.dumps(dict(sorted(declaration(function).items())), default=str))

    def _schema(self, schema: Schema) -> int:
        return self.text(json.dumps(schema, indent=2, default=str))

    def _call(self, name: str, arguments: Any) -> int:
        lines = "".join(
            f'<parameter name="{key}">{v if isinstance(v, str) else spaced(v)}</parameter>\n'
            for key, v in (arguments if isinstance(arguments, dict) else {"": arguments}).items()
        )
        return self.text(f'<invoke name="{name}">\n{lines}</invoke>\n')

    def _calls(self, calls: Sequence[WireCall]) -> int:
        return super()._calls(calls) + (_PARALLEL_CALLS if len(calls) > 1 else 0)

    def _reasoning(self, reasoning: Reasoning, item: Item, earlier: bool) -> int:
        if not any(reasoning) or (earlier and not self._template.keeps_reasoning):
            return 0
        if reported := item.get("reasoning_tokens"):
            return int(reported) + _THINKING_BLOCK
        # The text may be a summary, and it is the whole thinking that is billed.
        if output := item.get("output_tokens"):
            answer = self.text(split_content(item.get("content"))[0]) + self._calls(calls_in(item))
            whole = int(output) - answer
        else:
            whole = (reasoning.signed - _EMPTY_SIGNATURE) // _SIGNATURE_CHARACTERS
        return max(whole, self.text(reasoning.text)) + _THINKING_BLOCK


def _has_thinking_budget(body: Mapping[str, Any]) -> bool:
    """Adaptive thinking adds no instructions; thinking with a budget does."""
    holders = (body, body.get("additional_model_request_fields") or {})
    settings = (h.get(key) for h in holders for key in ("thinking", "reasoning_config"))
    return any(isinstance(s, Mapping) and s.get("type") == "enabled" for s in settings)


@cache
def _ctok(version: str) -> Tokenizer | None:
    """The `claude` extra's reconstruction of a vocabulary, or `None` if it is not installed."""
    return OwnTokenizer(partial(_count_with_ctok, version)) if find_spec("ctok") else None


def _count_with_ctok(version: str, text: str) -> int:
    count = import_module("ctok").token_count
    # It counts a whole request, of which one letter is one token.
    return int(count(text, version) - count("a", version) + 1) if text else 0
