"""A short version of the long-task benchmark."""

from benchmarks.long_task import AGENTS, FACTS, Task, ours, play
from langchain_tokenwindow import Summarize

TASK = Task(rounds=50, window=16_000, result=700, giant=30_000, facts_stand_out=False)


def test_every_fact_is_reached_with_no_summary_and_a_smaller_bill():
    record, peer = play(TASK, ours()), play(TASK, AGENTS["deepagents"])
    assert record.reached == set(FACTS) and FACTS[2] not in record.in_view
    assert not record.summaries
    assert record.largest < TASK.window and record.billed < 0.9 * peer.billed


def test_an_ideal_summariser_keeps_the_facts_in_view():
    assert len(play(TASK, ours(strategy=Summarize)).in_view) >= 4
