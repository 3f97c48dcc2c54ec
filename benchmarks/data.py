"""Reads the measurement data from the folder that `TOKENWINDOW_DATA` names."""

import json
import lzma
import os
from functools import cache
from pathlib import Path

ROOT = Path(os.environ.get("TOKENWINDOW_DATA", Path(__file__).parents[2] / "shared" / "data"))


@cache
def rows(name):
    path = ROOT / name
    if not path.exists():
        raise SystemExit(f"{path} not found: set TOKENWINDOW_DATA to the measurement data")
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
