"""Recorded streams, with their usage removed, against what was really billed."""

from benchmarks import metering
from tests.support import data


def test_recorded_chat_streams_come_out_as_billed():
    rows = metering.streams(data.rows("usage/openai.jsonl.xz"))
    outcomes = list(metering.replay(r for r in rows if metering.group(r) == ("chat", "plain")))
    assert sum(abs(reply) <= 1 for *_, reply in outcomes) >= 0.98 * len(outcomes) > 0
    assert sum(prompt == 0 for *_, prompt, _ in outcomes) >= 0.95 * len(outcomes)
