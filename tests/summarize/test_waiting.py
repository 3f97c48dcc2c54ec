"""Who waits for a summary, for how long, and what a failure costs."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from langchain_tokenwindow import InMemoryStore, Summarize, TokenWindow
from langchain_tokenwindow.strategies import jobs
from langchain_tokenwindow.strategies.jobs import await_summaries, wait_for_summaries
from tests.summarize.support import QUESTION, fact, repeat_facts, stored_chain, summarising
from tests.support.chats import MODEL, Scripted, chat, prose, session, text_of, tool_round

LONG = [*fact("a"), *chat(60), QUESTION]
both = pytest.mark.parametrize("asynchronous", [False, True])


async def fit(window, messages, asynchronous):
    return await window.afit(messages) if asynchronous else window.fit(messages)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def test_simultaneous_turns_share_one_call():
    writer = Scripted(reply=repeat_facts)
    window = summarising(writer)
    fits = await asyncio.gather(*(window.afit(LONG) for _ in range(8)))
    assert len(writer.requests) == 1 and {fit.summary for fit in fits} == {"Facts: FACT-a"}


@both
async def test_a_summary_is_saved_although_its_turn_timed_out(gate, asynchronous):
    window = summarising(gate, timeout=0.1)
    for _ in range(3):
        assert "TimeoutError" in (await fit(window, LONG, asynchronous)).warnings[0]
    assert not await await_summaries(0.01)
    gate.opened.set()
    assert await await_summaries(10)
    assert window.fit(LONG).summary == "Facts: FACT-a" and len(gate.requests) == 1


async def test_a_summary_is_saved_although_its_turn_was_cancelled(gate):
    window = summarising(gate)
    turn = asyncio.create_task(window.afit(LONG))
    await until(gate.entered.is_set)
    turn.cancel()
    gate.opened.set()
    assert await await_summaries(10)
    assert window.fit(LONG).summary == "Facts: FACT-a" and len(gate.requests) == 1


@both
@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: " ", dict])
async def test_a_failure_keeps_the_last_summary_and_backs_off(
    fault, asynchronous, caplog, skip_time
):
    broken, calls = False, []
    window = summarising(lambda m: calls.append(m) or (fault() if broken else repeat_facts(m)))
    late = [*LONG[:-1], *fact("b"), *chat(60), QUESTION]
    await fit(window, LONG, asynchronous)
    broken = True
    for skipped, expected in ((0, 2), (0, 2), (2, 3), (2, 3), (2, 4)):
        skip_time(skipped)
        late += [AIMessage("Well."), QUESTION]
        failed = await fit(window, late, asynchronous)
        assert (failed.summary, len(calls)) == ("Facts: FACT-a", expected)
        assert "Summarising failed" in failed.warnings[0] and failed.warnings[0] in caplog.text
    broken = False
    skip_time(8)
    recovered = await fit(window, late, asynchronous)
    assert (recovered.summary, recovered.warnings) == ("Facts: FACT-a FACT-b", [])


def test_no_turn_waits_for_the_retry_of_a_call_that_timed_out(gate, skip_time):
    def write(messages):
        if not failures:
            failures.append(skip_time(130))
            raise ConnectionError
        return gate(messages)

    failures, window = [], summarising(write)
    assert window.fit(LONG).warnings and wait_for_summaries(10)
    skip_time(2)
    assert "goes on" in window.fit(LONG).warnings[0]
    gate.opened.set()
    assert wait_for_summaries(10) and window.fit(LONG).summary == "Facts: FACT-a"


def test_a_summary_that_outlasts_each_requests_loop_is_still_written(skip_time):
    async def slow(messages):
        calls.append(messages)
        await asyncio.sleep(0.3)
        return repeat_facts(messages)

    calls, window = [], summarising(slow, timeout=0.05)
    for _ in range(2):
        asyncio.run(window.afit(LONG))
        skip_time(2)
    assert wait_for_summaries(10) and len(calls) <= 2
    assert window.fit(LONG).summary == "Facts: FACT-a"


def test_after_a_failure_the_digest_stands_in_for_tool_work():
    rounds = [m for number in range(30) for m in tool_round(number, prose(200, number))]
    failed = summarising(lambda _: 1 / 0, budget=4000).fit([QUESTION, *rounds])
    assert "lookup" in failed.digest and failed.warnings and failed.tokens <= 4000


def test_a_backlog_goes_on_after_its_turn_has_stopped_waiting(gate):
    gate.holds = lambda _: len(gate.requests) > 3
    messages = [*fact("a"), *chat(250), *fact("b"), *chat(60), QUESTION]
    window = TokenWindow(MODEL, strategy=Summarize(gate, timeout=0.5), context_window=2000)
    window.fit(messages)
    assert gate.entered.wait(10)
    first = window.fit(messages)
    assert first.summary == "Facts: FACT-a" and "messages behind" in first.warnings[0]
    gate.opened.set()
    assert wait_for_summaries(10)
    calls, second = len(gate.requests), window.fit(messages)
    assert (second.summary, second.warnings) == ("Facts: FACT-a FACT-b", [])
    assert len(gate.requests) == calls > 8


def test_users_who_began_alike_do_not_wait_on_each_other(gate):
    gate.holds = lambda _: len(gate.requests) == 1
    window = summarising(gate)
    with ThreadPoolExecutor() as pool:
        pool.submit(window.fit, [*LONG[:-1], HumanMessage("I am Ana.")])
        assert gate.entered.wait(10)
        other = window.fit([*LONG[:-1], HumanMessage("I am Ben.")])
        gate.opened.set()
    assert (other.summary, other.warnings) == ("Facts: FACT-a", [])


def test_users_with_the_same_messages_are_not_backed_off_by_each_other():
    def write(messages, config):
        return repeat_facts(messages) if config["configurable"]["session_id"] == "ben" else 1 / 0

    window = summarising(write)
    assert window.fit(LONG, session("ana")).warnings
    assert window.fit(LONG, session("ben")).summary == "Facts: FACT-a"


@pytest.mark.parametrize("form", ["async", "function", "chat model"])
async def test_waiting_turns_hold_few_threads_and_block_nobody(form, gate, monkeypatch):
    async def awaitable(messages):
        gate.requests.append(messages)
        if "FACT-a" not in text_of(messages):
            await opened.wait()
        return repeat_facts(messages)

    monkeypatch.setattr(jobs, "_BUSY", 5)
    opened, threads = asyncio.Event(), threading.active_count()
    gate.holds = lambda text: "FACT-a" not in text
    writer = {"async": awaitable, "function": gate, "chat model": Scripted(reply=gate)}[form]
    window = summarising(writer, budget=400)
    lists = ([*chat(20, tag=str(user)), QUESTION] for user in range(60))
    turns = [asyncio.create_task(window.afit(messages)) for messages in lists]
    await until(lambda: len(gate.requests) == 60)

    assert (await window.wrap(Scripted()).ainvoke("Hi")).text == "All right then."
    assert (await window.afit(LONG)).summary == "Facts: FACT-a"
    assert form != "async" or threading.active_count() - threads < 40
    assert not any(t.done() for t in turns)
    opened.set()
    gate.opened.set()
    assert not any(fit.warnings for fit in await asyncio.gather(*turns))


def test_work_ahead_of_the_cut_is_bounded(gate, monkeypatch):
    monkeypatch.setattr(jobs, "_BUSY", 3)
    model = summarising(gate).wrap(Scripted())
    for user in range(10):
        model.invoke([*chat(22, tag=f"{user} "), QUESTION])
    gate.opened.set()
    assert wait_for_summaries(10) and len(gate.requests) == 3


@both
async def test_a_summariser_may_use_the_same_window_on_the_same_conversation(asynchronous):
    def write(messages):
        window.fit(LONG)
        return window.wrap(Scripted(reply=repeat_facts)).invoke([messages[-1].text[:200]])

    window = summarising(write, timeout=None)
    assert (await fit(window, LONG, asynchronous)).summary == "Facts: FACT-a"


async def test_a_blocking_turn_does_not_wait_for_the_loop_that_it_blocks(gate):
    gate.holds = lambda _: len(gate.requests) == 1
    fits = []
    chain = stored_chain(gate, InMemoryStore(), on_fit=fits.append, timeout=None)
    chain.store.append("ana", LONG[:-1])
    turn = asyncio.create_task(chain.ainvoke("Hi", session()))
    await until(gate.entered.is_set)
    chain.invoke("Hi", session())
    assert fits[0].summary == "Facts: FACT-a"
    gate.opened.set()
    await turn


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_job(gate):
    parent = os.getpid()
    gate.holds = lambda _: os.getpid() == parent
    window = summarising(gate, timeout=1)
    assert window.fit(LONG).warnings
    if not (child := os.fork()):
        try:
            os._exit(window.fit(LONG).summary != "Facts: FACT-a")
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_calls_that_hang_do_not_stop_the_process_from_exiting():
    program = """
import time
from langchain_tokenwindow import Summarize, TokenWindow
strategy = Summarize(lambda messages: time.sleep(3600), timeout=0.2)
window = TokenWindow("gpt-4o", strategy=strategy, max_input_tokens=400)
assert window.fit(["one two three"] * 200).warnings
"""
    done = subprocess.run([sys.executable, "-c", program], timeout=50, capture_output=True)
    assert done.returncode == 0 and b"Traceback" not in done.stderr
