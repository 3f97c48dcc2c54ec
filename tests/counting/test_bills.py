"""Counts against what was really billed."""

from functools import cache

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage

from benchmarks import recorded
from langchain_tokenwindow.counting.counter import TokenCounter
from tests.counting.samples import call, image_url, weather
from tests.support import data
from tests.support.chats import is_exact

counter = cache(TokenCounter)


@pytest.mark.parametrize(
    ("model", "messages", "billed"),
    [
        ("gpt-3.5-turbo-0613", [("user", "Identify")], 9),
        (
            "gpt-35-turbo-0301",
            [
                ("system", "あなたは優秀なアシスタントです。"),
                ("user", "こんにちは！"),
                ("assistant", "こんにちは。何か質問はありますか？"),
                ("user", "Azureについて教えてください。"),
            ],
            65,
        ),
        (
            "gpt-35-turbo-0301",
            [
                ("user", "こんにちは。"),
                (
                    "assistant",
                    "こんにちは！私はAIアシスタントです。何かお手伝いできることがありますか？",
                ),
                ("user", "お元気ですか？"),
            ],
            55,
        ),
    ],
)
def test_billed_figures(model, messages, billed):
    assert counter(model).count(messages) == counter(model)(messages) == billed


@pytest.mark.parametrize(
    ("name", "api", "least"),
    [
        ("openai", "chat", 0.99),
        ("openai", "responses", 0.93),
        ("openai_more", "chat", 0.97),
        ("openai_more", "responses", 0.95),
    ],
)
def test_recorded_requests_are_exact_or_within_the_margin(name, api, least):
    rows = data.rows(f"usage/{name}.jsonl.xz")
    hits = []
    for row in (row for row in rows if row["api"] == api and row["kind"] != "opaque"):
        model, bill = counter(row["model"]), recorded.prompt_bill(row)
        count = model.count_request(row["request"])
        hits.append(count == bill)
        assert bill <= count + model.limits.window // 100
    assert sum(hits) / len(hits) >= least


def test_recorded_files_audio_and_linked_pictures_are_never_short():
    kinds = {"file", "audio", "image_url"}
    rows = [r for r in data.rows("usage/openai.jsonl.xz") if kinds & set(r.get("opaque_why", ()))]
    assert rows
    for row in rows:
        assert counter(row["model"]).count_request(row["request"]) >= recorded.prompt_bill(row)


@pytest.mark.parametrize(
    ("model", "block", "tokens"),
    [
        ("gpt-4o", image_url(1024, 1024), 765),
        ("gpt-4o", image_url(2048, 4096), 1105),
        ("gpt-4o", image_url(4096, 8192, detail="low"), 85),
        ("gpt-4o", image_url(5000, 1), 765),
        ("gpt-4o-mini", image_url(100, 100), 8500),
        ("gpt-5", image_url(640, 480), 350),
        ("gpt-4.1-mini", image_url(640, 480), 488),
        ("gpt-5-mini", image_url(1800, 2400), 1744),  # Shrinks to 33 by 44 patches.
        ("gpt-5.4", image_url(3200, 3200), 3001),
        ("gpt-5.4", image_url(3200, 3200, detail="original"), 12001),
    ],
)
def test_a_picture_costs_by_its_size(model, block, tokens):
    count = counter(model).count
    assert count([HumanMessage([block])]) - count([HumanMessage("")]) == tokens
    assert is_exact(counter(model), [HumanMessage([block])])


def test_text_parts_are_joined_before_they_are_tokenised():
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    assert counter("gpt-4o").count([HumanMessage(parts)]) == counter("gpt-4o").count("Hello")


def test_a_name_is_billed():
    assert counter("gpt-4o").count([HumanMessage("Hello", name="Ana")]) == 10
    assert counter("gpt-3.5-turbo-0301").count([HumanMessage("Hello", name="Ana")]) == 9


@pytest.mark.parametrize(
    ("model", "request_", "tokens"),
    [
        ("gpt-4o", {}, 2),
        ("gpt-4o", {"tools": [weather]}, 3),
        ("gpt-4o", {"use_responses_api": True}, 3),
        ("azure/gpt-4o", {}, 3),
        ("gpt-5.4", {}, 5),
        ("gpt-5.4", {"reasoning_effort": "high"}, 11),
        ("gpt-5.4", {"use_responses_api": True}, 6),
    ],
)
def test_a_text_reply(model, request_, tokens):
    assert counter(model).count_reply(AIMessage("Hello there"), **request_) == tokens


def test_a_reply_that_was_cut_off_has_no_closing_tokens():
    reply = AIMessage("Hello there", response_metadata={"finish_reason": "length"})
    assert counter("gpt-5").count_reply(reply) == 2


def test_a_reply_that_calls():
    model, reply = counter("gpt-4o"), AIMessage("", tool_calls=[call(city="Oslo")])
    arguments = model.count_text('{"city":"Oslo"}')
    free = model.count_text(" to=functions.weather") + arguments + 4
    assert model.count_reply(reply, tools=[weather]) == free
    assert model.count_reply(reply, tools=[weather], tool_choice="weather") == arguments
    chunk = {"name": "weather", "args": '{"city":"Oslo"}', "id": "c1", "index": 0}
    assert model.count_reply(AIMessageChunk("", tool_call_chunks=[chunk]), tools=[weather]) == free
