"""The models that are known by name. A new OpenAI model is one row.

`python -m benchmarks.catalogue` compares the rows with other projects' tables.
"""

import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from langchain_tokenwindow.models.names import normalise
from langchain_tokenwindow.models.spec import Family, Limits, ModelSpec


class OpenAIRow(NamedTuple):
    """The facts about one of OpenAI's models."""

    rules: str
    """The name of its billing rules in `counting/openai/rules.py`."""
    limits: Limits
    effort: str | None = None
    """How hard it reasons unless told otherwise; `None` if it cannot."""
    exact: bool = True
    """Whether those rules reproduce its bills."""


_128K = Limits(128_000, None, 16_384)
_1M = Limits(1_047_576, None, 32_768)
_200K = Limits(200_000, 200_000, 100_000)
_CHAT = Limits(128_000, 111_616, 16_384)
_400K = Limits(400_000, 272_000, 128_000)
_1050K = Limits(1_050_000, 922_000, 128_000)

# A name takes the longest row that it starts with.
_ROWS = {
    "gpt-3.5-turbo gpt-3.5-turbo-1106 gpt-3.5-turbo-0125": OpenAIRow(
        "gpt-4-turbo", Limits(16_385, None, 4_096)
    ),
    "gpt-3.5-turbo-0301": OpenAIRow("march-2023", Limits(4_096)),
    "gpt-3.5-turbo-0613": OpenAIRow("june-2023", Limits(4_096)),
    "gpt-3.5-turbo-instruct": OpenAIRow("june-2023", Limits(4_096), exact=False),
    "gpt-3.5-turbo-16k": OpenAIRow("june-2023", Limits(16_384)),
    "gpt-4": OpenAIRow("june-2023", Limits(8_192)),
    "gpt-4-32k": OpenAIRow("june-2023", Limits(32_768)),
    "gpt-4-turbo gpt-4-1106 gpt-4-0125 gpt-4-vision": OpenAIRow(
        "gpt-4-turbo", Limits(128_000, None, 4_096)
    ),
    "gpt-4o chatgpt-4o gpt-4.5 gpt-4o-mini": OpenAIRow("gpt-4o", _128K),
    "gpt-4o-2024-05-13": OpenAIRow("gpt-4o", Limits(128_000, None, 4_096)),
    "gpt-audio gpt-audio-mini": OpenAIRow("gpt-4o", _128K, exact=False),
    "gpt-4.1 gpt-4.1-mini gpt-4.1-nano": OpenAIRow("gpt-4o", _1M),
    "o1 o1-pro o3 o3-mini o3-pro": OpenAIRow("o3", _200K, "medium"),
    "o1-preview": OpenAIRow("o1-preview", Limits(128_000, None, 32_768), "medium", exact=False),
    "o1-mini": OpenAIRow("o1-mini", Limits(128_000, None, 65_536), "medium", exact=False),
    "o4-mini codex-mini": OpenAIRow("o4", _200K, "medium"),
    "computer-use": OpenAIRow("o3", Limits(8_192, None, 1_024), "medium", exact=False),
    "gpt-5 gpt-5-pro gpt-5-mini gpt-5-nano": OpenAIRow("gpt-5", _400K, "medium"),
    "gpt-5-chat": OpenAIRow("gpt-5", _128K),
    "gpt-5.1 gpt-5.2": OpenAIRow("gpt-5.1", _400K, "none"),
    "gpt-5.1-codex gpt-5.1-codex-mini": OpenAIRow("gpt-5.1", _400K, "medium"),
    "gpt-5.2-pro gpt-5.2-codex gpt-5.3-codex": OpenAIRow("gpt-5.1", _400K, "medium"),
    "gpt-5.1-chat gpt-5.2-chat gpt-5.3-chat": OpenAIRow("gpt-5.1", _CHAT, "medium"),
    "gpt-5.4": OpenAIRow("gpt-5.4", _1050K, "none"),
    "gpt-5.4-mini gpt-5.4-nano": OpenAIRow("gpt-5.4", _400K, "none"),
    "gpt-5.4-pro": OpenAIRow("gpt-5.4", _1050K, "medium"),
    "gpt-5.5 gpt-5.5-pro": OpenAIRow("gpt-5.1", _1050K, "medium"),
    "gpt-5.6 gpt-5.6-sol gpt-5.6-terra gpt-5.6-luna": OpenAIRow("gpt-5.6", _1050K, "medium"),
    "gpt-5.6-cyber": OpenAIRow("gpt-5.6", _400K, "medium"),
    "gpt-daybreak-blue": OpenAIRow("gpt-5.6", _1050K, "medium", exact=False),
    "gpt-daybreak-red": OpenAIRow("gpt-5.6", _400K, "medium", exact=False),
}
OPENAI = {name: row for names, row in _ROWS.items() for name in names.split()}
NEWEST = OPENAI["gpt-5.6"]
"""The row for an OpenAI model that is newer than this table."""

