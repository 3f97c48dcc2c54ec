"""Summaries are written before the cut that needs them."""

import asyncio
import re

import pytest
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver

from langchain_tokenwindow import InMemoryStore, RunnableWithMemory, TokenUsageCallbackHandler
from langchain_tokenwindow.middleware import TokenWindowMiddleware
from langchain_tokenwindow.strategies.jobs import await_summaries, wait_for_summaries
from tests.summarize.support import is_summary, repeat_facts, stored_chain, summarising
from tests.support.chats import Scripted, chat, prose, session, text_of

THREAD = {"configurable": {"session_id": "ana", "thread_id": "ana"}}


def conversation(kind, window, model):
    """A runnable from a question to its answer, which keeps the history."""
    if kind == "chain":
        return RunnableWithMemory(model, window)
    if kind == "agent":
        middleware = [TokenWindowMiddleware(window)]
        agent = create_agent(model, middleware=middleware, checkpointer=InMemorySaver())
        return RunnableLambda(lambda text: {"messages": [HumanMessage(text)]}) | agent
    messages = []
    ask = RunnableLambda(lambda text: messages.append(HumanMessage(text)) or messages)
    return ask | window.wrap(model) | messages.append


async def play(kind, asynchronous, **options):
    """The summariser's calls, how many of them a fit had to wait for, and the chat's requests."""
    writer, model = Scripted(reply=repeat_facts), Scripted(reply=prose(60))
    at_fit = []
    window = summarising(writer, on_fit=lambda _: at_fit.append(len(writer.requests)), **options)
    runnable, waited = conversation(kind, window, model), 0
    for turn in range(45):
        before, question = len(writer.requests), f"FACT-{turn} {prose(20, turn)}"
        if asynchronous:
            await runnable.ainvoke(question, THREAD)
            assert await await_summaries(10)
        else:
            runnable.invoke(question, THREAD)
            assert wait_for_summaries(10)
        waited += at_fit[-1] - before
    return len(writer.requests), waited, model.requests


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("kind", ["chain", "wrap", "agent"])
async def test_no_turn_waits_and_no_fact_is_missing(kind, asynchronous):
    calls, waited, requests = await play(kind, asynchronous)
    calls_at_the_cut, waited_at_the_cut, same = await play(kind, asynchronous, ahead=False)

    assert waited == 0 and waited_at_the_cut == calls_at_the_cut > 3
    assert calls <= calls_at_the_cut + 1
    facts = [len(set(re.findall(r"FACT-\d+", text_of(request)))) for request in requests]
    assert facts == list(range(1, 46))
    assert list(map(text_of, requests)) == list(map(text_of, same))


def test_a_bare_fit_starts_nothing():
    writer, messages = Scripted(), chat(40)
    window = summarising(writer)
    for end in range(1, 80, 2):
        if window.fit(messages[:end]).dropped:
            break
        assert wait_for_summaries(10) and not writer.requests


def test_the_cut_waits_for_the_call_that_is_under_way(gate):
    fits = []
    chain = stored_chain(gate, InMemoryStore(), on_fit=fits.append, timeout=None)
    chain.store.append("ana", chat(23, tag="FACT-a "))
    while not gate.entered.wait(0.05):
        chain.invoke(prose(40), session())
    assert not fits[-1].dropped
    chain.store.append("ana", chat(5))

    async def cut():
        turn = asyncio.create_task(chain.ainvoke("Hi", session()))
        await asyncio.sleep(0.1)
        assert not turn.done()
        gate.opened.set()
        await turn

    asyncio.run(cut())
    assert (fits[-1].summary, fits[-1].warnings) == ("Facts: FACT-a", [])
    assert sum("question 0" in request and "FACT-a q" in request for request in gate.requests) == 1


@pytest.mark.parametrize("kind", ["chain", "agent"])
async def test_it_is_billed_to_its_conversation_and_stays_out_of_the_events(server, kind):
    server.reply = lambda call: "Hidden gist." if is_summary(call) else prose(100)
    usage = TokenUsageCallbackHandler(group_by="user")
    runnable = conversation(kind, summarising(server.openai()), server.openai())

    async def linger(reply):
        await await_summaries(10)

    config, events = {**THREAD, "callbacks": [usage], "metadata": {"user": "ana"}}, []
    for _ in range(16):
        events += [e async for e in (runnable | linger).astream_events(prose(20), config)]

    assert usage.summaries.calls == sum(map(is_summary, server.calls)) > 0
    assert list(usage.by("user")) == ["ana"]
    assert not [event for event in events if "tokenwindow:summary" in event["tags"]]


def test_a_loop_for_each_request_costs_one_more_call_in_all():
    async def slow(messages):
        calls.append(messages)
        await asyncio.sleep(0.1)
        return repeat_facts(messages)

    async def request():
        await chain.ainvoke(prose(30), session())
        await asyncio.sleep(0.02)

    fits, calls = [], []
    chain = stored_chain(RunnableLambda(slow), InMemoryStore(), on_fit=fits.append)
    chain.store.append("ana", chat(20, tag="FACT-a "))
    for _ in range(40):
        asyncio.run(request())
    assert fits[-1].summary == "Facts: FACT-a" and not any(fit.warnings for fit in fits)
    assert wait_for_summaries(10)
    assert len({text_of(call) for call in calls}) >= len(calls) - 1 > 1


def test_an_agent_that_is_built_for_each_request_pays_for_each_summary_once():
    writer, saver, fits = Scripted(reply=repeat_facts), InMemorySaver(), []
    for turn in range(30):
        middleware = [TokenWindowMiddleware(summarising(writer, on_fit=fits.append))]
        agent = create_agent(Scripted(reply=prose(60)), middleware=middleware, checkpointer=saver)
        agent.invoke({"messages": [prose(20, turn)]}, THREAD)
        assert wait_for_summaries(10)
    assert 3 <= len(writer.requests) <= len({fit.dropped for fit in fits})
