"""Counting for one request's settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_tokenwindow.counting.costs import Costs
from langchain_tokenwindow.counting.frame import Frame
from langchain_tokenwindow.counting.identity import Identity
from langchain_tokenwindow.counting.models import Limits
from langchain_tokenwindow.counting.replies import reply_cost
from langchain_tokenwindow.counting.settings import max_output
from langchain_tokenwindow.counting.tariff import Item, Tariff, split_content
from langchain_tokenwindow.transcript.messages import role


class Meter:
    """Counts in raw tokens, which add up: `frame(messages[0]) + sum(costs(messages))`.

    `billed` turns a raw total into the expected bill. The two differ only for an estimate.
    """

    def __init__(
        self,
        identity: Identity,
        body: Mapping[str, Any],
        *,
        responses: bool,
        openai: bool = True,
        azure: bool = False,
        default_limits: Limits | None = None,
    ) -> None:
        model, tokenizer = identity.model, identity.tokenizer
        rules = model.generation.responses if responses else model.generation.chat
        self._estimate = identity.estimate
        self._azure = azure and model.encoding == "o200k_base"  # No older model was seen to pay.
        self._frame = frame = Frame(body, rules, tokenizer, responses)
        assistant = rules.message + rules.assistant + (0 if responses else frame.label)
        image = rules.image_with_tools if frame.has_tools else 0
        self._tariff = Tariff(rules, tokenizer, model.vision, responses, assistant, image)
        self._costs = Costs(self._tariff, openai=openai, store=body.get("store"))
        self._instructions = None
        if given := body.get("instructions") or body.get("system"):
            self._instructions = split_content(given)[0]

        self.exact: bool = identity.exact and frame.exact
        """Whether the model and the settings can be counted exactly."""
        self.limits: Limits = model.limits if any(model.limits) else default_limits or Limits()
        if isinstance(window := body.get("num_ctx"), int):
            self.limits = Limits(window)
        self.max_output: int | None = max_output(body)
        """The output limit that is set on the model or the call."""
        self.has_tools: bool = frame.has_tools
        self.server_side_history: bool = any(
            map(body.get, ("use_previous_response_id", "previous_response_id", "conversation"))
        )
        reasoning = body.get("reasoning")
        effort = reasoning.get("effort") if isinstance(reasoning, Mapping) else None
        effort = effort or body.get("reasoning_effort") or model.effort
        self.reasons: bool = effort not in (None, "none") or frame.thinks
        """Whether the bill may include reasoning that the reply does not show."""

    def frame(self, first: BaseMessage | None) -> int:
        """All but the messages. It takes the first, as tools merge into a system message."""
        leads = first is not None and role(first) == "system"
        return self._frame_after(first.content if first and leads else None)

    def costs(self, messages: Sequence[BaseMessage]) -> list[int]:
        """One cost for each message of a slice that keeps calls with their results."""
        return self._costs(messages)

    def wire(self, items: Sequence[Item]) -> int:
        """The whole of a request whose messages are already in the API's own form."""
        leads = items and items[0].get("role") in ("system", "developer")
        system = items[0].get("content") if leads else None
        return self._frame_after(system) + sum(self._tariff.price(items, {}))

    def _frame_after(self, system: Any) -> int:
        if self._instructions is None:
            return self._frame.cost(None if system is None else split_content(system)[0])
        instructions = self._tariff.rules.message + self.text(self._instructions)
        return self._frame.cost(self._instructions) + instructions

    def text(self, text: str) -> int:
        return self._tariff.tokenizer.count(text)

    def reply(self, message: BaseMessage) -> int:
        """The billed completion tokens of a reply to this request, hidden reasoning aside."""
        raw = reply_cost(
            message, self._tariff, self._frame, azure=self._azure, reasoned=self.reasons
        )
        return self._estimate.scaled(raw)

    def billed(self, raw: int) -> int:
        """The bill to expect for a request with this raw count."""
        return self._estimate.billed(raw)

    def raw(self, billed: int) -> int:
        """The largest raw count that is billed at most this."""
        return self._estimate.raw(billed)

    @staticmethod
    def margin(limit: int, exact: bool) -> int:
        """The tokens to leave free below a model's limit, in case the count is short."""
        return 16 + limit // 100 if exact else 32 + limit // 12
