"""Measuring a live model's overheads."""

import math
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage

from langchain_tokenwindow.counting.chat_templates import Template
from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.models.chains import chat_model
from langchain_tokenwindow.models.settings import OUTPUT_LIMITS

_WORD = "Hello"
_SAMPLE = (
    "Please reply with one word. The quarterly figures, released on 14 March 2031, showed "
    'revenue of $48,215.70 (up 3.9%); see {"region": "north-east", "units": [12, 407]}. '
    "Nobody had expected the lighthouse keeper's daughter to win the regatta twice. "
    "Où est la gare, s'il vous plaît ? 東京は今日も晴れです。"
)


def calibrate(model: Any, *, tokenizer: Any = None) -> TokenCounter:
    """Make five tiny calls to a chat model and return a counter with its measured overheads.

    With the model's own `tokenizer` the counter is exact for text; without, it is a closer
    estimate. A model whose rules are known, and borne out by the calls, keeps them.

    Args:
        model: A chat model that reports its usage. Its bindings are not sent.
        tokenizer: The model's own, as for `TokenCounter`.

    Returns:
        A new counter. No other counter is changed.

    Raises:
        TypeError: If `model` is not a chat model.
        ValueError: If its replies report no usage.
    """
    counter = TokenCounter(model, tokenizer=tokenizer)
    chat = chat_model(model)
    if chat is None:
        raise TypeError(f"calibrate() calls the model, so it needs a chat model, not {model!r}.")
    # Without its bindings or its cache, and with little to say unless it has a budget to think.
    thinks = getattr(chat, "thinking", None)
    brief = {key: 16 for key in OUTPUT_LIMITS if key in vars(chat) and not thinks}
    chat = chat.model_copy(update={**brief, "cache": False})

    user, assistant = HumanMessage(_WORD), AIMessage(_WORD)
    probes: list[list[BaseMessage]] = [
        [user],
        [SystemMessage(_WORD), user],
        [user, assistant, user],
        [HumanMessage(_SAMPLE)],
        [SystemMessage(_SAMPLE), user, AIMessage(_SAMPLE), user, assistant, user],
    ]
    bills = [_bill(chat, probe, counter) for probe in probes]

    def borne_out(counter: TokenCounter) -> bool:
        return [counter.for_model(chat)(probe) for probe in probes] == bills

    if counter.exact and borne_out(counter):
        return counter
    alone, with_system, with_turn, with_sample, _ = bills
    unscaled = counter.calibrated(Template())
    word, sample = map(unscaled.count_text, (_WORD, _SAMPLE))
    turn = max(0, with_turn - alone - 2 * word)
    message = turn // 2
    priming = with_system - 2 * (message + word)
    template = Template(
        exact=True,
        message=message,
        assistant=turn % 2,
        priming=priming,
        default_system=alone - word - message - priming,
    )
    if not borne_out(counter.calibrated(template)):
        ratio = (with_sample - alone + word) / sample
        template = replace(template, scale=math.ceil(20 * ratio) / 20, exact=False)
    return counter.calibrated(template)


def _bill(chat: Any, messages: list[BaseMessage], counter: TokenCounter) -> int:
    reply = chat.invoke(messages)
    usage = getattr(reply, "usage_metadata", None)
    if not usage or not usage["input_tokens"]:
        raise ValueError(
            f"{type(chat).__name__} reported no token usage, so there is nothing to calibrate "
            "against. If it streams, set stream_usage=True."
        )
    counter.observe(reply)
    return int(usage["input_tokens"])
