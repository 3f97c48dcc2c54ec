"""Calls whose provider reports nothing."""

import base64
import io
import json
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.language_models import FakeStreamingListLLM
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk
from PIL import Image

from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from tests.support.server import Reply
from tests.support.versions import needs
from tests.usage.calls import ANSWER, QUESTION, WAYS, WEATHER, billed, count, start, tokens
from tests.usage.odd_server import chat_events
from tests.usage.test_reported import Scripted

OPEN = {"role": "assistant", "content": ""}


@pytest.fixture(autouse=True)
def no_usage(server):
    server.usage, server.reply = False, ANSWER


def tool_delta(arguments, name=None, index=0, **more):
    function = {"arguments": arguments, "name": name}
    return {"tool_calls": [{"index": index, "type": "function", "function": function, **more}]}


@pytest.mark.parametrize("version", ["v0", "v1", "responses/v1"])
@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("way", ["invoke", "stream", "events v2", "async events v3"])
def test_the_prompt_and_the_joined_reply_are_counted(
    server, usage, config, way, responses, version
):
    WAYS[way](server.openai(use_responses_api=responses, output_version=version), QUESTION, config)
    [call] = usage.calls
    # Responses bills the token that ends the message.
    assert tokens(call) == (billed(server)[0], count(ANSWER) + responses)
    assert call.estimated and not call.lower_bound and call.cost > 0


@pytest.mark.parametrize("version", ["v0", "v1"])
@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("way", ["stream", "events v3"])
def test_tools_and_their_calls_are_counted(server, usage, config, way, responses, version):
    server.reply = Reply(calls=[("weather", {})])
    model = server.openai(use_responses_api=responses, output_version=version)
    WAYS[way](model.bind_tools([WEATHER]), QUESTION, config)
    call = count(" to=functions.weather") + count("{}") + 4 + responses
    assert tokens(usage.total) == (billed(server)[0], call)


@pytest.mark.parametrize("repeated", [{}, {"name": "weather", "id": "call_1"}])
def test_arguments_are_counted_as_they_were_generated(server, usage, config, repeated):
    arguments = '{\n      "city":"\\u6771\\u4eac"\n}'
    deltas = [tool_delta("", "weather", id="call_1")]
    deltas += [tool_delta(piece, **repeated) for piece in arguments]
    server.edit = lambda _: chat_events([OPEN, *deltas, {"finish_reason": "tool_calls"}])
    list(server.openai().bind_tools([WEATHER]).stream(QUESTION, config))
    assert usage.total.output_tokens == count(" to=functions.weather") + count(arguments) + 4


def test_parallel_calls_are_told_apart_even_under_one_index(server, usage, config):
    for step in (1, 0):
        deltas = [tool_delta("{}", "weather", i * step, id=f"call_{i}") for i in range(2)]
        events = chat_events([OPEN, *deltas, {"finish_reason": "tool_calls"}])
        server.edit = lambda _, events=events: events
        list(server.openai().bind_tools([WEATHER]).stream(QUESTION, config))
    use = {"recipient_name": "functions.weather", "parameters": {}}
    wrapper = json.dumps({"tool_uses": [use, use]}, separators=(",", ":"))
    assert [call.output_tokens for call in usage.calls] == [count(wrapper) + 10] * 2


def test_the_response_schema_is_counted(server, usage, config):
    server.reply = '{"city":"Oslo"}'
    schema = {"title": "Place", **WEATHER["parameters"]}
    list(server.openai().with_structured_output(schema).stream(QUESTION, config))
    assert tokens(usage.total) == billed(server)
    assert usage.total.input_tokens > count(QUESTION) + 20


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("extras", [{}, {"extras": {"detail": "low"}}])
def test_an_image_survives_being_reformatted_for_tracing(server, usage, config, responses, extras):
    picture = io.BytesIO()
    Image.new("RGB", (700, 300)).save(picture, "PNG")
    data = base64.b64encode(picture.getvalue()).decode()
    image = {"type": "image", "base64": data, "mime_type": "image/png", **extras}
    model = server.openai("gpt-4o", use_responses_api=responses)
    list(model.stream([HumanMessage([image, {"type": "text", "text": QUESTION}])], config))
    assert usage.total.input_tokens == billed(server)[0] > 85


