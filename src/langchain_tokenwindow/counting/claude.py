"""Counting for Claude."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langchain_tokenwindow.counting.template import Template, TemplateCounter
from langchain_tokenwindow.counting.tokenizer import Tokenizer
from langchain_tokenwindow.models import ModelSpec, names

_UP_TO_4_6 = Template(message=5, priming=5, tools=625, schema=190, call=38, result=31)
_FROM_4_7 = replace(_UP_TO_4_6, tools=480, schema=240, call=48, result=40, scale=1.6)


class ClaudeCounter(TemplateCounter):
    """An estimate from cl100k, on the high side."""

    def __init__(
        self, spec: ModelSpec, body: Mapping[str, Any], tokenizer: Tokenizer | None = None
    ) -> None:
        claude = names.claude(spec.name)
        older = claude is not None and claude.version < (4, 7)
        super().__init__(spec, body, tokenizer, _UP_TO_4_6 if older else _FROM_4_7)
