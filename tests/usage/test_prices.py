from decimal import Decimal, localcontext

import genai_prices
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage

from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from langchain_tokenwindow.usage.prices import Price
from tests.usage.calls import QUESTION, record, result

MILLION = 1_000_000


def test_cached_input_has_its_own_price(usage):
    call = record(usage, result(1000, 100, input_token_details={"cache_read": 400}))
    assert call.cost == Decimal(600 * 150 + 400 * 75 + 100 * 600) / 1000 / MILLION


def test_a_long_prompt_is_priced_at_its_tier_call_by_call(usage):
    short, long = (record(usage, result(n, 1), model="gpt-5.4") for n in (200_000, 400_000))
    assert long.cost > 3 * short.cost
    assert usage.total.cost == short.cost + long.cost


def test_the_tier_that_served_the_call_sets_its_price(server, usage, config):
    reported = {
        "prompt_tokens": 1000,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens": 100,
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    for tier in ("flex", "default", "priority"):
        server.send_usage(reported, service_tier=tier)
        list(server.openai("gpt-5.4", service_tier="priority").stream(QUESTION, config))
    for call in usage.calls:
        counts = genai_prices.Usage(input_tokens=1000, output_tokens=100)
        context = {"service_tier": call.service_tier}
        listed = genai_prices.calc_price(counts, "gpt-5.4", price_context=context)
        assert call.cost == listed.total_price
    assert [call.service_tier for call in usage.calls] == ["flex", "default", "priority"]


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropic_s_cache_reads_and_writes(server, usage, config, streamed):
    reported = {
        "input_tokens": 100,
        "output_tokens": 10,
        "cache_read_input_tokens": 1000,
        "cache_creation_input_tokens": 500,
        "cache_creation": {"ephemeral_5m_input_tokens": 200, "ephemeral_1h_input_tokens": 300},
    }
    text = {"type": "text", "text": "Hi"}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "content": [text]}
    message |= {"model": "claude-haiku-4-5-20251001", "stop_reason": "end_turn", "usage": reported}
    events = [
        {"type": "message_start", "message": {**message, "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": text},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": reported},
        {"type": "message_stop"},
    ]
    server.answer = lambda _: events if streamed else message
    model = ChatAnthropic(model="claude-haiku-4-5", base_url=server.url, api_key="test")
    model.invoke(QUESTION, config, **({"stream": True} if streamed else {}))
    [call] = usage.calls
    assert (call.input_tokens, call.cached_input_tokens, call.cache_write_tokens) == (
        1600,
        1000,
        500,
    )
    assert call.cost == Decimal(100 + 1000 // 10 + 200 * 5 // 4 + 300 * 2 + 10 * 5) / MILLION


@pytest.mark.parametrize(
    ("provider", "model"),
    [("openai", "my-model"), ("ollama", "deepseek-r1"), ("google_genai", "gemma-3"), (None, "x")],
)
def test_an_unknown_model_has_no_cost(usage, provider, model):
    assert record(usage, model=model, provider=provider).cost is None


@pytest.mark.parametrize(
    ("url", "model", "seller"),
    [
        ("https://api.groq.com/openai/v1", "llama-3.3-70b-versatile", "groq"),
        ("http://localhost:4000", "OpenAI/GPT-4o", "openai"),
        ("http://localhost:4000", "claude-haiku-4-5", "anthropic"),
        ("http://localhost:8000", "gpt-oss-120b", None),
        ("http://localhost:8000", "deepseek-chat", None),
    ],
)
def test_the_address_says_whose_prices_apply(usage, url, model, seller):
    about = {"invocation_params": {"model": model}, "metadata": {"ls_provider": "openai"}}
    serialized = {"kwargs": {"openai_api_base": url}}
    usage.on_chat_model_start(serialized, [[HumanMessage("Hi")]], run_id=1, **about)
    usage.on_llm_end(result(10, 5), run_id=1)
    counts = genai_prices.Usage(input_tokens=10, output_tokens=5)
    listed = seller and genai_prices.calc_price(counts, model.split("/")[-1], provider_id=seller)
    assert usage.total.cost == (listed and listed.total_price)


@pytest.mark.parametrize(
    ("provider", "model", "dollars"),
    [
        ("amazon_bedrock", "us.anthropic.claude-haiku-4-5-20251001-v1:0", "0.11"),
        ("proxy", "Anthropic/Claude-Haiku-4.5", "0.1"),
        ("proxy", "openai:gpt-4o-mini", "0.015"),
        ("proxy", "openai/ft:gpt-4o-mini-2024-07-18:acme::a1", "0.03"),
    ],
)
def test_a_listed_price_is_found_under_any_spelling(usage, provider, model, dollars):
    reply = result(100_000, 0)
    reply.generations[0][0].message.content = reply.generations[0][0].text = ""
    assert record(usage, reply, model=model, provider=provider).cost == Decimal(dollars)


def test_a_total_with_an_unpriced_call_has_no_cost_but_shows_what_is_known(usage):
    priced = record(usage)
    record(usage, model="my-model")
    total = usage.total
    assert (total.cost, total.known_cost, total.unpriced_calls) == (None, priced.cost, 1)
    assert usage.by("model")["gpt-4o-mini"].cost == priced.cost


@pytest.mark.parametrize("name", ["prod-chat", "GPT-4o", "gpt-4o-2024-08-06"])
def test_own_prices_win(server, name):
    usage = TokenUsageCallbackHandler(prices={name: {"input": 0.1, "output": "2"}})
    server.model = "gpt-4o-2024-08-06"
    server.send_usage({"prompt_tokens": 30, "completion_tokens": 1})
    server.azure().invoke(QUESTION, {"callbacks": [usage]})
    assert usage.total.cost == Decimal("0.000005")


def test_own_prices_cover_the_cache_and_may_be_zero():
    own = Price(input=10, output=20, cached_input=1, cache_write=100)
    usage = TokenUsageCallbackHandler(prices={"mine": own, "free": Price(input=0, output=0)})
    reply = result(10, 1, input_token_details={"cache_read": 3, "cache_creation": 2})
    assert record(usage, reply, model="mine").cost == Decimal(50 + 20 + 3 + 200) / MILLION
    assert record(usage, model="free").cost == 0
    assert record(usage, model="mine-mini").cost is None


@pytest.mark.parametrize("rate", [-1, "cheap", float("nan"), None, True])
def test_a_bad_price_is_refused(rate):
    with pytest.raises(ValueError, match="dollars per million"):
        Price(input=rate, output=1)


def test_a_price_of_the_wrong_kind_is_refused():
    with pytest.raises(TypeError, match="'mine' must be Price"):
        TokenUsageCallbackHandler(prices={"mine": 3})


def test_the_application_s_decimal_precision_does_not_round_the_bill(usage):
    with localcontext(prec=2):
        for _ in range(3):
            record(usage, result(1230, 1))
    assert usage.total.cost == Decimal("0.0005553")


@given(
    st.sampled_from(["gpt-4o", "gpt-realtime", "gpt-5.6", "claude-haiku-4-5", "gemini-2.5-flash"]),
    st.lists(st.integers(-5, 200), min_size=6, max_size=6),
)
def test_details_that_do_not_add_up_still_get_a_price(model, numbers):
    kinds = ("cache_read", "cache_creation", "ephemeral_1h_input_tokens", "audio")
    reply = result(
        100,
        100,
        input_token_details=dict(zip(kinds, numbers, strict=False)),
        output_token_details={"audio": numbers[4], "reasoning": numbers[5]},
    )
    assert record(TokenUsageCallbackHandler(), reply, model=model).cost > 0


@pytest.mark.parametrize(
    ("key", "model"),
    [
        ("gpt-4o", "openai/gpt-4o"),
        ("openai:gpt-4o", "gpt-4o"),
        ("gpt-4o-2024-08-06", "gpt-4o"),
        ("llama3.2", "llama3.2:latest"),
        ("gpt-3.5-turbo", "gpt-35-turbo"),
        ("claude-sonnet-4.5", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ("claude-sonnet-4-5", "claude-sonnet-4-5@20250929"),
    ],
)
def test_your_own_price_is_found_under_any_spelling(server, key, model):
    prices = {"other/gpt-4o-2024-05-13": Price(input=9, output=9), key: Price(input=1, output=0)}
    usage = TokenUsageCallbackHandler(prices=prices)
    server.openai(model).invoke("Hello", {"callbacks": [usage]})
    assert usage.total.cost * 10**6 == usage.total.input_tokens
