"""What a picture costs, from its size."""

import math
from dataclasses import dataclass

from langchain_tokenwindow.counting.guess import Guess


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
