"""Each of OpenAI's billing rules, pinned with a figure worked out by hand.

The tokenizer gives a token for each character, so that a sum can be checked by eye.
"""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_tokenwindow.counting.counter import TokenCounter
from tests.counting.samples import call, function, image_url, weather

CHAT, RESPONSES = {"use_responses_api": False}, {"use_responses_api": True}
HI = HumanMessage("Hi")


def counter(model, **settings):
    return TokenCounter(model, tokenizer=list).for_call(None, settings)


@pytest.mark.parametrize(
    ("model", "priming", "user", "assistant"),
    [
        ("gpt-3.5-turbo-0301", 3, 5, 5),
        ("gpt-4", 3, 4, 4),
        ("gpt-4o", 3, 4, 4),
        ("o3", 2, 4, 4),
        ("gpt-5", 2, 4, 6),
    ],
)
def test_messages(model, priming, user, assistant):
    assert counter(model).overhead_size(HI).tokens == priming
    assert counter(model).size([HI]).tokens == user + 2
    assert counter(model).size([AIMessage("Ho")]).tokens == assistant + 2


# " to=functions.f" is 15, "{}" is 2 and "ok" is 2. A result's author is "f" on Chat Completions,
# and "functions.f" less one on Responses.
@pytest.mark.parametrize(
    ("model", "api", "asking", "answer"),
    [
        ("gpt-4o", CHAT, 17 + 4, 3 + 6),
        ("o3", CHAT, 17 + 4, 3 + 6),
        ("o4-mini", CHAT, 17 + 10, 3 + 6),
        ("gpt-5", CHAT, 17 + 7, 3 + 9),
        ("gpt-4o", RESPONSES, 17 + 4, 12 + 4),
        ("o4-mini", RESPONSES, 17 + 8, 12 + 4),
        ("gpt-5", RESPONSES, 17 + 7, 12 + 7),
        ("gpt-5.4-nano", RESPONSES, 17 + 10, 12 + 7),
        ("gpt-5.6", RESPONSES, 17 + 10, 12 + 7),
    ],
)
@pytest.mark.parametrize("result", ["ok", [{"type": "text", "text": "ok"}]])
def test_a_call_and_its_result(model, api, asking, answer, result):
    messages = [AIMessage("", tool_calls=[call("f")]), ToolMessage(result, tool_call_id="c1")]
    assert counter(model, **api).size(messages[:1]).tokens == asking
    assert counter(model, **api).size(messages).tokens == asking + answer


# The wrapper around two calls of "f" is 113, and the list ["a", "b"] is 10.
@pytest.mark.parametrize(
    ("model", "api", "tokens"),
    [
        ("gpt-4o", CHAT, 113 + 10 + 10 + 10),
        ("gpt-5", CHAT, 113 + 10 + 10 + 16),
        ("gpt-4o", RESPONSES, 2 * (17 + 4) + 2 * (11 + 4)),
        ("gpt-5.4", RESPONSES, 113 + 16 + 2 * (11 + 7)),
    ],
)
def test_parallel_calls(model, api, tokens):
    asking = AIMessage("", tool_calls=[call("f", "a"), call("f", "b")])
    answers = [ToolMessage(name, tool_call_id=name) for name in "ab"]
    assert counter(model, **api).size([asking, *answers]).tokens == tokens


@pytest.mark.parametrize(
    ("model", "store", "tokens"),
    [
        ("gpt-4o", None, 3 + 21 + 3),
        ("gpt-4o", False, 3 + 21),
        ("gpt-5", None, 2 + 24 + 6),
        ("gpt-5.2", None, 2 + 24 + 3),
    ],
)
def test_a_call_that_the_server_looks_up(model, store, tokens):
    item = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "f", "arguments": "{}"}
    body = {"input": [item], "store": store}
    assert TokenCounter(model, tokenizer=list).count_request(body) == tokens


# With one function and no parameters, the block is 91 before gpt-5 and 42 from it on.
@pytest.mark.parametrize(
    ("model", "settings", "first", "tokens"),
    [
        ("gpt-4o", CHAT, HI, 2 + 4 + 91),
        ("gpt-4o", CHAT, SystemMessage("Be"), 2 + 2 + 91),
        ("gpt-4o", {"tool_choice": "none"}, HI, 97 + 1),
        ("gpt-4o", {"tool_choice": "f"}, HI, 97 + 15 + 4),
        ("gpt-4o", RESPONSES, HI, 3 + 91 - 3),
        ("o4-mini", CHAT, HI, 2 + 4 + 91 + 3),
        ("gpt-5", CHAT, HI, 2 + 42 + 93),
        ("gpt-5", CHAT, SystemMessage("Be\n\n\n"), 2 + 42 + 93 + 2 - 1),
        ("gpt-5", CHAT, SystemMessage("Be\n    "), 2 + 42 + 93 + 2 - 1),
        ("gpt-5.4", CHAT, SystemMessage("Be\n    "), 2 + 42 + 93 + 2 - 1 - 4),
        ("gpt-5", {"tool_choice": "f"}, HI, 2 + 42 + 93),
        ("gpt-5", RESPONSES, HI, 2 + 42 + 11),
        ("gpt-5", {**RESPONSES, "parallel_tool_calls": False}, HI, 2 + 42 + 89),
    ],
)
def test_tool_definitions(model, settings, first, tokens):
    assert counter(model, tools=[function()], **settings).overhead_size(first).tokens == tokens


