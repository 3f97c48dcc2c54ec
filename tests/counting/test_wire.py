"""`count` equals `count_request` of the body that the real client sends."""

import contextlib
import copy

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from langchain_tokenwindow.counting.counter import TokenCounter
from tests.counting.samples import Person, call, function, image_url, picture, weather
from tests.support.server import Refused, Reply, Server

APIS = pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
MODELS = ["gpt-4o", "gpt-5-mini", "gpt-5.4", "o4-mini", "gpt-4-0613"]
FORMAT = {"type": "json_schema", "json_schema": {"name": "P", "schema": Person.model_json_schema()}}
CHAT = [SystemMessage("Be brief."), HumanMessage("Hi"), AIMessage("Hello"), HumanMessage("Who?")]


class Recorder(Server):
    def answer(self, call):
        raise Refused("Recorded.")

    def sent(self, send):
        self.calls.clear()
        with contextlib.suppress(Exception):
            send()
        return self.calls[0].body


@pytest.fixture(scope="module")
def recorder():
    with Recorder() as running:
        yield running


BINDINGS = {
    "bare": lambda m: m,
    "tools": lambda m: m.bind_tools([weather, Person]),
    "strict": lambda m: m.bind_tools([Person], strict=True, parallel_tool_calls=False),
    "named": lambda m: m.bind_tools([weather], tool_choice="weather"),
    "any": lambda m: m.bind_tools([weather], tool_choice="any"),
    "functions": lambda m: m.bind(tools=[function(x={"type": "string"})], tool_choice="none"),
    "class": lambda m: m.with_structured_output(Person),
    "raw": lambda m: m.with_structured_output(Person, include_raw=True),
    "schema": lambda m: m.with_structured_output(Person.model_json_schema()),
    "calling": lambda m: m.with_structured_output(Person, method="function_calling"),
    "json": lambda m: m.with_structured_output(None, method="json_mode"),
    "both": lambda m: m.bind_tools([weather], response_format=Person, strict=True),
    "format": lambda m: m.bind(response_format=FORMAT),
    "wrapped": lambda m: (
        m.bind_tools([weather])
        .with_config(tags=["x"])
        .with_retry(stop_after_attempt=1)
        .with_fallbacks([m])
    ),
}


@APIS
@pytest.mark.parametrize("name", ["gpt-4o", "gpt-5-mini"])
def test_every_binding(recorder, name, responses):
    model = recorder.openai(name, use_responses_api=responses)
    for label, bind in BINDINGS.items():
        bound = bind(model)
        counter = TokenCounter(bound)
        body = recorder.sent(lambda: bound.invoke(CHAT))  # noqa: B023
        assert counter.count(CHAT) == counter.count_request(body), label
        body = recorder.sent(lambda: list(bound.stream(CHAT)))  # noqa: B023
        assert counter.count(CHAT, stream=True) == counter.count_request(body), label


def test_keywords_count_like_bindings(recorder):
    model = recorder.openai()
    bound = TokenCounter(model.bind_tools([weather, Person], tool_choice="weather"))
    for counter in TokenCounter(model), TokenCounter("gpt-4o-mini"):
        count = counter.count(CHAT, tools=[weather, Person], tool_choice="weather")
        assert count == bound.count(CHAT) > bound(CHAT) == counter.count(CHAT)


def test_the_older_functions_cost_what_tools_do(recorder):
    spec = function(x={"type": "string"})
    old = recorder.openai().bind(functions=[spec["function"]], function_call={"name": "f"})
    count = TokenCounter("gpt-4o-mini").count(CHAT, tools=[spec], tool_choice="f")
    assert TokenCounter(old).count(CHAT) == count


@pytest.mark.parametrize(
    "options",
    [
        {"model": "gpt-5-pro"},
        {"model": "gpt-6-sol"},
        {"model": "gpt-5", "reasoning": {"effort": "low"}},
        {"model": "gpt-5", "output_version": "responses/v1"},
        {"model": "gpt-5", "use_responses_api": True, "model_kwargs": {"instructions": "Be kind."}},
        {"model": "gpt-5", "reasoning_effort": "low"},
    ],
)
def test_the_api_is_chosen_as_langchain_chooses_it(recorder, options):
    model = recorder.openai(**options).bind_tools([weather])
    body = recorder.sent(lambda: model.invoke(CHAT))
    assert TokenCounter(model).count(CHAT) == TokenCounter(model).count_request(body)