def test_the_caller_may_change_its_list_during_the_stream(server, usage, config):
    messages = [HumanMessage(QUESTION)]
    for chunk in server.openai().stream(messages, config):
        messages.append(AIMessage(chunk.text))
    assert tokens(usage.total) == billed(server)


@needs("langchain-openai", "1.8.8", "passes on no sign of a streamed refusal")
def test_a_refusal_is_counted(server, usage, config):
    words = ["I'm", " sorry", ",", " I", " can't", "."]
    refusal = {"role": "assistant", "content": None, "refusal": "".join(words)}
    server.edit = lambda body: {**body, "choices": [{**body["choices"][0], "message": refusal}]}
    server.openai().invoke(QUESTION, config)
    deltas = [OPEN, *({"refusal": word} for word in words), {"finish_reason": "stop"}]
    server.edit = lambda _: chat_events(deltas)
    list(server.openai().stream(QUESTION, config))
    assert [call.output_tokens for call in usage.calls] == [6, 6]


@pytest.mark.parametrize("version", ["v0", "v1", "responses/v1"])
def test_a_refusal_on_responses_is_counted(server, usage, config, version):
    refusal = {"type": "response.refusal.done", "refusal": ANSWER, "output_index": 0}
    server.reply, server.edit = "", lambda events: [events[0], refusal, events[-1]]
    list(server.openai(use_responses_api=True, output_version=version).stream(QUESTION, config))
    assert usage.total.output_tokens == count(ANSWER) + 1


def test_streamed_choices_are_all_counted(server, usage, config):
    texts, pieces = ["Yes...", "No!"], [(0, "Yes"), (1, "No"), (1, "!"), (0, "...")]
    deltas = [{"index": index, "content": piece} for index, piece in pieces]
    ends = [{"index": index, "finish_reason": "stop"} for index in range(2)]
    server.edit = lambda _: chat_events([OPEN, *deltas, *ends])
    list(server.openai(n=2).stream(QUESTION, config))
    assert tokens(usage.total) == (billed(server)[0], sum(map(count, texts)))
    assert list(usage.by("model")) == ["gpt-4o-mini"]


def test_unstreamed_choices_are_all_counted(server, usage, config):
    server.edit = lambda body: {**body, "choices": body["choices"] * 3}
    server.openai(n=3).invoke(QUESTION, config)
    assert tokens(usage.total) == (billed(server)[0], 3 * count(ANSWER))


@pytest.mark.parametrize("responses", [False, True])
def test_hidden_reasoning_makes_a_lower_bound(server, usage, config, responses):
    list(server.openai("o4-mini", use_responses_api=responses).stream(QUESTION, config))
    assert usage.calls[0].lower_bound and usage.total.lower_bound


def test_visible_thinking_is_output(usage, config):
    thought = AIMessageChunk([{"type": "thinking", "thinking": ANSWER, "index": 0}])
    for chunks in ([AIMessageChunk("Yes")], [thought, AIMessageChunk("Yes")]):
        list(Scripted(chunks=chunks).stream(QUESTION, config))
    plain, thoughtful = usage.calls
    assert thoughtful.output_tokens >= plain.output_tokens + count(ANSWER)


def test_a_nameless_azure_deployment_is_counted_as_the_model_that_answers(server, usage, config):
    server.model = "gpt-4-0613"
    model = server.azure()
    list(model.stream(ANSWER, config))
    prompt = billed(server)[0]
    assert tokens(usage.total) == (prompt, TokenCounter("azure/gpt-4-0613").count_reply(ANSWER))

    stream = model.stream(ANSWER, config)
    said = "".join(chunk.text for chunk in islice(stream, 4))
    stream.close()
    assert tokens(usage.calls[-1]) == (prompt, TokenCounter("gpt-4").count_text(said))
    assert list(usage.by("model")) == ["gpt-4-0613"] and usage.total.cost > 0


