"""What is known about each model, and how a name finds it. A new model is one row."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from langchain_tokenwindow.counting import rules
from langchain_tokenwindow.counting.images import Patches, Tiles, Vision


class Limits(NamedTuple):
    """A model's limits in tokens; `None` where there is none or it is not known."""

    window: int | None = None
    input_cap: int | None = None
    output_cap: int | None = None


_NO_LIMITS = Limits()
_GPT4_TILES = Tiles(85, 170)


@dataclass(frozen=True)
class Model:
    """The facts about a model."""

    generation: rules.Generation
    limits: Limits = _NO_LIMITS
    vision: Vision = _GPT4_TILES
    encoding: str = "o200k_base"
    effort: str | None = None
    """How hard it reasons unless told otherwise; `None` if it cannot."""
    exact: bool = True
    scale: float = 1.0
    """Billed tokens for each one of `encoding`, on the high side."""
    name: str | None = None
    family: str | None = None
    """What the names of one model have in common; `None` if the name was not recognised."""

    @property
    def openai(self) -> bool:
        return self.generation.chat.dialect != "json"

    def differs_from(self, other: "Model") -> bool:
        """Whether this is recognisably another model. An alias is not, beside its dated name."""
        alias = re.match(rf"{re.escape(self.name or '')}-\d{{4}}", other.name or "")
        return self.family not in (None, other.family) and not alias


def _legacy(generation: rules.Generation, window: int, output_cap: int | None = None) -> Model:
    return Model(generation, Limits(window, None, output_cap), encoding="cl100k_base")


def _o(vision: Vision, generation: rules.Generation = rules.O_SERIES) -> Model:
    return Model(generation, Limits(200_000, 200_000, 100_000), vision, effort="medium")


def _gpt5(limits: Limits, vision: Vision, effort: str | None = "medium") -> Model:
    return Model(rules.GPT5, limits, vision, effort=effort)


_128K = Limits(128_000, None, 16_384)
_1M = Limits(1_047_576, None, 32_768)
_CHAT = Limits(128_000, 111_616, 16_384)
_400K = Limits(400_000, 272_000, 128_000)
_1050K = Limits(1_050_000, 922_000, 128_000)
_TILES = Tiles(70, 140)
_LARGE = Patches(1.2, budget=2_500, original=10_000)
_FULL_SIZE = replace(_LARGE, default="original")
_O1_PREVIEW = replace(_o(Tiles(75, 150), rules.O1_PREVIEW), exact=False)

# A name takes the longest row that it starts with.
_ROWS = {
    "gpt-3.5-turbo gpt-3.5-turbo-1106 gpt-3.5-turbo-0125": _legacy(rules.GPT4, 16_385, 4_096),
    "gpt-3.5-turbo-0301": _legacy(rules.MARCH_2023, 4_096),
    "gpt-3.5-turbo-0613": _legacy(rules.JUNE_2023, 4_096),
    "gpt-3.5-turbo-16k": _legacy(rules.JUNE_2023, 16_384),
    "gpt-4": _legacy(rules.JUNE_2023, 8_192),
    "gpt-4-32k": _legacy(rules.JUNE_2023, 32_768),
    "gpt-4-turbo gpt-4-1106 gpt-4-0125 gpt-4-vision": _legacy(rules.GPT4, 128_000, 4_096),
    "gpt-4o chatgpt-4o gpt-4.5": Model(rules.GPT4, _128K),
    "gpt-4o-2024-05-13": Model(rules.GPT4, Limits(128_000, None, 4_096)),
    "gpt-4o-mini": Model(rules.GPT4, _128K, Tiles(2833, 5667)),
    "gpt-audio gpt-audio-mini": Model(rules.GPT4, _128K, exact=False),
    "gpt-4.1": Model(rules.GPT4, _1M),
    "gpt-4.1-mini": Model(rules.GPT4, _1M, Patches(1.62)),
    "gpt-4.1-nano": Model(rules.GPT4, _1M, Patches(2.46)),
    "o1 o1-pro o3 o3-mini o3-pro": _o(Tiles(75, 150)),
    "o1-preview": replace(_O1_PREVIEW, limits=Limits(128_000, None, 32_768), scale=1.1),
    "o1-mini": replace(_O1_PREVIEW, limits=Limits(128_000, None, 65_536)),
    "o4-mini codex-mini": _o(Patches(1.72), rules.O4),
    "computer-use": replace(_o(Tiles(65, 129)), limits=Limits(8_192, None, 1_024), exact=False),
    "gpt-5 gpt-5-pro gpt-5.1-codex": _gpt5(_400K, _TILES),
    "gpt-5-mini gpt-5.1-codex-mini": _gpt5(_400K, Patches(1.2)),
    "gpt-5-nano": _gpt5(_400K, Patches(1.5)),
    "gpt-5-chat": _gpt5(_128K, _TILES, None),
    "gpt-5.1": _gpt5(_400K, _TILES, "none"),
    "gpt-5.1-chat": _gpt5(_CHAT, _TILES),
    "gpt-5.2": _gpt5(_400K, Patches(1.2), "none"),
    "gpt-5.2-pro gpt-5.2-codex gpt-5.3-codex": _gpt5(_400K, Patches(1.2)),
    "gpt-5.2-chat gpt-5.3-chat": _gpt5(_CHAT, Patches(1.2)),
    "gpt-5.4": replace(_gpt5(_1050K, _LARGE, "none"), generation=rules.GPT5_4),
    "gpt-5.4-pro": replace(_gpt5(_1050K, _LARGE), generation=rules.GPT5_4),
    "gpt-5.4-mini gpt-5.4-nano": _gpt5(_400K, _LARGE, "none"),
    "gpt-5.5 gpt-5.5-pro": _gpt5(_1050K, _FULL_SIZE),
    "gpt-5.6 gpt-5.6-sol gpt-5.6-terra gpt-5.6-luna": _gpt5(
        _1050K, replace(_FULL_SIZE, original=30_000)
    ),
}
_OPENAI = {name: model for names, model in _ROWS.items() for name in names.split()}
_NEWER = replace(_OPENAI["gpt-5.6"], limits=Limits(), exact=False)

