"""The counter inside LangChain, and its caches."""

import copy
import hashlib
import pickle

import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, trim_messages

from langchain_tokenwindow.counting import tokenizer
from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.counting.size import Size
from langchain_tokenwindow.models.description import DESCRIBING_FIELDS, describe
from tests.counting.samples import call, function, weather


def chat(turns):
    return [
        kind(f"message {turn}", id=f"{kind.__name__}{turn}")
        for turn in range(turns)
        for kind in (HumanMessage, AIMessage)
    ]


def test_it_serves_trim_messages():
    counter, messages = TokenCounter("gpt-4o"), chat(20)
    kept = trim_messages(messages, max_tokens=3 + 5 * 7, token_counter=counter)
    assert kept == messages[-5:]


def test_it_serves_the_summarization_middleware():
    middleware = SummarizationMiddleware(
        FakeListChatModel(responses=["The gist."]),
        trigger=("tokens", 100),
        keep=("tokens", 30),
        token_counter=TokenCounter("gpt-4o"),
    )
    assert middleware.before_model({"messages": chat(3)}, None) is None
    assert "The gist." in str(middleware.before_model({"messages": chat(20)}, None))


def test_messages_in_any_form():
    counter = TokenCounter("gpt-4o")
    forms = [
        "Hello",
        ("user", "Hello"),
        [{"role": "user", "content": "Hello"}],
        HumanMessage("Hello"),
    ]
    assert {counter.count(form) for form in forms} == {counter.count_request({"input": "Hello"})}
    assert counter.count([]) == 3


def test_each_text_is_tokenised_once():
    seen = []
    counter = TokenCounter("gpt-4o", tokenizer=lambda text: seen.append(text) or text.split())
    messages = [
        *chat(3),
        AIMessage("", tool_calls=[call(city="Oslo")]),
        ToolMessage("sunny", tool_call_id="c1"),
    ]
    for _ in range(3):
        counter.count(copy.deepcopy(messages), tools=[weather])
    assert "sunny" in seen and len(seen) == len(set(seen))


def test_a_mutated_message_is_counted_afresh():
    counter = TokenCounter("gpt-4o")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    question, asking = HumanMessage(parts), AIMessage("", tool_calls=[call(city="Oslo")])
    result = ToolMessage("sunny", tool_call_id="c1")
    messages = [question, asking, result]
    for change in (
        lambda: question.content[1].update(text="b and more"),
        lambda: asking.tool_calls[0]["args"].update(days=3),
        lambda: setattr(result, "content", "sunny and warm"),
        lambda: setattr(question, "name", "ana"),
    ):
        before = counter.count(messages)
        change()
        assert counter.count(messages) > before


def test_mutated_settings_are_read_afresh(server):
    tools, model = [function(x={"type": "string"})], server.openai()
    counter = TokenCounter(model.bind(tools=tools))
    meter = counter.for_call()
    assert counter.for_call(model.bind(tools=copy.deepcopy(tools)), {"stop": ["x"]}) is meter
    tools[0]["function"]["description"] = "Does a thing."
    model.max_tokens = 5
    assert counter.for_call().overhead_size(None).tokens > meter.overhead_size(None).tokens
    assert counter.for_call().max_output == 5

    mutable = weather.model_copy()
    before = counter.count("Hi", tools=[mutable])
    mutable.description += " And more besides."
    assert counter.count("Hi", tools=[mutable]) > before


def test_texts_with_the_same_bytes_in_memory_are_told_apart():
    counter = TokenCounter(None, tokenizer=len)
    assert (counter.count_text("ba"), counter.count_text("\u6162")) == (2, 1)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("model_name", "gpt-4"),
        ("profile", {"max_input_tokens": 999}),
        ("model_kwargs", {"tools": [weather]}),
        ("use_responses_api", True),
        ("extra_body", {"max_tokens": 3}),
    ],
)
def test_a_model_that_is_changed_in_place_is_read_afresh(server, field, value):
    def facts(counter):
        meter = counter.for_call()
        return meter.spec, meter.max_output, meter.overhead_size(None)

    model = server.openai("gpt-4o")
    counter = TokenCounter(model)
    before = facts(counter)
    setattr(model, field, value)
    assert before != facts(counter) == facts(TokenCounter(model))