# "# Response Formats\n\n## s\n\n{}" is 28.
@pytest.mark.parametrize(
    ("model", "api", "tokens"),
    [
        ("gpt-4o", CHAT, 3 + 4 + 28 + 3),
        ("gpt-4o", RESPONSES, 3 + 28 + 1),
        ("o4-mini", CHAT, 2 + 4 + 28),
        ("o4-mini", RESPONSES, 2 + 28),
        ("gpt-5", CHAT, 2 + 28 + 4),
        ("gpt-5", RESPONSES, 2 + 28),
    ],
)
def test_a_response_schema(model, api, tokens):
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {}}}
    assert counter(model, response_format=schema, **api).overhead_size(HI).tokens == tokens


def test_a_picture_with_no_text_costs_one_more_on_responses():
    alone = [HumanMessage([image_url(64, 64)])]
    assert counter("gpt-4o").size(alone).tokens == 4 + 255
    assert counter("gpt-4o", **RESPONSES).size(alone).tokens == 4 + 255 + 1


def reasoned(reported, output):
    usage = {"input_tokens": 0, "output_tokens": output, "total_tokens": output}
    usage["output_token_details"] = {"reasoning": reported}
    item = {"type": "reasoning", "id": "rs_1", "summary": []}
    return AIMessage([item, {"type": "text", "text": "Ho", "id": "msg_1"}], usage_metadata=usage)


# The message "Ho" is 8, in the prompt and in the reply alike.
@pytest.mark.parametrize(
    ("reported", "output", "tokens"), [(200_000, 200_008, 200_000), (128, 158, 150), (64, 0, 64)]
)
def test_reasoning_costs_what_its_reply_reported(reported, output, tokens):
    size = counter("gpt-5", **RESPONSES).size([reasoned(reported, output)])
    assert (size.tokens, size.guessed) == (8 + 4 + tokens, 0)


@pytest.mark.parametrize(
    ("model", "context", "tokens"),
    [
        ("gpt-5", None, 8),
        ("gpt-5.5", "all_turns", 8 + 644),
        ("gpt-5.6", None, 8 + 644),
        ("gpt-5.6", "current_turn", 8),
    ],
)
def test_the_reasoning_of_earlier_turns(model, context, tokens):
    request = counter(model, reasoning={"context": context}, **RESPONSES)
    assert request.size([reasoned(640, 648)], earlier=True).tokens == tokens


def test_history_before_a_compaction_is_free():
    item = {"type": "compaction", "id": "cmp_1", "encrypted_content": "abc"}
    system, kept = SystemMessage("Be"), [AIMessage([item]), HI]
    count = TokenCounter("gpt-5").count
    assert count([system, HI, *kept], **RESPONSES) == count([system, *kept], **RESPONSES)
    assert count([system, HI, *kept], **CHAT) == count([system, *kept], **CHAT) + 5
    request, hi = TokenCounter("gpt-5").count_request, {"role": "user", "content": "Hi"}
    assert request({"input": [hi, item, hi]}) == request({"input": [item, hi]})


def test_keys_that_the_api_ignores_are_free():
    message = {"role": "user", "content": "Hi", "type": "text/plain", "charset": "utf-8"}
    assert TokenCounter("gpt-4o").count_request({"messages": [message]}) == 8


@pytest.mark.parametrize("model", ["gpt-5.4", "claude-sonnet-4-5", "us.amazon.nova-pro-v1:0"])
def test_deferred_tools_and_cache_marks_are_free(model):
    count, mark = TokenCounter(model).count, {"cache_control": {"type": "ephemeral"}}
    tool, point = {"name": "f", "input_schema": {}}, {"cachePoint": {"type": "default"}}
    deferred = [
        {**tool, "name": "g", "defer_loading": True},
        weather.model_copy(update={"extras": {"defer_loading": True}}),
    ]
    marked = [HumanMessage([{"type": "text", "text": "Hi", **mark}, point])]
    assert count(marked, tools=[{**tool, **mark}, *deferred, point]) == count("Hi", tools=[tool])


def test_bedrocks_output_schema_is_counted():
    def count(words):
        schema = {"name": "s", "schema": '{"description": "%s"}' % ("word " * words)}
        output = {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": schema}}}
        return TokenCounter("us.anthropic.claude-sonnet-4-5-v1:0").count("Hi", output_config=output)

    assert count(1_001) - count(1) >= 1_000
