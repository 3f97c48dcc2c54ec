"""The cost of everything in a request but its messages."""

from collections.abc import Mapping
from typing import Any

from langchain_tokenwindow.counting.declarations import tools_text
from langchain_tokenwindow.counting.guess import Guess
from langchain_tokenwindow.counting.rules import Rules
from langchain_tokenwindow.counting.schemas import compact, format_text
from langchain_tokenwindow.counting.tokenizer import Tokenizer

# The server writes its own instructions for these, and adds what they find to the prompt.
_SERVER_TOOL = 4_500
_CLIENT_TOOL = 150
_THINKING = 32
_HIDDEN_CONTEXT = ("previous_response_id", "conversation", "prompt", "web_search_options")


class Frame:
    """Reply priming, tools, tool choice and response format, read from a request body."""

    def __init__(
        self, body: Mapping[str, Any], rules: Rules, tokenizer: Tokenizer, responses: bool
    ) -> None:
        self._rules = rules
        self._count = count = tokenizer.count
        tools = [*(body.get("tools") or ()), *(body.get("functions") or ())]
        functions = [t.get("function", t) for t in tools if _is_function(t)]
        schema = _response_schema(body)
        choice = body.get("tool_choice") or body.get("function_call")

        self.has_tools = bool(tools)
        self.forced = _forced(choice, functions, responses)
        """The function that the model must call."""
        self.label = count(str(schema.get("name"))) + 2 if schema else 0
        """What naming the response format costs at the head of an assistant's message."""

        blocks = []
        self._fixed = rules.priming
        if functions:
            blocks.append(tools_text(functions, rules.dialect))
            self._fixed += Guess(rules.tools) if rules.dialect == "json" else rules.tools
            if body.get("parallel_tool_calls") is False:
                self._fixed += rules.serial_tools
            if rules.named_choice is not None and self.forced:
                self._fixed += count(f" to=functions.{self.forced}") + rules.named_choice
            elif rules.named_choice is not None and choice == "none":
                self._fixed += 1
            elif choice == "required":
                self._fixed += rules.required_choice
        if schema:
            blocks.append(compact(schema) if rules.dialect == "json" else format_text(schema))
            self._fixed += Guess(rules.schema) if rules.dialect == "json" else rules.schema
            if rules.preamble == "merged" and not functions:
                self._fixed += self.label
        for tool in tools:
            if not _is_function(tool):
                hidden = _CLIENT_TOOL if tool["type"] in ("custom", "namespace") else _SERVER_TOOL
                self._fixed += Guess(hidden + count(compact(tool)))
        if any(body.get(key) is not None for key in _HIDDEN_CONTEXT):
            self._fixed += Guess(0)
        thinking = body.get("thinking")
        self.thinks = isinstance(thinking, Mapping) and thinking.get("type") != "disabled"
        if self.thinks:
            self._fixed += Guess(_THINKING)

        if rules.preamble == "merged":
            blocks = ["\n\n".join(blocks)] if blocks else []
        self._fixed += sum(map(count, blocks))
        self._joins = bool(blocks if rules.preamble == "merged" else functions)
        self.exact = not isinstance(self._fixed, Guess)

    def cost(self, system: str | None) -> int:
        """The tokens, given the text of the request's leading system message if it has one."""
        rules = self._rules
        cost = self._fixed + (rules.default_system if system is None else 0)
        if not self._joins or rules.preamble == "apart":
            return cost
        if system is None:
            return cost + (rules.message if rules.preamble == "merged" else 0)
        # The blank line may merge with the end of the text, and only with the end.
        end = system[-256:]
        if rules.preamble == "beside":
            return cost + self._count(f"{end.rstrip()}\n\n") - self._count(end) - 1
        return cost + self._count(f"{end}\n\n") - self._count(end)


def _is_function(tool: Mapping[str, Any]) -> bool:
    return tool.get("type", "function") == "function" or "input_schema" in tool


def _response_schema(body: Mapping[str, Any]) -> Mapping[str, Any] | None:
    text = body.get("text")
    nested = text.get("format") if isinstance(text, Mapping) else None
    anthropic = body.get("output_format") or (body.get("output_config") or {}).get("format")
    spec = body.get("response_format") or nested or anthropic
    if not isinstance(spec, Mapping) or spec.get("type") != "json_schema":
        return None
    schema: Mapping[str, Any] = spec.get("json_schema", spec)
    return schema


def _forced(choice: Any, functions: list[Mapping[str, Any]], responses: bool) -> str | None:
    if isinstance(choice, Mapping):
        name: str | None = choice.get("function", choice).get("name")
        return name
    if responses and choice == "required" and len(functions) == 1:
        return functions[0].get("name")
    return None
