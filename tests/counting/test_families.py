"""The rules for Claude, Gemini and open models.

Most tests count words in place of tokens, so that each figure can be worked out by hand.
"""

import sys

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_google_genai import ChatGoogleGenerativeAI

from langchain_tokenwindow.counting import scaling
from langchain_tokenwindow.counting.counter import TokenCounter
from tests.counting.samples import call, function

SONNET = "claude-sonnet-4-5"
TOOL = function("look", "Look it up.", q={"type": "string"})
QUESTION = HumanMessage("Why not?")
PROSE = "Nobody had expected the keeper's daughter to win the race twice."


def words(text):
    return len(text.split())


def count(model, messages=(QUESTION,), **options):
    return TokenCounter(model, tokenizer=words).count(list(messages), **options)


def added(model, **options):
    return count(model, **options) - count(model)


def thought(model, message, *, earlier=False):
    """What the reasoning in a reply adds, in its own tool loop or after it."""
    plain = AIMessage("", tool_calls=[call()])
    rest = [ToolMessage("Sunny.", tool_call_id="c1"), *[AIMessage("So."), QUESTION] * earlier]
    message = message.model_copy(update={"tool_calls": plain.tool_calls})
    return count(model, [QUESTION, message, *rest]) - count(model, [QUESTION, plain, *rest])


def usage(output, reasoning=None):
    details = {"output_token_details": {"reasoning": reasoning}} if reasoning else {}
    return {"input_tokens": 1, "output_tokens": output, "total_tokens": 1 + output, **details}


@pytest.mark.parametrize(
    ("model", "alone", "system", "turn"),
    [
        (SONNET, 7, 0, 6),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", 7, 0, 6),
        ("claude-sonnet-4-5@20250929", 7, 0, 6),
        ("anthropic/claude-sonnet-4.5", 7, 0, 6),
        ("claude-opus-4-7", 11, 1, 4),
        ("claude-sonnet-5", 6, 0, 4),
        ("gemini-2.0-flash", 0, 0, 0),
        ("models/gemini-2.5-flash", 1, 1, 2),
        ("gemini-3-flash-preview", 1, 1, 2),
        ("openai.gpt-oss-120b-1:0", 68, 8, 10),
        ("us.amazon.nova-2-lite-v1:0", 46, 1, 4),
        ("llama-3.3-70b-versatile", 35, 0, 10),
        ("llama3-8b-8192", 10, 5, 10),
        ("Qwen/Qwen3-8B", 9, 5, 10),
        ("Qwen2.5-7B-Instruct", 30, -16, 10),
        ("deepseek-v4-flash", 4, 0, 4),
        ("mistral-large-latest", 4, 2, 3),
        ("a-model-of-our-own", 15, 5, 10),
    ],
)
def test_what_a_template_adds_to_text(model, alone, system, turn):
    assert count(model) == 2 + alone
    assert count(model, [SystemMessage("Be brief."), QUESTION]) == 4 + alone + system
    assert count(model, [QUESTION, AIMessage("No reason."), QUESTION]) == 6 + alone + turn


@pytest.mark.parametrize(
    ("model", "auto", "forced"),
    [
        ("claude-3-haiku-20240307", 264, 357),
        ("claude-3-5-haiku-latest", 264, 357),
        ("claude-3-5-sonnet-20240620", 294, 278),
        ("claude-3-7-sonnet-20250219", 314, 316),
        ("claude-opus-4-1", 314, 316),
        ("claude-haiku-4-5", 497, 590),
        ("claude-opus-4-7", 677, 805),
        ("claude-opus-4-8", 291, 411),
        ("claude-sonnet-5", 357, 478),
    ],
)
def test_claudes_tool_prompt(model, auto, forced):
    chat = ChatAnthropic(model=model, api_key="dummy")
    definition = 6 + 15
    assert count(chat.bind_tools([TOOL])) - count(chat) == auto + definition
    assert count(chat.bind_tools([TOOL], tool_choice="any")) - count(chat) == forced + definition


