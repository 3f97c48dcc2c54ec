"""The public measurement data, which is not part of the repository."""

import pytest

from benchmarks import data


def rows(name):
    """The rows of one data file, such as `usage/openai.jsonl.xz`; skips the test without it."""
    if not (data.ROOT / name).exists():
        pytest.skip(f"{name} not found: set TOKENWINDOW_DATA to the measurement data")
    return data.rows(name)