_OPENAI_PRICE_STEP = 272_000
"""Above this, input costs twice as much on each of OpenAI's models with a 1,050,000 window."""

# Where genai-prices has no window for a model, an old one, or that of a sibling.
_WINDOWS = {
    r"gpt-6[\d.]*-(cyber|rosalind|\w+-healthcare|\w+-law)": 1_050_000,
    r"claude-mythos-5": 1_000_000,
    r"deepseek-(chat|reasoner)$": 1_000_000,
    r"gemini-2\.5-flash-image": 32_768,
    r"gemini-3-pro-image": 65_536,
    r"gemini-3\.1-flash-image": 131_072,
}
_AZURE_LIMITS = {_1M: Limits(300_000, None, 32_768)}
_VERSION = re.compile(
    r"(-(\d{4}-\d\d-\d\d|\d{4}|preview|latest|vision|codex|max|audio))*([:.].*)?", re.DOTALL
)
_OPENAI_STYLE = re.compile(r"(gpt-([5-9]|\d\d|chat|daybreak|rosalind)|o[1-9]|chatgpt)(\.\d+)?(-|$)")

_HOSTED_QWEN = re.compile(r"qwen[\d.]*-(\w+-)?(max|plus|flash|turbo)")


@lru_cache(maxsize=512)
def find(name: str | None, azure: bool = False) -> ModelSpec:
    """What a name alone says of a model. `resolve` adds what depends on the client and the call.

    The name is as people write it: dated, fine-tuned, prefixed, in any case.
    """
    if not name or not name.strip():
        return ModelSpec()
    bare = normalise(name)
    if bases := [base for base in OPENAI if re.match(rf"{re.escape(base)}($|[-:]|\.ft)", bare)]:
        base = max(bases, key=len)
        row = OPENAI[base]
        limits = _AZURE_LIMITS.get(row.limits, row.limits) if azure else row.limits
        # An unfamiliar ending may be another model.
        exact = row.exact and _VERSION.fullmatch(bare, len(base)) is not None
        step = _OPENAI_PRICE_STEP if limits == _1050K else None
        return ModelSpec("openai", base, limits, exact, step, name=bare)
    listed, window, step = _look_up(name.strip().lower(), bare)
    window = next((most for words, most in _WINDOWS.items() if re.match(words, bare)), window)
    if _OPENAI_STYLE.match(bare):
        limits, step = openai_limits(window), step or _OPENAI_PRICE_STEP
        return ModelSpec("openai", listed or bare, limits, price_step=step, name=bare)
    family: Family = "claude" if "claude" in bare else "gemini" if "gemini" in bare else "template"
    return ModelSpec(family, listed, Limits(window), price_step=step, name=name.strip())


def openai_limits(window: int | None) -> Limits:
    """The limits that go with a window. OpenAI's newer models keep a part of it for output."""
    if window and 1_000_000 <= window <= 1_050_000:
        return _1050K._replace(window=window)
    return _400K if window == _400K.window else Limits(window)


def _look_up(name: str, bare: str) -> tuple[str | None, int | None, int | None]:
    """A model's id, window and price step in the table that genai-prices ships."""
    from genai_prices.data_snapshot import get_snapshot

    def listed(model: str, provider: str | None = None) -> Any:
        try:
            return get_snapshot().find_provider_model(model, None, provider, None)
        except LookupError:
            return None

    prefix, _, rest = name.replace("/", ":", 1).partition(":")
    spellings = [(name, None), (rest, prefix), (rest, None), (bare, None), (name, "aws")]
    # The table has Alibaba's hosted models only as OpenRouter resells them.
    spellings.append((f"qwen/{bare}" if _HOSTED_QWEN.match(bare) else name, "openrouter"))
    entries = [entry for spelling in spellings if spelling[0] and (entry := listed(*spelling))]
    if not entries:
        return None, None, None
    host, model = entries[0]
    # OpenRouter's listing often has a window that the maker's own lacks.
    entries += filter(None, [listed(f"{host.id}/{model.id}", "openrouter")])
    window = next(filter(None, (entry.context_window for _, entry in entries)), None)
    price = model.get_prices(datetime.now(UTC)).input_mtok
    dearer = (tier.start for tier in getattr(price, "tiers", ()) if tier.price > price.base)
    return model.id, window, next(dearer, None)
