"""Calibration."""

import pytest
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from langchain_tokenwindow.counting.calibration import calibrate
from langchain_tokenwindow.counting.counter import TokenCounter
from tests.counting.samples import weather


def billed(tokens):
    usage = {"input_tokens": tokens, "output_tokens": 1, "total_tokens": tokens + 1}
    return AIMessage("OK", usage_metadata=usage)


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
    assert not counter.for_call(None, {"tools": [weather]}).exact


def test_without_it_the_ratio_is_measured():
    model, text = Templated(), "It was 12.5% in 2031, and the weather held. " * 50
    counter, bill = calibrate(model), model.invoke(text).usage_metadata["input_tokens"]
    assert not counter.exact
    assert TokenCounter(model).count(text) < bill <= counter.count(text) < 2 * bill


def test_calibration_keeps_a_familys_rules_and_changes_no_other_counter():
    class Claude(Templated):
        model: str = "claude-sonnet-4-5"

    before = TokenCounter(Claude()).count("Where?")
    counter, plain = calibrate(Claude(), tokenizer=list), TokenCounter(Claude(), tokenizer=list)
    assert counter.count("Where?") == 37
    assert counter.count("", tools=[weather]) - 31 == plain.count("", tools=[weather]) - 7
    assert TokenCounter(Claude()).count("Where?") == before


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
