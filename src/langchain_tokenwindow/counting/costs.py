"""The cost of each LangChain message. This runs over the whole window on every turn."""

from collections.abc import Hashable, Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from langchain_tokenwindow.counting import wire
from langchain_tokenwindow.counting.memo import outline, snapshot
from langchain_tokenwindow.counting.schemas import compact, spaced
from langchain_tokenwindow.counting.tariff import Item, Tariff

_NO_REFUSAL = {"refusal": None}
_USUAL: tuple[dict[str, None], ...] = ({}, _NO_REFUSAL)


class Costs:
    """Prices messages through their wire form, and remembers the prices by content."""

    def __init__(self, tariff: Tariff, *, openai: bool, store: bool | None) -> None:
        self._tariff = tariff
        self._openai = openai
        self._store = store
        self._salt = hash((tariff, openai, store))

    def _items(self, message: BaseMessage) -> list[Item]:
        if self._openai:
            return wire.openai_items(message, self._tariff.responses, self._store)
        return wire.generic_items(message)

    def __call__(self, messages: Sequence[BaseMessage]) -> list[int]:
        tariff = self._tariff
        known, count = tariff.tokenizer.texts.get, tariff.tokenizer.count
        user, assistant = tariff.rules.message, tariff.assistant
        costs: list[int] = []
        group: list[BaseMessage] = []
        names: dict[Any, str] = {}
        for message in messages:
            kind = type(message)
            # Pydantic's attribute hook makes `message.content` twice as slow as this.
            fields = message.__dict__
            if group:
                if kind is ToolMessage or isinstance(message, ToolMessage):
                    group.append(message)
                    continue
                costs += self._group(group, names)
                group = []
            text = fields["content"]
            if type(text) is list and len(text) == 1 and type(block := text[0]) is dict:
                text = block.get("text") if block.get("type") == "text" else None
            if type(text) is str and fields["name"] is None:
                extra = fields["additional_kwargs"]
                if kind is AIMessage:
                    if (
                        (not extra or extra == _NO_REFUSAL)
                        and not fields["tool_calls"]
                        and not fields["invalid_tool_calls"]
                    ):
                        costs.append((known(hash(text) + len(text)) or count(text)) + assistant)
                        continue
                elif (kind is HumanMessage or kind is SystemMessage) and not extra:
                    costs.append((known(hash(text) + len(text)) or count(text)) + user)
                    continue
            group.append(message)
        if group:
            costs += self._group(group, names)
        return costs

    def _group(self, group: list[BaseMessage], names: dict[Any, str]) -> tuple[int, ...]:
        """A message and the tool results after it. `names` gathers the calls made so far."""
        parts: list[Hashable] = [self._salt]
        for message in group:
            fields = message.__dict__
            content = fields["content"]
            if type(content) is not str:
                content = _blocks(content)
            extra = fields["additional_kwargs"]
            parts += type(message), content, fields["name"], snapshot(extra) if extra else None
            if "tool_call_id" in fields:
                parts += fields["tool_call_id"], names.get(fields["tool_call_id"])
            elif "tool_calls" in fields:
                for call in fields["tool_calls"]:
                    names[call["id"]] = call["name"]
                    parts += call["id"], call["name"], snapshot(call["args"])
                for call in fields["invalid_tool_calls"]:
                    names[call["id"]] = call["name"]
                    parts += call["id"], call["name"], call["args"]
            else:
                parts.append(fields.get("role"))
        key = hash(tuple(parts))
        memo = self._tariff.tokenizer.groups
        return memo.get(key) or memo.put(key, self._price(group, names))

    def _price(self, group: list[BaseMessage], names: dict[Any, str]) -> tuple[int, ...]:
        if len(group) > 1 and (costs := self._plain_round(group[0], group[1:])):
            return costs
        converted = [self._items(message) for message in group]
        prices = iter(self._tariff.price([item for items in converted for item in items], names))
        return tuple(sum(next(prices) for _ in items) for items in converted)

    def _plain_round(self, asking: BaseMessage, answers: list[Any]) -> tuple[int, ...] | None:
        """Calls and their results, all text. It is most of an agent's history: skip the wire."""
        if type(asking) is not AIMessage or type(text := asking.content) is not str:
            return None
        if asking.name or asking.invalid_tool_calls or asking.additional_kwargs not in _USUAL:
            return None
        tariff, calls = self._tariff, asking.tool_calls
        results = [a.content for a in answers if type(a.content) is str and not a.additional_kwargs]
        if not len(calls) == len(answers) == len(results):
            return None
        said = tariff.assistant + tariff.tokenizer.count(text) if text else 0
        if len(calls) == 1 and calls[0]["id"] and calls[0]["id"] == answers[0].tool_call_id:
            name = calls[0]["name"]
            arguments = (spaced if tariff.responses else compact)(calls[0]["args"])
            return said + tariff.call(name, arguments), tariff.result(name, results[0])
        if len(calls) > 1 and tariff.rules.batch_result is not None:
            batch = tariff.batch((call["name"], call["args"]) for call in calls)
            return said + batch + tariff.rules.batch_call, *tariff.batch_results(results)
        return None


def _blocks(content: Any) -> Hashable:
    """Text is quickest to snapshot; anything else may hold megabytes."""
    for block in content:
        if "text" not in block and "arguments" not in block:
            return tuple(map(outline, content))
    return snapshot(content)
