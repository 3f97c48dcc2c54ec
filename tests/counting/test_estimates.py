"""Other providers: estimates that tighten, and calibration."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from langchain_tokenwindow.counting import TokenCounter, calibrate
from tests.counting.samples import weather


def billed(tokens):
    usage = {"input_tokens": tokens, "output_tokens": 1, "total_tokens": tokens + 1}
    return AIMessage("OK", usage_metadata=usage)


@pytest.mark.parametrize(("ratio", "hidden"), [(1.02, 0), (1.1, 300), (1.9, 0)])
def test_an_estimate_settles_just_above_the_bills(ratio, hidden):
    counter, chance, budgets = TokenCounter(None), random.Random(0), []
    for _ in range(200):
        raw = chance.randrange(5_000, 8_000)
        bill = round(raw * ratio * chance.uniform(0.99, 1.01)) + hidden
        counter.observe(billed(bill), raw)
        assert bill <= counter.meter().billed(raw) <= bill * 1.13
        budgets.append(counter.meter().raw(8_000))
    assert len(set(budgets)) <= 3


def test_short_requests_and_freak_bills_leave_the_ratio_alone():
    counter = TokenCounter(None)
    before = counter.meter().billed(10_000)
    for raw, bill in (20, 12), (5_000, 100), (500, 90_000), (500, 0):
        counter.observe(billed(bill), raw)
    assert counter.meter().billed(10_000) == before


def test_a_guess_that_was_too_high_does_not_tighten_the_estimate():
    counter = TokenCounter(None)
    meter = counter.meter()
    raw = sum(meter.costs([HumanMessage("word " * 3_000), HumanMessage([{"type": "video"}])]))
    before = meter.billed(10_000)
    counter.observe(billed(4_500), raw)
    assert meter.billed(10_000) == before


def test_an_exact_counter_ignores_bills():
    counter = TokenCounter("gpt-4o")
    counter.observe(billed(2_000), 1_000)
    assert counter.meter().billed(1_000) == 1_000


@given(st.integers(1, 9_000), st.integers(1, 9_000), st.integers(0, 10**6))
def test_raw_is_the_inverse_of_billed(counted, bill, limit):
    counter = TokenCounter(None)
    counter.observe(billed(bill), counted)
    meter = counter.meter()
    assert meter.billed(meter.raw(limit)) <= limit < meter.billed(meter.raw(limit) + 1)


class Templated(BaseChatModel):
    """Bills a token a character, inside a chat template that has a default system prompt."""

    _llm_type = "templated"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        tokens = 4 + sum(len(m.content) + (7 if m.type == "ai" else 6) for m in messages)
        tokens += 0 if messages[0].type == "system" else 21
        return ChatResult(generations=[ChatGeneration(message=billed(tokens))])


CONVERSATIONS = [
    [("user", "Where?")],
    [("system", "Be terse."), ("user", "Why?"), ("assistant", "Because."), ("user", "So?")],
    [*[("user", "The rain in Spain."), ("assistant", "Falls.")] * 9, ("user", "Really?")],
]


def test_with_its_tokenizer_a_calibrated_model_is_exact_for_text():
    model = Templated()
    counter = calibrate(model, tokenizer=list)
    for messages in CONVERSATIONS:
        assert counter.count(messages) == model.invoke(messages).usage_metadata["input_tokens"]
    assert counter.exact and counter.for_model(model).exact
    assert not counter.meter(tools=[weather]).exact


def test_without_it_the_ratio_is_measured():
    model, text = Templated(), "It was 12.5% in 2031, and the weather held. " * 50
    counter, bill = calibrate(model), model.invoke(text).usage_metadata["input_tokens"]
    assert not counter.exact
    assert TokenCounter(model).count(text) < bill <= counter.count(text) < 2 * bill


def test_calibration_names_a_deployment_and_finds_a_hidden_prompt(server):
    server.model = "gpt-4o"
    assert calibrate(server.azure().bind_tools([weather])).model_name == "gpt-4o"
    assert [("tools" in call.body) for call in server.calls] == [False] * 5
    server.surcharge = 40
    assert calibrate(server.azure()).count("Hello") == 48


def test_calibration_needs_a_model_that_reports_usage():
    with pytest.raises(ValueError, match="no token usage"):
        calibrate(FakeListChatModel(responses=["OK"]))
    with pytest.raises(TypeError, match="needs a chat model"):
        calibrate("gpt-4o")
