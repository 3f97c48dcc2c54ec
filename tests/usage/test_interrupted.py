"""Calls that are cancelled, dropped, refused or never ended."""

import asyncio
import gc
from datetime import timedelta
from itertools import islice

import openai
import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessageChunk

from langchain_tokenwindow.usage import tracker
from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from tests.support.server import Refused
from tests.support.versions import needs
from tests.usage.calls import ANSWER, QUESTION, WAYS, billed, count, result, start, tokens
from tests.usage.test_reported import Scripted

SAID = ANSWER[:21]  # What the first four events of a chat stream carry.


@pytest.fixture(autouse=True)
def long_reply(server):
    server.reply = ANSWER


async def cancel_once(ready, work):
    task = asyncio.ensure_future(work)
    async with asyncio.timeout(20):
        while not ready():
            await asyncio.sleep(0.005)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def drain(stream):
    async for _ in stream:
        pass


async def drain_protocol(opening):
    # Only leaving the block is sure to stop the graph.
    async with await opening as stream:
        await drain(stream)


@pytest.mark.parametrize("how", ["close", "forget"])
def test_a_stream_closed_early_records_what_arrived(server, usage, config, how):
    stream = server.openai().stream(QUESTION, config)
    list(islice(stream, 4))
    if how == "close":
        stream.close()
    del stream
    [call] = usage.calls
    assert tokens(call) == (billed(server)[0], count(SAID))
    assert (call.status, call.estimated, call.lower_bound) == ("cancelled", True, True)


REPORTS_CANCEL = needs("langchain-core", "1.9.2", "tells no callback of a cancelled ainvoke")


@pytest.mark.filterwarnings("ignore:.*version=.v3.*deprecated")
@pytest.mark.parametrize(
    "way",
    [
        "astream",
        *(pytest.param(w, marks=REPORTS_CANCEL) for w in ("ainvoke", "agent", "agent v3")),
    ],
)
async def test_a_cancelled_task_records_what_arrived(server, usage, config, way):
    server.cut, server.stall = 4, True
    model = server.openai(streaming=True)
    agent, state = create_agent(model), {"messages": [QUESTION]}
    work = {
        "ainvoke": lambda: model.ainvoke(QUESTION, config),
        "astream": lambda: drain(model.astream(QUESTION, config)),
        "agent": lambda: drain(agent.astream(state, config, stream_mode="messages")),
        "agent v3": lambda: drain_protocol(agent.astream_events(state, config, version="v3")),
    }[way]()
    await cancel_once(lambda: usage.total.output_tokens == count(SAID), work)
    await cancel_once(lambda: usage.calls, asyncio.sleep(60))
    [call] = usage.calls
    assert (call.status, tokens(call)) == ("cancelled", (billed(server)[0], count(SAID)))


@REPORTS_CANCEL
async def test_a_call_cancelled_while_it_waits_records_its_prompt(server, usage, config):
    server.cut, server.stall = 0, True
    await cancel_once(server.stalled.is_set, server.openai().ainvoke(QUESTION, config))
    assert tokens(usage.total) == (billed(server)[0], 0) and usage.total.lower_bound


def test_a_call_that_times_out_records_its_prompt(server, usage, config):
    server.cut, server.stall = 0, True
    with pytest.raises(openai.APITimeoutError):
        server.openai(timeout=(20, 0.05)).invoke(QUESTION, config)
    assert tokens(usage.total) == (count(QUESTION) + 7, 0) and usage.total.lower_bound


@pytest.mark.parametrize(("responses", "cut"), [(False, 4), (True, 6)])
@pytest.mark.parametrize("way", [way for way in WAYS if way not in ("invoke", "ainvoke")])
def test_a_dropped_connection_records_what_arrived(server, usage, config, way, responses, cut):
    server.cut = cut
    with pytest.raises(Exception, match=r"(?i)connection"):
        WAYS[way](server.openai(use_responses_api=responses), QUESTION, config)
    [call] = usage.calls
    assert (call.status, tokens(call)) == ("failed", (billed(server)[0], count(SAID)))
    assert call.lower_bound and call.error


def test_a_stream_dropped_before_its_first_word_records_its_prompt(server, usage, config):
    server.cut = 1
    with pytest.raises(Exception, match=r"(?i)connection"):
        list(server.openai().stream(QUESTION, config))
    assert tokens(usage.total) == (billed(server)[0], 0)


