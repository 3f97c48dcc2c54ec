"""The request counter for OpenAI's models."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from langchain_tokenwindow import _compat
from langchain_tokenwindow.counting.content import Item, generic_item, reasoning_tokens
from langchain_tokenwindow.counting.guess import Guess
from langchain_tokenwindow.counting.images import vision_for
from langchain_tokenwindow.counting.openai.items import ItemCounter
from langchain_tokenwindow.counting.openai.overhead import Overhead
from langchain_tokenwindow.counting.openai.reasoning import count_reasoning, keeps_earlier
from langchain_tokenwindow.counting.openai.replies import count_reply
from langchain_tokenwindow.counting.openai.rules import GENERATIONS
from langchain_tokenwindow.counting.request import NO_REFUSAL, RequestCounter
from langchain_tokenwindow.counting.schemas import compact, spaced
from langchain_tokenwindow.counting.tokenizer import Tokenizer, named
from langchain_tokenwindow.models import ModelSpec, catalogue

_GATEWAY_REASONING = ("reasoning_content", "reasoning_details")


class OpenAICounter(RequestCounter):
    """Counts messages as `ChatOpenAI` sends them, by the rules of the model's generation."""

    def __init__(
        self, spec: ModelSpec, body: Mapping[str, Any], tokenizer: Tokenizer | None = None
    ) -> None:
        self._row = catalogue.OPENAI.get(spec.base or "", catalogue.NEWEST)
        generation = GENERATIONS[self._row.rules]
        responses = spec.client == "openai-responses"
        rules = generation.responses if responses else generation.chat
        tokenizer = tokenizer or named(generation.encoding, generation.scale)
        self._offered = offered = Overhead(body, rules, tokenizer, responses)
        assistant = rules.message + rules.assistant + (0 if responses else offered.label)
        image = rules.image_with_tools if offered.has_tools else 0
        stores = body.get("store") is not False
        self._items = ItemCounter(
            rules, tokenizer, vision_for(spec), responses, assistant, image, stores
        )
        self._keeps_reasoning = keeps_earlier(body, generation.keeps_reasoning)
        # Azure bills the token that ends a reply. No model before gpt-4o was seen to pay it.
        self._bills_end = spec.azure and generation.encoding == "o200k_base"
        super().__init__(
            spec,
            body,
            tokenizer,
            user=rules.message,
            assistant=assistant,
            exact=spec.exact and offered.exact,
            rules=(image, stores, self._keeps_reasoning),
        )

    @property
    def default_effort(self) -> str | None:
        return self._row.effort

    def reply(self, message: BaseMessage) -> int:
        return count_reply(
            message, self._items, self._offered, azure=self._bills_end, reasoned=self.reasons
        )

    def _overhead(self, system: str | None) -> int:
        return self._offered.tokens(system)

    def _count_items(self, items: Sequence[Item]) -> int:
        turn = max((at for at, item in enumerate(items) if item.get("role") == "user"), default=0)
        billed = items if self._keeps_reasoning else items[turn:]
        reasoning = count_reasoning([item for item in billed if _is_reasoning(item)])
        others = [item for item in items if not _is_reasoning(item)]
        return reasoning + sum(self._items.count(others, {}))

    def _count_round(
        self, messages: Sequence[BaseMessage], names: dict[Any, str], earlier: bool
    ) -> Sequence[int]:
        if len(messages) > 1 and (plain := self._count_plain_round(messages[0], messages[1:])):
            return plain
        try:
            converted, base = [self._wire_items(message) for message in messages], 0
        except (_compat.UpstreamError, ValueError, KeyError, Warning):
            # It is for the model to refuse what it cannot send. The count becomes an estimate.
            converted, base = [[generic_item(message)] for message in messages], Guess(0)
        shown = [[item for item in items if not _is_reasoning(item)] for items in converted]
        each = iter(self._items.count([item for items in shown for item in items], names))
        counts = [sum((next(each) for _ in items), base) for items in shown]
        if self._keeps_reasoning or not earlier:
            counts[0] += self._count_reasoning(messages[0], converted[0])
        return counts

    def _count_reasoning(self, message: BaseMessage, items: Sequence[Item]) -> int:
        reasoning = [item for item in items if _is_reasoning(item)]
        extra = message.additional_kwargs
        # `ChatOpenAI` drops these, but a gateway's own client, such as OpenRouter's, sends them.
        if self.spec.client == "other" and any(map(extra.get, _GATEWAY_REASONING)):
            reasoning.append({})
        if not reasoning:
            return 0
        output = (getattr(message, "usage_metadata", None) or {}).get("output_tokens", 0)
        return count_reasoning(reasoning, reasoning_tokens(message), output - self.reply(message))

    def _wire_items(self, message: BaseMessage) -> Sequence[Item]:
        if self._items.responses:
            return _compat.responses_items(message, self.body.get("store"))
        return [_compat.chat_completions_message(message)]

    def _count_plain_round(self, asking: BaseMessage, answers: Sequence[Any]) -> Sequence[int]:
        """Calls and their results, all text; else empty. Most of an agent's history is this."""
        if type(asking) is not AIMessage or type(text := asking.content) is not str:
            return ()
        extra = asking.additional_kwargs
        if asking.name or asking.invalid_tool_calls or (extra and extra != NO_REFUSAL):
            return ()
        items, calls = self._items, asking.tool_calls
        results = [a.content for a in answers if type(a.content) is str and not a.additional_kwargs]
        if not len(calls) == len(answers) == len(results):
            return ()
        said = items.assistant + self.text(text) if text else 0
        if len(calls) == 1 and calls[0]["id"] and calls[0]["id"] == answers[0].tool_call_id:
            name = calls[0]["name"]
            arguments = (spaced if items.responses else compact)(calls[0]["args"])
            return said + items.call(name, arguments), items.result(name, results[0])
        if len(calls) > 1 and items.rules.batch_result is not None:
            batch = items.batch((call["name"], call["args"]) for call in calls)
            return said + batch + (items.rules.batch_call or 0), *items.batch_results(results)
        return ()


def _is_reasoning(item: Item) -> bool:
    return item.get("type") == "reasoning"