def test_the_cache_of_counters_goes_by_every_field_that_describes_a_model(server):
    read = set()

    class Watched(dict):
        def get(self, key, default=None):
            read.add(key)
            return super().get(key, default)

    model = server.openai().model_copy(update={"model_name": "", "openai_api_base": None})
    object.__setattr__(model, "__dict__", Watched(vars(model)))
    describe(model)
    assert read == set(DESCRIBING_FIELDS)


def test_a_replys_usage_is_part_of_its_size():
    thinking = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]
    counter, reply = TokenCounter("claude-opus-4-6").for_call(), AIMessage(thinking)
    sizes = []
    for output in (100, 900):
        reply.usage_metadata = {"input_tokens": 1, "output_tokens": output, "total_tokens": 0}
        sizes.append(counter.size([reply]).tokens)
    assert sizes[1] - sizes[0] == 800


@pytest.mark.parametrize("inline", [False, True])
def test_what_a_models_program_calls_is_not_in_the_prompt(inline):
    def size(caller):
        block = {
            "type": "tool_use",
            "id": "a",
            "name": "f",
            "input": {},
            "caller": {"type": caller},
        }
        result = {"type": "tool_result", "tool_use_id": "a", "content": "row " * 1_000}
        messages = [
            AIMessage([block], tool_calls=[call(id="a")]),
            HumanMessage([result]) if inline else ToolMessage(result["content"], tool_call_id="a"),
        ]
        return TokenCounter("claude-opus-4-6").for_call().size(messages).tokens

    assert size("code_execution_20250825") < 10 and size("direct") > 1_000


def test_sizes_add_up_with_what_is_sure_of_them():
    size = Size(10) + 5 + Size(100, 100, False, floor=30) + Size(7, exact=False)
    assert (size.tokens, size.guessed, size.least, size.exact) == (122, 100, 52, False)
    assert type(TokenCounter("gpt-4o").count([HumanMessage([{"type": "odd"}])])) is int


def test_models_made_anew_share_one_request_counter(server):
    counter = TokenCounter(None)
    first = counter.for_call(server.openai("gpt-4o"), {"tools": [function()]})
    assert counter.for_call(server.openai("gpt-4o"), {"tools": [function()]}) is first
    assert counter.for_call(server.openai("gpt-4"), {"tools": [function()]}).key != first.key


def test_a_counter_is_pickled_without_its_client(server):
    counter = TokenCounter(server.openai("gpt-4o", max_tokens=9).bind_tools([weather]))
    data = pickle.dumps(counter)
    restored = pickle.loads(data)
    assert restored.count("Hi") == counter.count("Hi") > 8
    assert (restored.for_call().spec, restored.for_call().max_output) == (
        counter.for_call().spec,
        9,
    )
    assert b"api_key" not in data


def test_the_settings_digest_follows_the_prompt_alone():
    def digest(**settings):
        return TokenCounter("claude-opus-4-6").for_call(None, settings).settings_digest

    tool = {"name": "f", "input_schema": {}}
    marked = {**tool, "cache_control": {"type": "ephemeral"}}
    assert digest(tools=[tool]) == digest(tools=[marked], max_tokens=5, tool_choice="any")
    assert len({digest(), digest(tools=[tool]), digest(tools=[weather]), digest(system="Be")}) == 4
    assert digest() == hashlib.sha256(b'[[],[],null,""]').hexdigest()[:16]


def test_a_tokenizers_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(tokenizer, "_MAX_REMEMBERED", 50)
    counter = TokenCounter(None, tokenizer=len).for_call()
    for length in range(1, 200):
        assert counter.text("x" * length) == length
        counter.size([HumanMessage("x" * length, name="ana")])
        assert 0 < len(counter.tokenizer.texts) <= 50 >= len(counter.tokenizer.rounds) > 0
