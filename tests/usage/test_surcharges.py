"""Charges beyond plain tokens, through the providers' own clients. Rates are the published ones."""

from decimal import Decimal

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_google_genai import ChatGoogleGenerativeAI

from langchain_tokenwindow import TokenWindow
from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from langchain_tokenwindow.usage.picture import timeline
from langchain_tokenwindow.usage.prices import Price
from tests.support.versions import needs
from tests.usage.calls import QUESTION, WAYS, tokens

TEXT = {"type": "text", "text": "Hi"}
COMPACTION = {"type": "compaction", "content": "Earlier."}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
FAST = {"model_kwargs": {"speed": "fast"}, "betas": ["fast-mode-2026-02-01"]}
STREAMS = ["stream", "events v3"]


def claude(server, reported=(), blocks=(), model="claude-opus-5", **options):
    """Opus costs $5 in and $25 out for a million tokens, so the plain call here is $0.0075."""
    usage = {"input_tokens": 1000, "output_tokens": 100, **dict(reported)}
    content = [*blocks, TEXT]
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": model}
    message |= {"content": content, "stop_reason": "end_turn", "usage": usage}
    events = [{"type": "message_start", "message": {**message, "content": []}}]
    for index, block in enumerate(content):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        if block is COMPACTION:
            delta = {"type": "compaction_delta", "content": block["content"]}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    # The last event has the counts, and not the speed, the region or the cache's lifetimes.
    last = {k: v for k, v in usage.items() if k not in ("speed", "inference_geo", "cache_creation")}
    events.append({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last})
    events.append({"type": "message_stop"})
    server.answer = lambda call: events if call.body.get("stream") else message
    return ChatAnthropic(model=model, base_url=server.url, api_key="test", max_tokens=99, **options)


def priced(usage):
    return usage.cost, usage.lower_bound


@pytest.mark.parametrize("way", ["invoke", *STREAMS])
@pytest.mark.parametrize(
    ("reported", "options", "dollars"),
    [
        ({"inference_geo": "global"}, {}, "0.0075"),
        ({"speed": "fast"}, FAST, "0.015"),
        ({"inference_geo": "us"}, {"inference_geo": "us"}, "0.00825"),
        ({"speed": "fast", "inference_geo": "us"}, {**FAST, "inference_geo": "us"}, "0.0165"),
    ],
)
def test_fast_mode_and_us_inference(server, usage, config, way, reported, options, dollars):
    WAYS[way](claude(server, reported, **options), QUESTION, config)
    assert priced(usage.total) == (Decimal(dollars), False)


def test_what_was_served_outranks_what_was_asked_for(server, usage, config):
    served = {"speed": "standard", "inference_geo": "us"}  # The region is the workspace's default.
    reply = claude(server, served, **FAST).invoke(QUESTION, config)
    assert usage.total.cost == timeline([reply]).total.cost == Decimal("0.00825")


def test_fast_mode_without_a_listed_rate_is_a_lower_bound(server, usage, config):
    claude(server, {"speed": "fast"}, model="claude-opus-4-6", **FAST).invoke(QUESTION, config)
    assert priced(usage.total) == (Decimal("0.0075"), True)


def iteration(kind, sent, received, **more):
    cache = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    return {"type": kind, "input_tokens": sent, "output_tokens": received, **cache, **more}


COMPACTED = {
    "iterations": [
        iteration("compaction", 80_000, 2000, cache_read_input_tokens=100_000),
        iteration("message", 1000, 100),
    ]
}


def test_a_compaction_is_added_to_its_call(server, usage, config):
    reply = claude(server, COMPACTED, [COMPACTION], betas=["compact"]).invoke(QUESTION, config)
    assert (tokens(usage.total), usage.total.cached_input_tokens) == ((181_000, 2100), 100_000)
    assert priced(usage.total) == (Decimal("0.5075"), False)  # 0.40 + 0.05 + 0.05 + 0.0075
    assert timeline([reply]).total == usage.total


def test_an_advisor_is_priced_as_its_own_model(server):
    advice = iteration("advisor_message", 2000, 200, model="claude-opus-5")
    usage = TokenUsageCallbackHandler(prices={"claude-haiku-4-5": Price(input=0, output=0)})
    model = claude(server, {"iterations": [advice]}, model="claude-haiku-4-5", betas=["advisor"])
    model.invoke(QUESTION, {"callbacks": [usage]})
    assert usage.total.cost == Decimal("0.015")


def test_claude_s_searches_cost_a_cent_each_in_any_region(server, usage, config):
    reported = {"server_tool_use": {"web_search_requests": 3}, "inference_geo": "us"}
    claude(server, reported, [SEARCH]).invoke(QUESTION, config)
    assert priced(usage.total) == (Decimal("0.03825"), False)


