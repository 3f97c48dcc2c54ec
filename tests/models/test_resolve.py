"""Names, limits, and what is read from a model object."""

import pytest
from langchain.chat_models import init_chat_model
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import ConfigurableField

from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.models.spec import Limits
from tests.counting.samples import Person, weather


def named(name):
    return AIMessage("", response_metadata={"model_name": name})


@pytest.mark.parametrize(
    "name",
    [
        "gpt-4o-mini-2024-07-18",
        " GPT-4o-Mini ",
        "openai/gpt-4o-mini",
        "openai:gpt-4o-mini",
        "azure/gpt-4o-mini",
        "azure_openai:gpt-4o-mini",
        "openrouter/openai/gpt-4o-mini",
        "ft:gpt-4o-mini-2024-07-18:acme:support:9xYz",
        "gpt-4o-mini-2024-07-18.ft-0a1b2c",
    ],
)
def test_a_name_as_people_write_it(name):
    counter = TokenCounter(name)
    assert (counter.exact, counter.known) == (True, True)
    assert counter.limits == Limits(128_000, None, 16_384)
    assert counter.count("Hello") == 8


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("gpt-35-turbo-0613", (4_096, None, None)),
        ("gpt-3.5-turbo", (16_385, None, 4_096)),
        ("gpt-4", (8_192, None, None)),
        ("gpt-4-0125-preview", (128_000, None, 4_096)),
        ("gpt-4.1", (1_047_576, None, 32_768)),
        ("azure/gpt-4.1", (300_000, None, 32_768)),
        ("gpt-5-2025-08-07", (400_000, 272_000, 128_000)),
        ("gpt-5.2-chat-latest", (128_000, 111_616, 16_384)),
        ("gpt-5.4", (1_050_000, 922_000, 128_000)),
        ("gpt-5.4-mini", (400_000, 272_000, 128_000)),
        ("o3", (200_000, 200_000, 100_000)),
        ("gpt-6-sol", (1_050_000, 922_000, 128_000)),
        ("anthropic:claude-haiku-4-5", (200_000, None, None)),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", (200_000, None, None)),
        ("models/gemini-2.5-pro", (1_048_576, None, None)),
        ("our-own-model", (None, None, None)),
        (None, (None, None, None)),
    ],
)
def test_limits(name, limits):
    assert TokenCounter(name).limits == limits


@pytest.mark.parametrize("name", ["gpt-5.9", "gpt-7-mini", "o7", "gpt-5-turbo"])
def test_a_newer_name_gets_the_newest_rules_and_is_inexact(name):
    counter, options = TokenCounter(name), {"tools": [weather], "use_responses_api": False}
    assert counter.count("Hi", **options) == TokenCounter("gpt-5.6").count("Hi", **options)
    assert counter.known and not counter.exact


def test_tiktoken_model_name_says_what_a_stranger_is(server):
    assert TokenCounter(server.openai("house", tiktoken_model_name="gpt-4o")).exact
    assert TokenCounter(server.openai("gpt-5", tiktoken_model_name="gpt-4")).model_name == "gpt-5"


def test_a_profile_only_lowers_known_limits(server):
    assert TokenCounter(server.openai("gpt-5.4")).limits.input_cap == 922_000
    profile = {"max_input_tokens": 4_000}
    assert TokenCounter(server.openai(profile=profile)).limits == (128_000, 4_000, 16_384)
    fake = FakeListChatModel(responses=[""], profile=profile)
    assert TokenCounter(fake).limits.window == 4_000
    assert TokenCounter(None).for_model(fake).limits.window == 4_000


def test_a_deployment_is_estimated_until_a_reply_names_the_model(server):
    server.model = "gpt-4-0613"
    model = server.azure()
    counter = TokenCounter(model)
    sibling = counter.for_model(model.bind_tools([weather]))
    estimate = counter.count("こんにちは、世界。")
    assert (counter.known, counter.exact, counter.limits) == (False, False, Limits())
    sibling.observe(model.invoke("こんにちは、世界。"))
    assert (counter.model_name, counter.exact, counter.limits.window) == ("gpt-4-0613", True, 8192)
    assert estimate > counter.count("こんにちは、世界。") == server.calls[0].prompt_tokens


def test_a_deployment_named_like_a_model_lends_its_limits_and_no_more(server):
    counter = TokenCounter(server.azure("gpt-4o"))
    assert (counter.known, counter.exact, counter.limits.window) == (False, False, 128_000)
    counter.observe(named("gpt-35-turbo"))
    assert counter.limits.window == 16_385
    assert TokenCounter(server.azure("gpt-4o-team")).limits == Limits()


def test_azures_model_version_is_part_of_the_name(server):
    model = server.azure(model="gpt-35-turbo", model_version="0301")
    assert TokenCounter(model).model_name == "gpt-3.5-turbo-0301"