def test_claude_costs_the_same_on_bedrock():
    direct = ChatAnthropic(model=SONNET, api_key="dummy")
    bedrock = ChatBedrockConverse(
        model=f"us.anthropic.{SONNET}-20250929-v1:0", client=object(), bedrock_client=object()
    )
    for choice in ("auto", "any", "look"):
        assert count(bedrock.bind_tools([TOOL], tool_choice=choice)) == count(
            direct.bind_tools([TOOL], tool_choice=choice)
        )
    budget = {"thinking": {"type": "enabled", "budget_tokens": 1_024}}
    assert added(bedrock, additional_model_request_fields=budget) == added(direct, **budget) == 29
    assert added(direct, thinking={"type": "adaptive"}) == 0


def test_cache_marks_and_deferred_tools_are_free():
    mark, point = {"cache_control": {"type": "ephemeral"}}, {"cachePoint": {"type": "default"}}
    marked = HumanMessage([{"type": "text", "text": "Why not?", **mark}, point])
    tool = {"name": "look", "input_schema": {"type": "object"}}
    deferred = {**tool, "description": "word " * 500, "defer_loading": True}
    assert count(SONNET, [marked], tools=[tool | mark, deferred, point]) == count(
        SONNET, tools=[tool]
    )


def test_claudes_schema_is_written_with_indentation():
    schema = {"type": "json_schema", "schema": {"type": "object", "properties": {}}}
    assert added(SONNET, output_config={"format": schema}) == 81 + 6


def test_claudes_calls():
    def round_of(calls):
        asking = AIMessage("", tool_calls=[call(id=str(i), city="Oslo") for i in range(calls)])
        results = [ToolMessage("Sunny.", tool_call_id=str(i)) for i in range(calls)]
        return count(SONNET, [QUESTION, asking, *results]) - count(SONNET)

    assert [round_of(1), round_of(2)] == [42 + 6, 109 + 12]


def test_a_body_in_anthropics_form_costs_what_its_messages_do():
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    found = [{"type": "text", "text": "Sunny all day."}]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": found}
    turns = [("user", "Why not?"), ("assistant", [use]), ("user", [result])]
    body = {"system": "Be brief.", "messages": [{"role": r, "content": c} for r, c in turns]}
    messages = [
        *(SystemMessage("Be brief."), QUESTION),
        AIMessage([use], tool_calls=[call(city="Oslo")]),
        ToolMessage(found, tool_call_id="c1"),
    ]
    assert TokenCounter(SONNET, tokenizer=words).count_request(body) == count(SONNET, messages)


SUMMARY, SIGNATURE = "a short summary", "s" * 1_290
THINKING = {
    "anthropic": {"type": "thinking", "thinking": SUMMARY, "signature": SIGNATURE},
    "redacted": {"type": "redacted_thinking", "data": SIGNATURE},
    "standard": {"type": "reasoning", "reasoning": SUMMARY, "extras": {"signature": SIGNATURE}},
    "wrapped": {"type": "non_standard", "value": {"type": "redacted_thinking", "data": SIGNATURE}},
    "bedrock": {
        "type": "reasoning_content",
        "reasoning_content": {"text": SUMMARY, "signature": SIGNATURE},
    },
}


@pytest.mark.parametrize("form", THINKING)
def test_claudes_thinking_costs_what_its_reply_reported(form):
    reported = AIMessage([THINKING[form]], usage_metadata=usage(200_050, 200_000))
    assert thought(SONNET, reported) == 200_006
    assert thought(SONNET, reported, earlier=True) == 0
    assert thought("claude-sonnet-4-6", reported, earlier=True) == 200_006
    # With no usage, the signature's length tells.
    assert thought(SONNET, AIMessage([THINKING[form]])) == 206


def test_thinking_that_was_not_itemised_is_the_rest_of_the_output():
    message = AIMessage([{**THINKING["anthropic"], "signature": "x"}], usage_metadata=usage(5_028))
    assert thought(SONNET, message) == 5_006


def test_reasoning_beside_the_content_is_counted_once():
    text = "think " * 300
    details = [{"type": "reasoning.text", "text": text}]
    beside = AIMessage("", additional_kwargs={"reasoning_content": text})
    both = AIMessage(
        "", additional_kwargs={"reasoning_content": text, "reasoning_details": details}
    )
    assert thought("qwen3:8b", beside) == thought("qwen3:8b", both) == 300
    assert thought("qwen3:8b", beside, earlier=True) == 0
    assert thought("a-model-of-our-own", beside, earlier=True) == 300