@pytest.mark.parametrize("way", STREAMS)
@pytest.mark.parametrize("block", [COMPACTION, SEARCH])
def test_a_stream_loses_the_figures_for_such_work(server, usage, config, way, block):
    WAYS[way](claude(server, COMPACTED, [block], betas=["compact"]), QUESTION, config)
    assert priced(usage.total) == (Decimal("0.0075"), True)


@pytest.mark.parametrize("way", ["invoke", *STREAMS])
@pytest.mark.parametrize("ttl", ["5m", "1h"])
def test_a_stream_loses_the_lifetime_of_its_cache_writes(server, usage, config, way, ttl):
    lifetimes = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0}
    lifetimes[f"ephemeral_{ttl}_input_tokens"] = 2000
    model = claude(server, {"cache_creation_input_tokens": 2000, "cache_creation": lifetimes})
    marked = {**TEXT, "cache_control": {"type": "ephemeral", "ttl": ttl}}
    WAYS[way](model, [HumanMessage([marked])], config)
    dollars = "0.0275" if (ttl, way) == ("1h", "invoke") else "0.02"
    assert priced(usage.total) == (Decimal(dollars), ttl == "1h" and way != "invoke")


def gemini(server, model, part, prompt_counts=(100,)):
    def response(sent, last):
        candidate = {"content": {"role": "model", "parts": [part]}}
        counts = {"promptTokenCount": sent, "candidatesTokenCount": 1290 if last else 1}
        return {
            "candidates": [{**candidate, "finishReason": "STOP"} if last else candidate],
            "usageMetadata": {**counts, "totalTokenCount": sum(counts.values())},
            "modelVersion": model,
        }

    events = [response(n, at == len(prompt_counts)) for at, n in enumerate(prompt_counts, 1)]
    server.answer = lambda call: events if "stream" in call.path else events[-1]
    return ChatGoogleGenerativeAI(model=model, base_url=server.url, api_key="test")


@pytest.mark.parametrize("way", ["invoke", *STREAMS])
@pytest.mark.parametrize("drawn", [True, False])
def test_gemini_s_pictures_make_a_lower_bound(server, usage, config, way, drawn):
    part = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}} if drawn else {"text": "Hi"}
    WAYS[way](gemini(server, "gemini-2.5-flash-image", part), QUESTION, config)
    assert tokens(usage.total) == (100, 1290)
    assert priced(usage.total) == (Decimal("0.003255"), drawn)


def test_sound_sent_to_gemini_makes_a_lower_bound(server, usage, config):
    sound = HumanMessage([{"type": "audio", "base64": "AAAA", "mime_type": "audio/wav"}])
    gemini(server, "gemini-2.5-flash", {"text": "Hi"}).invoke([sound], config)
    assert usage.total.lower_bound


@pytest.mark.parametrize("counts", [(100, 100, 90), (100, 100, 600)])
def test_gemini_s_last_count_of_the_prompt_stands(server, usage, config, counts):
    list(gemini(server, "gemini-2.5-flash", {"text": "Hi"}, counts).stream(QUESTION, config))
    assert tokens(usage.total) == (counts[-1], 1290)


@needs("langchain-openai", "1.8.8", "reports cache writes")
@pytest.mark.parametrize(
    ("ttl", "mark", "dollars", "lower_bound"),
    [
        ("30m", None, "0.025", False),
        ("12h", None, "0.05", False),
        ("12h", "30m", "0.025", True),  # The usage does not say how much went under each.
        ("30m", "12h", "0.025", True),
    ],
)
def test_openais_twelve_hour_cache(server, usage, config, ttl, mark, dollars, lower_bound):
    """On gpt-6.2-sol a million tokens cost $2.50 to write for 30 minutes, and $5 for 12 hours."""
    written = {"cached_tokens": 0, "cache_write_tokens": 10_000}
    server.send_usage(
        {"prompt_tokens": 10_000, "completion_tokens": 100, "prompt_tokens_details": written}
    )
    point = {"prompt_cache_breakpoint": {"mode": "explicit", "ttl": mark}} if mark else {}
    model = server.openai("gpt-6.2-sol", use_responses_api=False, prompt_cache_options={"ttl": ttl})
    model.invoke([HumanMessage([TEXT | point])], config)
    assert priced(usage.total) == (Decimal(dollars) + Decimal("0.001"), lower_bound)


@needs("langchain-openai", "1.8.8", "reports cache writes")
@pytest.mark.parametrize(("ttl", "dollars"), [("30m", "0.026"), ("12h", "0.051")])
def test_a_timeline_prices_a_cache_write_by_its_lifetime(server, ttl, dollars):
    written = {"cached_tokens": 0, "cache_write_tokens": 10_000}
    server.send_usage(
        {"prompt_tokens": 10_000, "completion_tokens": 100, "prompt_tokens_details": written}
    )
    model = server.openai("gpt-6.2-sol", use_responses_api=False, prompt_cache_options={"ttl": ttl})
    reply = TokenWindow().wrap(model).invoke(QUESTION)
    assert priced(timeline([reply]).total) == (Decimal(dollars), False)
