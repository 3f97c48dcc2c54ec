"""The provider's usage wins, and is taken once."""

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_openai import OpenAI
from pydantic import BaseModel

from tests.support.server import Refused
from tests.usage.calls import ANSWER, QUESTION, WAYS, billed, count, tokens


class Scripted(BaseChatModel):
    """Streams the given chunks, and like many providers tells the run manager nothing."""

    chunks: list
    _llm_type = "scripted"

    def _generate(self, *_, **__):
        raise NotImplementedError

    def _stream(self, *_, **__):
        return (ChatGenerationChunk(message=chunk) for chunk in self.chunks)


def chunk(text, sent, received):
    usage = {"input_tokens": sent, "output_tokens": received, "total_tokens": sent + received}
    return AIMessageChunk(text, usage_metadata=usage)


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_reported_usage_wins(server, usage, config, way, responses):
    server.surcharge, server.reply = 1000, ANSWER
    WAYS[way](server.openai(use_responses_api=responses), QUESTION, config)
    [call] = usage.calls
    assert tokens(call) == tokens(usage.total) == billed(server)
    assert (call.status, call.model, call.estimated) == ("ok", "gpt-4o-mini", False)
    assert not call.lower_bound and not usage.running


@pytest.mark.parametrize("way", ["stream", "streaming invoke", "events v3"])
def test_a_running_total_is_counted_once(server, usage, config, way):
    def on_every_chunk(events):
        for number, event in enumerate(events[:-1]):
            event["usage"] = {"prompt_tokens": 50, "completion_tokens": number}
        events[-2]["usage"]["completion_tokens"] = 99
        return events

    server.reply, server.edit = ANSWER, on_every_chunk
    WAYS[way](server.openai(), QUESTION, config)
    assert tokens(usage.total) == (50, 99) and not usage.total.estimated


@pytest.mark.parametrize("way", ["stream", "events v3"])
def test_increments_are_added_up(usage, config, way):
    model = Scripted(chunks=[chunk("a", 20, 1), chunk("b", 0, 2), chunk("c", 0, 2)])
    WAYS[way](model, QUESTION, config)
    assert tokens(usage.total) == (20, 5) and not usage.total.estimated


def test_another_provider_s_running_total_is_counted_once(usage, config):
    list(Scripted(chunks=[chunk("a", 20, 1), chunk("b", 20, 2)]).stream(QUESTION, config))
    assert tokens(usage.total) == (20, 2)


@pytest.mark.parametrize("way", ["invoke", "stream"])
@pytest.mark.parametrize(("sent", "received"), [(0, 0), (None, None), (77, 0), (0, 77)])
def test_a_side_reported_as_zero_is_counted(server, usage, config, way, sent, received):
    server.reply = ANSWER
    server.send_usage({"prompt_tokens": sent, "completion_tokens": received})
    WAYS[way](server.openai(), QUESTION, config)
    prompt, completion = billed(server)
    assert tokens(usage.total) == (sent or prompt, received or completion)
    assert usage.total.estimated


def test_an_empty_reply_may_cost_nothing(server, usage, config):
    server.reply = ""
    server.openai().invoke(QUESTION, config)
    assert usage.total.output_tokens == 0 and not usage.total.estimated


def test_reasoning_left_out_of_the_completion_is_still_output(server, usage, config):
    server.send_usage({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115})
    server.openai().invoke(QUESTION, config)
    assert tokens(usage.total) == (10, 105)


@pytest.mark.parametrize("way", ["invoke", "stream", "events v3"])
@pytest.mark.parametrize("tier", ["default", "flex", "priority"])
def test_details_are_kept(server, usage, config, way, tier):
    reported = {
        "prompt_tokens": 2000,
        "completion_tokens": 300,
        "prompt_tokens_details": {"cached_tokens": 1024, "cache_write_tokens": 512},
        "completion_tokens_details": {"reasoning_tokens": 256},
    }
    server.send_usage(reported, service_tier=tier)
    WAYS[way](server.openai("gpt-5"), QUESTION, config)
    [call] = usage.calls
    assert (call.cached_input_tokens, call.cache_write_tokens) == (1024, 512)
    assert (call.reasoning_tokens, call.service_tier, call.lower_bound) == (256, tier, False)


def test_several_choices_share_one_bill(server, usage, config):
    server.edit = lambda body: {**body, "choices": body["choices"] * 3}
    server.openai(n=3).invoke(QUESTION, config)
    assert tokens(usage.total) == billed(server)


@pytest.mark.parametrize("reported", [True, False])
@pytest.mark.parametrize("way", ["invoke", "ainvoke", "streaming invoke"])
def test_a_cache_hit_costs_nothing(server, usage, config, way, reported):
    server.usage = reported
    model = server.openai(cache=InMemoryCache())
    for _ in range(3):
        WAYS[way](model, QUESTION, config)
    assert [call.status for call in usage.calls] == ["ok", "cached", "cached"]
    assert tokens(usage.total) == billed(server)
    assert usage.total.cost == usage.calls[0].cost > 0


def test_a_reply_that_is_reused_before_it_is_reported_is_still_billed(server, usage):
    model = server.openai(cache=InMemoryCache())
    model.generate([[HumanMessage(QUESTION)]] * 2, callbacks=[usage])
    assert len(server.calls) == 1
    assert tokens(usage.total) == billed(server)


@pytest.mark.parametrize("responses", [False, True])
def test_a_reply_that_fails_validation_was_billed(server, usage, config, responses):
    class Forecast(BaseModel):
        degrees: int

    server.reply, server.surcharge = '{"degrees": "warm"}', 100
    model = server.openai(use_responses_api=responses).with_structured_output(Forecast)
    with pytest.raises(ValueError, match="degrees"):
        model.invoke(QUESTION, config)
    [call] = usage.calls
    assert (tokens(call), call.status, call.estimated) == (billed(server), "failed", False)
    assert not call.lower_bound


def test_retries_and_fallbacks_bill_only_what_was_served(server, usage, config):
    def reply(call):
        if call.body["model"] == "gpt-4o":
            raise Refused("Slow down.", status=429)
        return ANSWER

    server.reply = reply
    first = server.openai("gpt-4o").with_retry(stop_after_attempt=2, wait_exponential_jitter=False)
    first.with_fallbacks([server.openai()]).invoke(QUESTION, config)
    assert [call.status for call in usage.calls] == ["failed", "failed", "ok"]
    assert usage.by("model")["gpt-4o"].total_tokens == 0
    assert tokens(usage.total) == (server.calls[-1].prompt_tokens, count(ANSWER))


@pytest.mark.parametrize("reported", [True, False])
def test_a_batch_of_text_completions_is_billed_once(server, usage, config, reported):
    choices = [{"index": i, "text": ANSWER, "finish_reason": "stop"} for i in range(2)]
    bill = {"prompt_tokens": 70, "completion_tokens": 80, "total_tokens": 150} if reported else {}
    server.answer = lambda _: {"choices": choices, "usage": bill}
    OpenAI(base_url=server.url, api_key="test").batch([QUESTION] * 2, config)
    assert usage.total.calls == 2 and usage.total.estimated != reported
    if reported:
        assert tokens(usage.total) == (70, 80)
    else:
        assert usage.total.input_tokens == 2 * usage.calls[0].input_tokens > 0