def test_geminis_signatures():
    signed = {"__gemini_function_call_thought_signatures__": {"c1": "s" * 560}}
    reported = AIMessage("", additional_kwargs=signed, usage_metadata=usage(920, 900))
    assert thought("gemini-3-flash-preview", reported) == 900
    assert thought("gemini-3-flash-preview", reported, earlier=True) == 0
    assert thought("gemini-3.5-flash", reported, earlier=True) == 900
    assert thought("gemini-3-flash-preview", AIMessage("", additional_kwargs=signed)) == 100


def test_gemini_2_0_bills_the_words_of_a_schema_in_googles_own_form():
    schema = {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}, "required": ["city"]}
    counter = TokenCounter("gemini-2.0-flash", tokenizer=str.split)
    assert counter.count("Hi", response_schema=schema) == 1 + 4  # OBJECT city STRING city
    assert counter.count("Hi", response_json_schema={**schema, "type": "object"}) == 1
    assert added("gemini-2.5-flash", response_schema=schema) == 0


def test_gemini_has_no_tool_prompt_and_a_free_schema():
    chat = ChatGoogleGenerativeAI(model="gemini-2.5-flash", api_key="dummy")
    assert count(chat.bind_tools([TOOL])) - count(chat) == 5 + 17 + 11
    assert added(chat.model_copy(update={"vertexai": True}), tools=[TOOL]) == 5 + 3 + 1
    assert added(chat, response_json_schema=TOOL["function"]["parameters"]) == 0


def test_gemini_writes_out_references_and_stops_at_a_circle():
    node = {"properties": {"next": {"$ref": "#/$defs/Node"}}, "description": "A long list."}
    tool = function("f", a={"$ref": "#/$defs/Node"}, b={"$ref": "#/$defs/Node"})
    tool["function"]["parameters"]["$defs"] = {"Node": node}
    assert added("gemini-2.5-flash", tools=[tool]) == 18 + 2 * (12 + 3 + 12 + 2)


def test_a_large_tool_prompt_is_counted():
    tool = function("look", "Look it up. " * 10, q={"type": "string"})
    assert added("amazon.nova-lite-v1:0", tools=[tool]) == 352 - 20 + 46


@pytest.mark.parametrize(
    "block",
    [
        {"type": "search_result", "title": "T", "content": [{"type": "text", "text": "w " * 900}]},
        {"type": "document", "source": {"type": "text", "data": "w " * 900}},
        {"type": "text-plain", "text": "w " * 900, "mime_type": "text/plain"},
        {"type": "compaction", "content": "w " * 900},
        {"searchResult": {"title": "T", "content": [{"text": "w " * 900}]}},
        {"json": {"found": "w " * 900}},
    ],
)
def test_text_inside_other_blocks_is_counted_and_is_no_guess(block):
    asking = AIMessage("", tool_calls=[call()])
    counter = TokenCounter(SONNET, tokenizer=str.split).for_call()
    size = counter.size([asking, ToolMessage([block], tool_call_id="c1")])
    assert 900 < size.tokens < 1_020 and size.guessed == 0


@pytest.mark.parametrize(
    ("rule", "text", "real"),
    [
        (scaling.GEMMA, "Order 20310314 came to 48215 units.", 20),
        (scaling.QWEN, "Order 20310314 came to 48215 units.", 20),
        (scaling.CLAUDE_3, PROSE, 13),
        (scaling.CLAUDE_4_7, PROSE, 22),
    ],
)
def test_scaling_comes_near_the_real_tokenizer(rule, text, real):
    assert scaling.scaled(rule).count(text) == pytest.approx(real, rel=0.15)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the claude extra needs Python 3.12")
def test_the_claude_extra_gives_the_counts_that_ctok_documents():
    models = (SONNET, "claude-opus-4-7", "claude-sonnet-5")
    assert [TokenCounter(model).count("hello, world") for model in models] == [10, 15, 10]
    assert TokenCounter(SONNET).count_text("\ud800") > 0
