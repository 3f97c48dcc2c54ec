"""What each generation of models adds around the text, measured on recorded bills."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Dialect = Literal["early", "namespace", "harmony", "json"]
"""How tool definitions are written into the prompt."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The overheads of one generation on one API, in tokens."""

    message: int = 4
    assistant: int = 0
    """Extra for an assistant's text message."""
    name_replaces_role: bool = False
    priming: int = 3
    """Opens the reply."""
    default_system: int = 0
    """The system prompt that a chat template supplies when the request has none."""

    dialect: Dialect = "namespace"
    preamble: Literal["merged", "beside", "apart"] = "merged"
    """Whether definitions join a leading system message, only follow its text, or ignore it."""
    tools: int = 0
    serial_tools: int = 0
    """Extra when parallel calls are switched off."""
    named_choice: int | None = None
    """Extra for forcing a function, beyond its name; `None` where `tool_choice` is free."""
    schema: int = 0

    call: int = 4
    result: int = 6
    stored_call: int = 0
    """Extra for a lone call that carries the id under which the server stored it."""
    batch_call: int = 10
    batch_result: int | None = None
    """For the results of parallel calls; `None` where they are not billed as one."""

    reply_text: int = 0
    reply_call: int = 4
    reply_batch: int = 10
    reply_offered: int = 0
    """Extra for a text reply when tools were on offer."""
    reply_reasoning: int = 0
    """Extra when a reasoning message came first."""


class Generation(NamedTuple):
    chat: Rules
    responses: Rules


def _both(generation: Generation, **changes: int) -> Generation:
    return Generation(*(replace(rules, **changes) for rules in generation))  # type: ignore[arg-type]


GPT4 = Generation(
    Rules(tools=-1, named_choice=4, batch_result=10, reply_offered=1),
    Rules(
        preamble="apart",
        tools=-3,
        named_choice=4,
        schema=1,
        result=4,
        stored_call=3,
        reply_text=1,
        reply_call=5,
        reply_batch=11,
        reply_offered=1,
    ),
)
JUNE_2023 = GPT4._replace(chat=replace(GPT4.chat, dialect="early", named_choice=1, reply_call=5))
MARCH_2023 = _both(JUNE_2023, message=5, name_replaces_role=True)

O_SERIES = Generation(
    replace(GPT4.chat, priming=2, tools=0, reply_text=10, reply_call=14, reply_batch=20),
    replace(GPT4.responses, priming=2, tools=0, reply_text=6, reply_call=10, reply_batch=16),
)
O4 = Generation(replace(O_SERIES.chat, call=10), replace(O_SERIES.responses, call=8, stored_call=0))

_HARMONY = Rules(assistant=2, priming=2, dialect="harmony", call=7)
GPT5 = Generation(
    replace(
        _HARMONY,
        preamble="beside",
        tools=93,
        schema=4,
        result=9,
        batch_result=16,
        reply_text=3,
        reply_call=7,
        reply_batch=13,
        reply_reasoning=6,
    ),
    replace(
        _HARMONY,
        preamble="apart",
        tools=11,
        serial_tools=78,
        result=7,
        reply_text=4,
        reply_call=8,
        reply_batch=14,
        reply_reasoning=2,
    ),
)
GPT5_4 = GPT5._replace(responses=replace(GPT5.responses, call=10))

# Other providers publish no rules. These cover the chat templates and tool preambles seen so far.
_GENEROUS = Rules(
    message=5,
    priming=8,
    dialect="json",
    preamble="apart",
    tools=200,
    schema=100,
    call=20,
    result=20,
)
OTHER = Generation(_GENEROUS, _GENEROUS)
CLAUDE = _both(OTHER, message=4, priming=4, tools=500, schema=150, call=30, result=25)