def test_a_recognised_name_is_not_overruled_by_a_reply():
    counter = TokenCounter("gpt-4o")
    counter.observe(named("gpt-4"))
    assert counter.model_name == "gpt-4o"


def test_a_name_that_only_resembles_a_models_gives_way_to_a_reply():
    counter = TokenCounter("azure/gpt-4-prod")
    assert (counter.exact, counter.limits.window) == (False, 8_192)
    counter.observe(named("gpt-4o-2024-08-06"))
    assert (counter.exact, counter.limits.window) == (True, 128_000)


def test_for_model_keeps_our_identity_unless_the_model_is_another(server):
    ours = TokenCounter("gpt-3.5-turbo-0613")
    assert ours.for_model(server.azure()).limits.window == 4_096
    assert ours.for_model(FakeListChatModel(responses=[""])).exact
    assert ours.for_model(server.openai("gpt-3.5-turbo")).limits.window == 4_096
    assert ours.for_model(server.openai("gpt-5")).model_name == "gpt-5"


def test_a_call_or_a_binding_may_name_another_model(server):
    model = server.openai("gpt-4o")
    assert TokenCounter(model).for_call(None, {"model": "gpt-4"}).spec.limits.window == 8_192
    assert TokenCounter(model.bind(model="gpt-4")).model_name == "gpt-4"


def test_configurable_models_count_as_their_default(server):
    fields = server.openai("gpt-4").configurable_fields(model_name=ConfigurableField("model"))
    assert TokenCounter(fields).model_name == "gpt-4"
    open_ended = init_chat_model("openai:gpt-4", configurable_fields="any", api_key="test")
    assert TokenCounter(open_ended).model_name == "gpt-4"


def test_the_output_limit_in_any_spelling(server):
    model = server.openai(max_tokens=100)
    assert TokenCounter(server.openai()).for_call().max_output is None
    assert TokenCounter(model).for_call().max_output == 100
    assert TokenCounter(model.bind(max_completion_tokens=50)).for_call().max_output == 50
    assert TokenCounter(model).for_call(None, {"max_output_tokens": 20}).max_output == 20
    assert TokenCounter(server.openai(extra_body={"max_tokens": 7})).for_call().max_output == 7
    assert TokenCounter("our-own-model").for_call(None, {"num_predict": -1}).max_output is None


def test_history_on_the_server_is_noticed(server):
    assert TokenCounter(server.openai(use_previous_response_id=True)).for_call().server_side_history
    assert (
        TokenCounter("gpt-4o")
        .for_call(None, {"previous_response_id": "resp_1"})
        .server_side_history
    )
    assert not TokenCounter("gpt-4o").for_call().server_side_history


def test_what_a_callback_sees_is_enough(server):
    model = server.openai("gpt-5", max_tokens=9).bind_tools([weather])
    params = model.bound._get_invocation_params(**model.kwargs)
    meter = TokenCounter("gpt-5").for_call(None, params)
    assert (
        meter.overhead_size(None).tokens
        == TokenCounter(model).for_call().overhead_size(None).tokens
    )
    assert (meter.has_tools, meter.reasons, meter.max_output) == (True, True, 9)
    assert not TokenCounter("gpt-4o").for_call().reasons


def test_claude_with_its_bindings():
    model = ChatAnthropic(model="claude-haiku-4-5", api_key="test", max_tokens=64)
    counter = TokenCounter(model)
    assert (counter.known, counter.exact, counter.for_call().max_output) == (True, False, 64)
    assert counter.limits.window == 200_000
    assert TokenCounter(model.bind_tools([weather])).count("Hi") > counter.count("Hi") + 500
    structured = model.with_structured_output(Person, method="json_schema")
    assert TokenCounter(structured).count("Hi") > counter.count("Hi") + 200


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: TokenCounter(42),
        lambda: TokenCounter("gpt-4o", tokenizer="o200k_base"),
        lambda: TokenCounter("gpt-4o").count(42),
        lambda: TokenCounter("gpt-4o").count_request({"messages": [AIMessage("")]}),
    ],
)
def test_a_wrong_type_is_named(mistake):
    with pytest.raises(TypeError, match=r"got|count\(\)"):
        mistake()


@pytest.mark.parametrize("name", ["gpt-4-0613", "gpt-5", "deepseek-chat"])
def test_a_model_that_is_switched_leaves_the_first_ones_profile_behind(server, name):
    llm, limits = server.openai("gpt-4o"), TokenCounter(server.openai(name)).limits
    configured = llm.configurable_fields(model_name=ConfigurableField("name"))
    assert TokenCounter(llm.bind(model=name)).limits == limits
    assert TokenCounter(configured.with_config(name=name)).limits == limits


def test_a_dash_may_stand_for_the_dot_in_a_version():
    assert TokenCounter("gpt-4-1-mini").limits == TokenCounter("gpt-4.1-mini").limits
    assert TokenCounter("gpt-4-1106-preview").limits.window == 128_000