# cl100k is the dearer vocabulary outside English, which is the safe side for a stranger.
UNKNOWN = Model(
    rules.OTHER, vision=Patches(1.4, 2_500), encoding="cl100k_base", exact=False, scale=1.25
)
_OTHERS = {
    r"claude-(instant|[23]|\w+-4(-[0-6])?(-\d{8}|$|[-@:][a-z]))": replace(
        UNKNOWN, generation=rules.CLAUDE
    ),
    "claude": replace(UNKNOWN, generation=rules.CLAUDE_4_7, vision=Patches(1.4, 3_600), scale=1.6),
}

_AZURE_LIMITS = {_1M: Limits(300_000, None, 32_768)}
_PREFIX = re.compile(r"^(?:.*/)?(?:(?:azure_openai|azure_ai|azure|openai)[:.])?(?:ft:)?")
_VERSION = re.compile(
    r"(-(\d{4}-\d\d-\d\d|\d{4}|preview|latest|vision|codex|max|audio))*([:.].*)?", re.DOTALL
)
_OPENAI_STYLE = re.compile(r"(gpt-([5-9]|\d\d)|o[1-9]|gpt-chat|chatgpt)(\.\d+)?(-|$)")


def on_azure(name: str) -> bool:
    return name.strip().lower().startswith("azure")


@lru_cache(maxsize=512)
def resolve(name: str | None, azure: bool = False) -> Model:
    """The facts for a name as people write it: dated, fine-tuned, prefixed, in any case."""
    if not name or not name.strip():
        return UNKNOWN
    bare = _PREFIX.sub("", name.strip().lower()).replace("gpt-35", "gpt-3.5")
    bare = re.sub(r"^(gpt-\d)-(\d)(?=-|$)", r"\1.\2", bare)  # Where a name may not hold a dot.
    if model := _find_openai(bare):
        limits = _AZURE_LIMITS.get(model.limits, model.limits) if azure else model.limits
        return replace(model, name=bare, limits=limits)
    listed, window = _look_up(name.strip().lower())
    if _OPENAI_STYLE.match(bare):
        # The catalogue has only the window, of which these models keep a part for output.
        limits = next((x for x in (_400K, _1050K) if x.window == window), Limits(window))
        return replace(_NEWER, name=bare, family=listed or bare, limits=limits)
    plain = bare.replace(".", "-")
    model = next((m for pattern, m in _OTHERS.items() if re.search(pattern, plain)), UNKNOWN)
    return replace(model, name=name.strip(), family=listed, limits=Limits(window))


def _find_openai(name: str) -> Model | None:
    """The row for a bare name. An unfamiliar ending may be another model, so it is inexact."""
    rows = [row for row in _OPENAI if re.match(rf"{re.escape(row)}($|[-:]|\.ft)", name)]
    if not rows:
        return None
    row = max(rows, key=len)
    model = _OPENAI[row]
    familiar = _VERSION.fullmatch(name, len(row)) is not None
    return replace(model, family=row, exact=model.exact and familiar)


def _look_up(name: str) -> tuple[str | None, int | None]:
    """A model's id and window in the catalogue that genai-prices ships."""
    from genai_prices.data_snapshot import get_snapshot

    def find(model: str, provider: str | None = None) -> tuple[str, str, int | None] | None:
        try:
            host, entry = get_snapshot().find_provider_model(model, None, provider, None)
        except LookupError:
            return None
        return host.id, entry.id, entry.context_window

    prefix, _, rest = name.replace("/", ":", 1).partition(":")
    bedrock = re.sub(r"^(\w+\.)?anthropic\.|-v\d+(:\d+)?$", "", name.rpartition("/")[2])
    spellings = (
        *((name, None), (rest, prefix), (rest, None)),
        *((bedrock, None), (name, "aws"), (name, "openrouter")),
    )
    entries = [entry for spelling in spellings if spelling[0] and (entry := find(*spelling))]
    if not entries:
        return None, None
    host, model_id, _ = entries[0]
    # OpenRouter's listing often has a window that the maker's own lacks.
    entries += filter(None, [find(f"{host}/{model_id}", "openrouter")])
    return model_id, next((window for _, _, window in entries if window), None)
