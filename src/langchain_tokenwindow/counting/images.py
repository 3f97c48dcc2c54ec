"""What a picture and a page of a PDF cost, by model."""

import math
import re
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from langchain_tokenwindow.counting.size import Size, guess
from langchain_tokenwindow.models import catalogue, names
from langchain_tokenwindow.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Vision:
    """Bills every picture alike, as Gemini 3 does. The subclasses go by its size."""

    picture: int = 0
    page: int = 1_800
    """A page of a PDF, with its text."""
    least_page: int = 0
    """What even a blank page is billed."""

    def cost(self, width: int, height: int, detail: str | None) -> int:
        """Return the tokens of a picture of this size, at OpenAI's level of `detail`."""
        return self.picture

    def unshown(self, width: int, height: int, detail: str | None) -> Size:
        """Return the size of a picture that is sent where the model does not see it."""
        return guess(self.cost(width, height, detail))

    def most(self, detail: str | None) -> int:
        """Return the tokens of a large picture, for when the size is not known."""
        return self.cost(2048, 768, detail)


@dataclass(frozen=True)
class Tiles(Vision):
    """OpenAI's older rule: by the 512-pixel tile."""

    base: int
    tile: int

    def cost(self, width: int, height: int, detail: str | None) -> int:
        if detail == "low":
            return self.base
        shrink = min(1, 2048 / max(width, height), 768 / min(width, height))
        across, down = (math.ceil(side / 512) for side in _shrunk(width, height, shrink))
        return self.base + self.tile * across * down


class PatchLimit(NamedTuple):
    """What a picture is shrunk to: first its longer side in pixels, then a number of patches."""

    side: int
    patches: int


_SMALL = PatchLimit(65_535, 1_536)


@dataclass(frozen=True)
class Patches(Vision):
    """OpenAI's newer rule: by the 32-pixel patch, with a limit for each level of detail."""

    multiplier: float
    high: PatchLimit = _SMALL
    low: PatchLimit | None = None
    original: PatchLimit | None = None
    default: str = "high"

    def cost(self, width: int, height: int, detail: str | None) -> int:
        return self._tokens(self._patches(width, height, detail))

    def unshown(self, width: int, height: int, detail: str | None) -> Size:
        """A picture that never reaches the model still pays what the multiplier adds."""
        patches = self._patches(width, height, detail)
        return Size(self._tokens(patches) - patches - 1)

    def most(self, detail: str | None) -> int:
        fit = self._fit(detail)
        return self._tokens(min(fit.patches, math.ceil(fit.side / 32) ** 2))

    def _patches(self, width: int, height: int, detail: str | None) -> int:
        side, budget = self._fit(detail)
        width, height = _shrunk(width, height, min(1, side / max(width, height)))
        across, down = width / 32, height / 32
        if math.ceil(across) * math.ceil(down) > budget:
            shrink = math.sqrt(budget / (across * down))
            # Then a little further, until one side is a whole number of patches.
            shrink = min(max(1, math.floor(side * shrink)) / side for side in (across, down))
            across, down = across * shrink - 1e-9, down * shrink - 1e-9
        return min(budget, math.ceil(across) * math.ceil(down))

    def _fit(self, detail: str | None) -> PatchLimit:
        level = self.default if detail in (None, "auto") else str(detail)
        return {"low": self.low, "original": self.original}.get(level) or self.high

    def _tokens(self, patches: int) -> int:
        # The bills round up in floating point too: 300 patches at 1.62 make 487.
        # Most have one token more than OpenAI's guide gives, which is also the safe side.
        return math.ceil(patches * self.multiplier) + 1


@dataclass(frozen=True)
class ClaudePatches(Vision):
    """A token for each 28-pixel patch, at the largest size that is within both limits."""

    fit: PatchLimit

    def cost(self, width: int, height: int, detail: str | None) -> int:
        longer, shorter = max(width, height), min(width, height)

        def patches(side: int) -> int:
            return math.ceil(side / 28) * math.ceil(max(1, round(side * shorter / longer)) / 28)

        sides = range(1, min(longer, self.fit.side) + 1)
        return patches(bisect_right(sides, self.fit.patches, key=patches))

    def most(self, detail: str | None) -> int:
        return self.fit.patches