texts = st.text(max_size=20) | st.sampled_from(['{"a": [1, 2]}', "42", "null", "晴れ\n ", ""])
blocks = texts.map(lambda text: {"type": "text", "text": text}) | st.sampled_from(
    [
        image_url(600, 40),
        {"type": "image", "base64": picture(30, 900), "mime_type": "image/png"},
        {"type": "image", "url": "https://example.com/a.png"},
        {"type": "file", "file_id": "file-1"},
    ]
)
contents = texts | st.lists(blocks, min_size=1, max_size=3)
said = texts | st.lists(texts.map(lambda text: {"type": "text", "text": text}), max_size=2)
names = st.sampled_from([None, None, "ana"])
extras = st.sampled_from([{}, {"refusal": None}])
singles = st.one_of(
    st.builds(HumanMessage, contents, name=names),
    st.builds(SystemMessage, texts, name=names),
    st.builds(AIMessage, said, name=names, additional_kwargs=extras),
    st.builds(AIMessageChunk, texts),
    st.builds(ChatMessage, texts, role=st.sampled_from(["developer", "user", "assistant"])),
)
arguments = st.dictionaries(st.text(max_size=4), texts | st.integers() | st.none(), max_size=2)
tools = st.sampled_from(["weather", "calculator"])
rounds = st.tuples(said, st.lists(st.tuples(tools, arguments, contents), min_size=1, max_size=3))


@st.composite
def groups(draw):
    drawn = []
    for index, part in enumerate(draw(st.lists(singles | rounds, min_size=1, max_size=5))):
        if not isinstance(part, tuple):
            drawn.append([part])
            continue
        text, uses = part
        calls = [{"name": n, "args": a, "id": f"c{index}{i}"} for i, (n, a, _) in enumerate(uses)]
        results = [ToolMessage(use[2], tool_call_id=f"c{index}{i}") for i, use in enumerate(uses)]
        drawn.append([AIMessage(text, tool_calls=calls), *results])
    return drawn


@pytest.fixture(scope="module")
def models(recorder):
    return {
        (name, responses): recorder.openai(name, use_responses_api=responses)
        for name in MODELS
        for responses in (False, True)
    }


@APIS
@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(groups(), st.sampled_from(MODELS), st.sampled_from(["bare", "tools", "format"]))
def test_any_conversation_however_it_is_sliced(recorder, models, responses, parts, name, binding):
    model = BINDINGS[binding](models[name, responses])
    messages = [message for part in parts for message in part]
    before = copy.deepcopy(messages)
    counter = TokenCounter(model)
    count = counter.count(messages)
    assert messages == before
    assert count == counter.count_request(recorder.sent(lambda: model.invoke(messages)))
    meter = counter.for_call()
    assert count == sum(map(meter.size, parts), meter.overhead_size(messages[0])).tokens


@APIS
@pytest.mark.parametrize("version", ["v0", "v1"])
def test_replies_that_are_sent_back(server, responses, version):
    model = server.openai("gpt-4o", use_responses_api=responses, output_version=version)
    messages = [HumanMessage("Weather?")]
    for calls in [("weather", {"city": "Åre"})], [("weather", {}), ("weather", {"days": 2})], []:
        server.reply = Reply("Looking.", calls, reasoning=True)
        reply = model.invoke(messages)
        messages += [reply, *(ToolMessage("3°", tool_call_id=c["id"]) for c in reply.tool_calls)]
    model.invoke(messages)
    assert TokenCounter(model).count(messages) == server.calls[-1].prompt_tokens


def test_unusual_calls(recorder):
    model = recorder.openai()
    messages = [
        AIMessage("", additional_kwargs={"function_call": {"name": "f", "arguments": '{"a": 1}'}}),
        FunctionMessage("1", name="f"),
        AIMessage("", invalid_tool_calls=[{"name": "f", "args": "{oops", "id": "c0"}]),
        ToolMessage("bad", tool_call_id="c0"),
        AIMessage("", tool_calls=[call(id="c1"), call(id="c2")]),
        HumanMessage("Never mind."),
        ToolMessage("late", tool_call_id="c1"),
        ToolMessage("orphan", tool_call_id="c9"),
    ]
    body = recorder.sent(lambda: model.invoke(messages))
    assert TokenCounter(model).count(messages) == TokenCounter(model).count_request(body)
