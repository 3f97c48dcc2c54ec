"""Calibration against a server that we did not write."""

import random

import pytest

from langchain_tokenwindow.counting.calibration import calibrate
from tests.support.live import live_server  # noqa: F401

pytestmark = pytest.mark.live

TEXTS = [
    "What is the capital of Peru?",
    "Lima, on the Pacific coast.",
    "東京の天気を教えてください。",
    "def add(a, b):\n    return a + b",
    '{"id": 4711, "tags": ["x", "y"]}',
    "Ça coûte 12,50 € 🙂",
    "Tell me more. " * 20 + "Please.",
]


def test_the_calibrated_counter_matches_the_server(live_server):  # noqa: F811
    model = live_server.chat(max_tokens=1)
    counter = calibrate(model, tokenizer=live_server.tokenizer())
    assert counter.exact
    chance = random.Random(0)
    for _ in range(20):
        roles = ["system"] * chance.randrange(2) + ["user", "assistant"] * chance.randrange(4)
        messages = [(role, chance.choice(TEXTS)) for role in (*roles, "user")]
        assert counter.count(messages) == model.invoke(messages).usage_metadata["input_tokens"]