def test_the_model_that_answers_outranks_the_one_asked_for(server, usage, config):
    server.model = "gpt-4-0613"
    list(server.openai("gpt-4o").stream(ANSWER, config))
    assert (usage.calls[0].model, tokens(usage.total)) == ("gpt-4-0613", billed(server))


def test_history_that_the_provider_holds_makes_a_lower_bound(server, usage, config):
    list(server.openai().stream(QUESTION, config, previous_response_id="resp_1"))
    assert usage.total.lower_bound


def test_deployments_do_not_borrow_each_other_s_model(server, usage, config):
    server.model = "gpt-4-0613"
    list(server.azure("one").stream(QUESTION, config))
    stream = server.azure("two").stream(QUESTION, config)
    next(stream)
    stream.close()
    assert (usage.calls[-1].model, usage.calls[-1].cost) == ("two", None)


@pytest.mark.parametrize("way", ["invoke", "stream"])
@pytest.mark.parametrize("answers", ["gpt-4o", "gpt-4o-2024-05-13"])
def test_azure_s_model_version_appears_once(server, usage, config, way, answers):
    server.model = answers
    WAYS[way](server.azure(model_version="2024-05-13"), QUESTION, config)
    assert usage.calls[0].model == "gpt-4o-2024-05-13"


def test_azure_echoing_the_deployment_does_not_hide_the_model(server, usage, config):
    server.model = "prod-chat"
    list(server.azure(model="gpt-4o", use_responses_api=True).stream(QUESTION, config))
    assert usage.calls[0].model == "gpt-4o" and usage.total.cost > 0


@pytest.mark.parametrize("way", ["stream", "events v3"])
def test_a_model_that_keeps_its_chunks_from_the_callbacks_is_counted(usage, config, way):
    call = {"name": "weather", "args": '{"city":', "id": "call_1", "index": 1}
    chunks = [
        AIMessageChunk("", tool_call_chunks=[call]),
        AIMessageChunk("", tool_call_chunks=[{"args": '"Oslo"}', "index": 1}]),
    ]
    WAYS[way](Scripted(chunks=chunks), QUESTION, config)
    reply = AIMessage("", tool_calls=[{"name": "weather", "args": {"city": "Oslo"}, "id": "1"}])
    assert usage.total.output_tokens == TokenCounter(None).count_reply(reply)


def test_a_text_model_is_counted(usage, config):
    FakeStreamingListLLM(responses=[ANSWER]).invoke(QUESTION, config)
    counter = TokenCounter(None)
    assert tokens(usage.total) == (counter.count_text(QUESTION), counter.count_text(ANSWER))
    assert usage.total.cost is None


def test_the_count_can_be_read_during_the_stream(server, usage):
    server.reply = "One word follows another, and so it goes on. " * 30
    said = ""
    for chunk in server.openai().stream(QUESTION, {"callbacks": [usage], "metadata": {"user": 7}}):
        said += chunk.text
        [call] = usage.running
        assert (call.status, tokens(call)) == ("running", (billed(server)[0], count(said)))
        assert tokens(usage.total) == tokens(usage.by("user")[7]) == tokens(call)
        assert not usage.calls
    assert tokens(usage.total) == billed(server) and not usage.running


@given(st.lists(st.text(max_size=6), min_size=1, max_size=30).filter(any))
def test_where_the_chunks_are_cut_makes_no_difference(pieces):
    handler = TokenUsageCallbackHandler()
    run_id = start(handler, messages=[HumanMessage(QUESTION)])
    for piece in pieces:
        chunk = ChatGenerationChunk(message=AIMessageChunk(piece))
        handler.on_llm_new_token(piece, chunk=chunk, run_id=run_id)
    handler.on_llm_error(GeneratorExit(), run_id=run_id)
    assert handler.total.output_tokens == count("".join(pieces))
