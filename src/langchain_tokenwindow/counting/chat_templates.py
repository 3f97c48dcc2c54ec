"""What the chat templates of open models add to a request. A new family is one row."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from langchain_tokenwindow.counting import scaling
from langchain_tokenwindow.counting.scaling import Scaling


@dataclass(frozen=True, kw_only=True)
class Template:
    """What a provider adds to the text of a request, in tokens.

    The defaults are for a model that is not recognised, and lie above most templates.
    """

    text: Scaling = scaling.UNKNOWN
    """Estimates a text where the model's own tokenizer is not given."""
    scale: float = 1.0
    """What `calibrate` found that estimate must be multiplied by."""
    priming: int = 10
    """For every request: what opens the prompt and the reply."""
    message: int = 5
    assistant: int = 0
    """Extra for an assistant's message."""
    system: int = 0
    """Extra for a leading system message; negative if it needs no delimiters of its own."""
    default_system: int = 0
    """The system prompt that the template supplies when the request has none."""
    tools: int = 200
    """The instructions on how to call tools."""
    tool: int = 5
    """For each tool, beyond its definition in JSON; negative if it is written more briefly."""
    value: int = 1
    """On Gemini, for each property, item or alternative in a tool's parameters."""
    schema: int | None = 50
    """For a response schema, beyond its JSON; `None` if it only constrains the decoding."""
    calls: int = 0
    """For a message that calls tools, however many."""
    call: int = 20
    """For each call, beyond its name and arguments."""
    argument: int = 0
    """For each argument of a call, where they are written with more markup than JSON's."""
    result: int = 10
    """Extra for a message that is a tool's result."""
    keeps_reasoning: bool = True
    """Whether reasoning that is sent back stays in the prompt after its own turn."""
    exact: bool = False
    """Whether these figures reproduced the model's bills for plain text."""


Measured = Mapping[str, Any]
"""Fields of `Template` that were measured on a model, and replace those known for its name."""

PROBES = (["user"], ["user", "assistant", "user"], ["system", "user"])
"""The roles in the three requests whose overheads `measure_template` takes."""


def measure_template(alone: int, with_turn: int, with_system: int | None = None) -> Measured:
    """Return the figures for plain text, given what each of `PROBES` cost beyond its words.

    Leave out the last for a model that takes no system message.
    """
    message, assistant = divmod(max(0, with_turn - alone), 2)
    priming = alone - message if with_system is None else with_system - 2 * message
    return {
        "message": message,
        "assistant": assistant,
        "priming": priming,
        "system": 0,
        "default_system": alone - message - priming,
    }


# fmt: off
_LLAMA_3 = Template(
    text=scaling.LLAMA_3, priming=5, tools=150, tool=0, schema=100, call=5, result=0
)
_QWEN = Template(
    text=scaling.QWEN, priming=4, tools=80, tool=0, schema=None, calls=6, call=6, result=5,
    keeps_reasoning=False,
)
_MISTRAL = Template(
    text=scaling.TEKKEN, priming=2, message=2, assistant=-1, tools=4, tool=0, schema=None, call=1,
    result=2,
)
_DEEPSEEK = Template(
    text=scaling.DEEPSEEK, priming=3, message=1, assistant=2, system=-1, tools=100, tool=0,
    schema=None, call=8, result=2, keeps_reasoning=False,
)
_NOVA = Template(priming=0, message=1, assistant=2, tools=352, tool=-20, calls=12, call=5)
_GPT_OSS = Template(
    text=Scaling(), priming=64, message=4, assistant=2, system=4, tools=30, tool=-20, schema=100,
    call=8, result=6, keeps_reasoning=False,
)

# A name takes the first row that it matches. Distilled models come before what they are made of.
_ROWS = {
    r"deepseek.*(v[4-9]|v3[.-]2|chat$|reasoner)": replace(
        _DEEPSEEK, tools=225, tool=-10, calls=16, call=8, argument=10, result=10
    ),
    r"deepseek": _DEEPSEEK,
    r"gpt-oss": _GPT_OSS,
    r"\bnova-2": replace(_NOVA, priming=45, tools=820, calls=20, call=6),
    r"\bnova-(micro|lite|pro|premier)": _NOVA,
    r"qwen-?3(\.[5-9]|.*coder)": replace(_QWEN, priming=5, tools=205, calls=10, argument=6),
    r"qwen-?3|qwq": _QWEN,
    r"qwen": replace(_QWEN, default_system=21),
    r"llama-?4": replace(_LLAMA_3, text=Scaling(1.02), tools=640, call=25, result=7),
    r"llama-?v?3[.p-][1-3](?!\d*b)": replace(_LLAMA_3, priming=30, system=-5),
    r"llama-?v?3": _LLAMA_3,
    r"llama-?2|mixtral|mistral[-:](7b|tiny)|phi-?3": Template(text=scaling.SENTENCEPIECE_32K),
    r"mistral-small-?3\.[12]": replace(_MISTRAL, default_system=550),
    r"mistral-small|magistral": replace(_MISTRAL, priming=13),
    r"(mis|minis|codes|devs|pix|vox)tral": _MISTRAL,
    r"gemma": Template(text=scaling.GEMMA, priming=4, system=-4, schema=None),
    r"kimi": Template(message=4, tools=20, call=5),
    r"glm": Template(priming=5, message=2, schema=None, keeps_reasoning=False),
}
# fmt: on


def template_for(name: str | None) -> Template:
    """Return the template of a model, by its name on any host."""
    rows = (row for pattern, row in _ROWS.items() if re.search(pattern, (name or "").lower()))
    return next(rows, Template())
