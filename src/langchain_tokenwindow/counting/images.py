"""What a picture costs, from its size."""

import math
from dataclasses import dataclass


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
        budget = self._budget(detail)
        across, down = width / 32, height / 32
        if math.ceil(across) * math.ceil(down) > budget:
            shrink = math.sqrt(budget / (across * down))
            # Then a little further, until one side is a whole number of patches.
            shrink = min(max(1, math.floor(side * shrink)) / side for side in (across, down))
            across, down = across * shrink - 1e-9, down * shrink - 1e-9
        return self._tokens(min(budget, math.ceil(across) * math.ceil(down)))

    def most(self, detail: str | None) -> int:
        return self._tokens(self._budget(detail))

    def _budget(self, detail: str | None) -> int:
        level = self.default if detail in (None, "auto") else detail
        return self.original if self.original and level == "original" else self.budget

    def _tokens(self, patches: int) -> int:
        return math.ceil(patches * self.multiplier - 1e-9) + 1


Vision = Tiles | Patches
