"""What a picture costs, from its size."""

import math
from dataclasses import dataclass, replace

from langchain_tokenwindow.counting.guess import Guess
from langchain_tokenwindow.models import ModelSpec, catalogue


@dataclass(frozen=True)
class Tiles:
    """Billed by the 512-pixel tile."""

    base: int
    tile: int

    def cost(self, width: int, height: int, detail: str | None) -> int:
        if detail == "low":
            return self.base
        shrink = min(1, 2048 / max(width, height), 768 / min(width, height))
        across, down = (
            math.ceil(max(1, int(side * shrink + 1e-6)) / 512) for side in (width, height)
        )
        return self.base + self.tile * across * down

    def unshown(self, width: int, height: int, detail: str | None) -> int:
        return Guess(self.cost(width, height, detail))

    def most(self, detail: str | None) -> int:
        return self.cost(2048, 768, detail)


@dataclass(frozen=True)
class Patches:
    """Billed by the 32-pixel patch, after shrinking to a budget of patches."""

    multiplier: float
    budget: int = 1536
    original: int | None = None
    """The budget at `detail="original"`, on models that have it."""
    default: str = "high"

    def cost(self, width: int, height: int, detail: str | None) -> int:
        return self._tokens(self._patches(width, height, detail))

    def unshown(self, width: int, height: int, detail: str | None) -> int:
        """A picture that never reaches the model still pays what the multiplier adds."""
        patches = self._patches(width, height, detail)
        return self._tokens(patches) - patches - 1

    def most(self, detail: str | None) -> int:
        return self._tokens(self._budget(detail))

    def _patches(self, width: int, height: int, detail: str | None) -> int:
        budget = self._budget(detail)
        across, down = width / 32, height / 32
        if math.ceil(across) * math.ceil(down) > budget:
            shrink = math.sqrt(budget / (across * down))
            # Then a little further, until one side is a whole number of patches.
            shrink = min(max(1, math.floor(side * shrink)) / side for side in (across, down))
            across, down = across * shrink - 1e-9, down * shrink - 1e-9
        return min(budget, math.ceil(across) * math.ceil(down))

    def _budget(self, detail: str | None) -> int:
        level = self.default if detail in (None, "auto") else detail
        return self.original if self.original and level == "original" else self.budget

    def _tokens(self, patches: int) -> int:
        # The bills round up in floating point too: 300 patches at 1.62 make 487.
        return math.ceil(patches * self.multiplier) + 1


Vision = Tiles | Patches

_TILES = Tiles(70, 140)
_LARGE = Patches(1.2, budget=2_500, original=10_000)
_FULL_SIZE = replace(_LARGE, default="original")
_NEWEST = replace(_FULL_SIZE, original=30_000)
# A model takes the longest name that its own starts with.
_OPENAI: dict[str, Vision] = {
    "gpt-3 gpt-4 chatgpt-4o gpt-audio": Tiles(85, 170),
    "gpt-4o-mini": Tiles(2833, 5667),
    "gpt-4.1-mini": Patches(1.62),
    "gpt-4.1-nano": Patches(2.46),
    "o1 o3": Tiles(75, 150),
    "o4-mini codex-mini": Patches(1.72),
    "computer-use": Tiles(65, 129),
    "gpt-5": _TILES,
    "gpt-5-mini gpt-5.1-codex-mini gpt-5.2 gpt-5.3": Patches(1.2),
    "gpt-5-nano": Patches(1.5),
    "gpt-5.4": _LARGE,
    "gpt-5.5": _FULL_SIZE,
    "gpt-5.6": _NEWEST,
}
_BY_NAME = {name: vision for names, vision in _OPENAI.items() for name in names.split()}


def vision_for(spec: ModelSpec) -> Vision:
    """How a model bills pictures."""
    if spec.family != "openai":
        return Patches(1.75, 2_500)
    if spec.base not in catalogue.OPENAI:
        return _NEWEST
    return _BY_NAME[max(filter(spec.base.startswith, _BY_NAME), key=len)]
