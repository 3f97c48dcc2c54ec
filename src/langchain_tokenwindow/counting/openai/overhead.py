"""The tokens of everything in a request but its messages."""

from collections.abc import Mapping
from typing import Any

from langchain_tokenwindow.counting.offer import Offer
from langchain_tokenwindow.counting.openai.declarations import tools_text
from langchain_tokenwindow.counting.openai.rules import Rules
from langchain_tokenwindow.counting.schemas import format_text
from langchain_tokenwindow.counting.size import Size
from langchain_tokenwindow.counting.tokenizer import Tokenizer


class Overhead:
    """Reply priming, tools, tool choice and response format."""

    def __init__(self, offer: Offer, rules: Rules, tokenizer: Tokenizer, responses: bool) -> None:
        self._rules = rules
        self._count = count = tokenizer.count
        functions, schema, choice = offer.functions, offer.schema, offer.choice

        self.has_tools = bool(functions or offer.other_tools)
        self.forced = _forced(choice, functions, responses)
        """The function that the model must call."""
        self.label = count(str(schema.get("name"))) + 2 if schema else 0
        """What naming the response format costs at the head of an assistant's message."""

        blocks = []
        self._fixed = offer.unseen(count) + rules.priming
        if functions:
            blocks.append(tools_text(functions, rules.dialect))
            self._fixed += rules.tools
            if offer.serial:
                self._fixed += rules.serial_tools
            if rules.named_choice is not None and self.forced:
                self._fixed += count(f" to=functions.{self.forced}") + rules.named_choice
            elif rules.named_choice is not None and choice == "none":
                self._fixed += 1
            elif choice == "required":
                self._fixed += rules.required_choice
        if schema:
            blocks.append(format_text(schema))
            self._fixed += rules.schema
            if rules.preamble == "merged" and not functions:
                self._fixed += self.label

        if rules.preamble == "merged":
            blocks = ["\n\n".join(blocks)] if blocks else []
        self._fixed += sum(map(count, blocks))
        self._joins = bool(blocks if rules.preamble == "merged" else functions)
        self.exact = self._fixed.exact

    def size(self, system: str | None) -> Size:
        """The size, given the text of the request's leading system message if it has one."""
        rules = self._rules
        fixed = self._fixed
        if not self._joins or rules.preamble == "apart":
            return fixed
        if system is None:
            return fixed + (rules.message if rules.preamble == "merged" else 0)
        # The blank line may merge with the end of the text, and only with the end.
        end = system[-256:]
        kept = end.rstrip(" ") if rules.trims_system else end
        joint = self._count(f"{kept}\n\n") - self._count(end)
        return fixed + (joint - 1 if rules.preamble == "beside" else joint)


def _forced(choice: Any, functions: list[Mapping[str, Any]], responses: bool) -> str | None:
    if isinstance(choice, Mapping):
        name: str | None = choice.get("function", choice).get("name")
        return name
    if responses and choice == "required" and len(functions) == 1:
        return functions[0].get("name")
    return None