@dataclass(frozen=True)
class GeminiTiles(Vision):
    """Gemini 2's rule: a small picture is one tile, and a larger one is cropped into several."""

    def cost(self, width: int, height: int, detail: str | None) -> int:
        if max(width, height) <= 384:
            return self.picture
        width, height = _shrunk(width, height, min(1, 3072 / max(width, height)))
        tile = min(768, max(256, int(min(width, height) / 1.5)))
        return self.picture * math.ceil(width / tile) * math.ceil(height / tile)


_LOW, _HIGH, _LARGE = PatchLimit(512, 256), PatchLimit(2_048, 2_500), PatchLimit(2_048, 6_144)
_GPT_5_4 = Patches(1.2, _HIGH, low=_LARGE, original=PatchLimit(6_000, 10_000))
_GPT_5_5 = replace(_GPT_5_4, low=_LOW, default="original")
_GPT_5_6 = replace(_GPT_5_5, original=PatchLimit(65_535, 30_000))
# A model takes the longest name that its own starts with.
_OPENAI: dict[str, Vision] = {
    "gpt-3 gpt-4 chatgpt-4o gpt-audio": Tiles(85, 170),
    "gpt-4o-mini": Tiles(2833, 5667),
    "gpt-4.1-mini": Patches(1.62, _LARGE),
    "gpt-4.1-nano": Patches(2.46),
    "o1 o3": Tiles(75, 150),
    "o4-mini codex-mini": Patches(1.72),
    "computer-use": Tiles(65, 129),
    "gpt-5": Tiles(70, 140),
    "gpt-5-mini gpt-5.1-codex-mini": Patches(1.2),
    "gpt-5-nano": Patches(1.5),
    "gpt-5.2 gpt-5.3": Patches(1.2, _LARGE),
    "gpt-5.4": _GPT_5_4,
    "gpt-5.5": _GPT_5_5,
    "gpt-5.6 gpt-daybreak": _GPT_5_6,
}
_BY_NAME = {name: vision for listed, vision in _OPENAI.items() for name in listed.split()}
_NEWER_OPENAI = replace(_GPT_5_6, high=PatchLimit(65_535, 2_500))

_CLAUDE_3 = ClaudePatches(PatchLimit(1_568, 1_568), page=2_300)
_CLAUDE_4_7 = ClaudePatches(PatchLimit(2_576, 4_784), page=3_000)
_GEMINI_1 = Vision(picture=258, page=258)
_GEMINI_2 = {
    "": GeminiTiles(picture=258, page=258),
    "low": Vision(picture=64, page=64),
    "medium": Vision(picture=256, page=256),
}
_GEMINI_3 = {
    "": Vision(picture=1_120, page=560),
    "low": Vision(picture=280, page=280),
    "medium": Vision(picture=560, page=560),
    "high": Vision(picture=1_120, page=1_120),
    "ultra_high": Vision(picture=2_240, page=1_120),
}
_UNKNOWN = Patches(1.4, PatchLimit(65_535, 2_500))


# These bill a picture of each page. OpenAI's Responses API and Bedrock's Converse may bill only its
# text: in recorded bills, a nearly blank page is over 200 tokens on Chat Completions and 10 there.
_LEAST_PAGE = {("openai", "openai"): 200, ("claude", "anthropic"): 1_000, ("gemini", "google"): 258}


def vision_for(spec: ModelSpec, resolution: Any = None) -> Vision:
    """Return how a model bills pictures and pages. `resolution` is Gemini's `media_resolution`."""
    vision = _family_vision(spec, resolution)
    least = _LEAST_PAGE.get((spec.family, spec.client), 0)
    return replace(vision, least_page=min(least, vision.page))


def _family_vision(spec: ModelSpec, resolution: Any) -> Vision:
    if spec.family == "openai":
        if spec.base not in catalogue.OPENAI:
            return _NEWER_OPENAI
        return _BY_NAME[max(filter(spec.base.startswith, _BY_NAME), key=len)]
    if spec.family == "claude":
        claude = names.claude(spec.name)
        return _CLAUDE_3 if claude and claude.version < (4, 7) else _CLAUDE_4_7
    if spec.family == "gemini":
        version = re.search(r"gemini-([12])\b", (spec.name or "").lower())
        if version and version[1] == "1":
            return _GEMINI_1
        levels = _GEMINI_2 if version else _GEMINI_3
        return levels.get(str(resolution).lower().rpartition("resolution_")[2], levels[""])
    return _UNKNOWN


def _shrunk(width: int, height: int, factor: float) -> tuple[int, int]:
    return max(1, int(width * factor + 1e-6)), max(1, int(height * factor + 1e-6))