def test_a_running_total_that_fell_behind_is_made_up(server, usage, config):
    def first_only(events):
        events[0]["usage"] = {"prompt_tokens": 500, "completion_tokens": 1}
        return events

    server.edit = first_only
    stream = server.openai().stream(QUESTION, config)
    list(islice(stream, 4))
    stream.close()
    assert tokens(usage.total) == (500, count(SAID)) and usage.total.estimated


@pytest.mark.parametrize("way", ["invoke", "astream", "events v3"])
@pytest.mark.parametrize("status", [400, 401, 429, 500])
def test_a_refused_request_records_no_tokens(server, usage, config, way, status):
    def refuse(_):
        raise Refused("No.", status=status)

    server.reply = refuse
    with pytest.raises(openai.APIStatusError):
        WAYS[way](server.openai(), QUESTION, config)
    [call] = usage.calls
    assert (call.status, call.total_tokens, call.cost, call.estimated) == ("failed", 0, 0, False)


def test_a_request_refused_inside_its_stream_records_no_tokens(server, usage, config):
    error = {"error": {"message": "Your input exceeds the context window of this model."}}
    server.edit = lambda events: [events[0], error]
    with pytest.raises(ContextOverflowError):
        list(server.openai(use_responses_api=True).stream(QUESTION, config))
    assert (usage.total.calls, usage.total.total_tokens) == (1, 0)


def test_a_server_that_hangs_up_without_answering_records_no_tokens(server, usage, config):
    server.cut = 0
    with pytest.raises(openai.APIConnectionError):
        server.openai().invoke(QUESTION, config)
    assert (usage.total.calls, usage.total.total_tokens) == (1, 0)


def test_a_reply_that_azure_filtered_records_its_prompt(server, usage, config):
    def filtered(body):
        body["choices"][0]["finish_reason"] = "content_filter"
        return body

    server.edit = filtered
    with pytest.raises(ValueError, match="content filter"):
        server.azure(model="gpt-4o").invoke(QUESTION, config)
    assert tokens(usage.total) == (billed(server)[0], 0) and usage.total.lower_bound


def walk_away(config):
    """LangChain reports no end for a protocol stream that is left half read."""
    model = Scripted(chunks=[AIMessageChunk(word) for word in ("One", " two", " three")])
    next(iter(model.stream_events(QUESTION, config, version="v3").text))
    gc.collect(0)


def test_a_run_that_never_ends_is_in_the_total_and_flush_records_it(usage, config):
    walk_away(config)
    before = usage.total
    assert before.input_tokens > 0 and before.output_tokens > 0 and not usage.calls
    usage.flush()
    assert [call.status for call in usage.calls] == ["abandoned"]
    assert usage.total.input_tokens == before.input_tokens and usage.total.calls == 1


@pytest.mark.parametrize("limit", [("MAX_OPEN_RUNS", 1), ("MAX_RUN_TIME", timedelta(0))])
def test_runs_that_never_end_do_not_pile_up(usage, config, monkeypatch, limit):
    monkeypatch.setattr(tracker, *limit)
    for _ in range(5):
        walk_away(config)
    assert (len(usage.calls), len(usage.running), usage.total.calls) == (4, 1, 5)


def test_a_run_that_was_given_up_on_is_billed_if_it_ends(usage, monkeypatch):
    monkeypatch.setattr(tracker, "MAX_OPEN_RUNS", 1)
    for run_id in [start(usage, user="ana") for _ in range(3)]:
        usage.on_llm_end(result(10, 5), run_id=run_id)
    assert tokens(usage.total) == tokens(usage.of("user", "ana")) == (30, 15)


@pytest.mark.parametrize("reports_usage", [True, False])
@pytest.mark.parametrize("interruption", ["flush", "limit"])
def test_a_stream_that_goes_on_after_it_was_recorded_is_billed_in_full(
    server, monkeypatch, reports_usage, interruption
):
    saved = {}
    usage = TokenUsageCallbackHandler(on_call=lambda call: saved.setdefault(call.run_id, call))
    server.reply, server.usage = ANSWER, reports_usage
    stream = server.openai(stream_usage=True).stream(QUESTION, {"callbacks": [usage]})
    next(stream), next(stream)
    if interruption == "flush":
        usage.flush()
        usage.flush()
    else:
        monkeypatch.setattr(tracker, "MAX_OPEN_RUNS", 1)
        start(usage)
    list(stream)
    first, rest = saved.values()
    assert (first.status, rest.status, rest.corrects) == ("abandoned", "ok", first.run_id)
    assert first + rest == usage.total
    sent, received = billed(server)
    assert (usage.total.calls, tokens(usage.total)) == (1, (sent, received))
    assert usage.total.cost * 10**8 == 15 * sent + 60 * received
