"""From a model, or its name, to a frozen spec."""

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_core.messages import AIMessage
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_mistralai import ChatMistralAI
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI

from benchmarks import catalogue
from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.models.names import normalise
from tests.support.versions import needs


def spec(model, **settings):
    return TokenCounter(model).for_call(None, settings).spec


@pytest.mark.parametrize(
    ("name", "bare"),
    [
        (" Azure/GPT-35-Turbo ", "gpt-3.5-turbo"),
        ("openai:ft:gpt-4o-mini:acme::1", "gpt-4o-mini:acme::1"),
        ("us.openai.gpt-5.4", "gpt-5.4"),
        ("bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5-20251001"),
        ("claude-3-5-sonnet-v2@20241022", "claude-3-5-sonnet-20241022"),
        ("anthropic/claude-sonnet-4.5", "claude-sonnet-4-5"),
        ("ollama:qwen3:8b", "qwen3:8b"),
    ],
)
def test_names(name, bare):
    assert normalise(name) == bare


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("gpt-3.5-turbo-instruct", (4_096, None, None)),
        ("gpt-5.6-cyber", (400_000, 272_000, 128_000)),
        ("us.openai.gpt-5.6-sol", (1_050_000, 922_000, 128_000)),
        ("gpt-daybreak-blue-latest", (1_050_000, 922_000, 128_000)),
        ("gpt-daybreak-red-latest", (400_000, 272_000, 128_000)),
        ("gpt-6.2-sol-healthcare", (1_050_000, 922_000, 128_000)),
        ("claude-mythos-5", (1_000_000, None, None)),
        ("deepseek-chat", (1_000_000, None, None)),
        ("gemini-2.5-flash-image", (32_768, None, None)),
        ("claude-sonnet-4-5@20250929", (200_000, None, None)),
    ],
)
def test_limits(name, limits):
    assert spec(name).limits == limits


@pytest.mark.parametrize(
    ("name", "window", "step"),
    [
        ("gpt-4.1", 1_047_576, None),
        ("gpt-5.4-mini", 400_000, None),
        ("gpt-5.4", 1_050_000, 272_000),
        ("gpt-6-cyber", 1_050_000, 272_000),
        ("gpt-6.1-sol", 1_050_000, 272_000),
        ("claude-haiku-5-5", 1_000_000, 100_000),
        ("global.anthropic.claude-haiku-5-5", 1_000_000, 100_000),
        ("claude-sonnet-4-6", 1_000_000, None),  # Its step was withdrawn.
        ("gemini-3.1-pro-preview", 1_048_576, 200_000),
        ("qwen-plus", 1_000_000, 256_000),
        ("qwen3-max", 262_144, None),
        ("my-own-model", None, None),
    ],
)
def test_the_price_step(name, window, step):
    assert (spec(name).limits.window, spec(name).price_step) == (window, step)


@needs("langchain-openai", "1.8.8", "comes with profiles that have since been corrected")
def test_no_limit_is_above_langchains_own():
    assert list(catalogue.disagreements(catalogue.from_profiles())) == []


def test_the_client_and_the_family_are_separate_facts():
    key, aws = {"api_key": "dummy"}, {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    claude = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
    models = [
        (ChatOpenAI(model="gpt-4o", **key), "openai", "openai"),
        (ChatOpenAI(model="gpt-5-pro", **key), "openai-responses", "openai"),
        (ChatOpenAI(model="anthropic/claude-haiku-4.5", **key), "openai", "claude"),
        (ChatAnthropic(model="deepseek-chat", **key), "anthropic", "template"),
        (ChatGoogleGenerativeAI(model="gemini-2.5-pro", **key), "google", "gemini"),
        (ChatBedrockConverse(model=claude, region_name="us-east-1", **aws), "bedrock", "claude"),
        (ChatMistralAI(model="mistral-small-latest", **key), "mistral", "template"),
        (ChatOllama(model="qwen3"), "ollama", "template"),
        (claude, "anthropic", "claude"),
        ("our-own-model", "other", "template"),
    ]
    for model, client, family in models:
        assert (spec(model).client, spec(model).family) == (client, family)


@pytest.mark.parametrize(
    ("name", "keeps", "checks"),
    [
        ("claude-3-7-sonnet-latest", False, False),
        ("claude-sonnet-4-20250514", False, False),
        ("claude-sonnet-4-5", False, False),
        ("claude-opus-4-5", True, False),
        ("claude-sonnet-4-6", True, False),
        ("claude-fable-5", True, False),
        ("claude-fable-5-1", True, True),
        ("claude-haiku-5-5", True, True),
    ],
)
def test_what_claude_does_with_thinking(name, keeps, checks):
    assert (spec(name).keeps_earlier_thinking, spec(name).checks_thinking_prefix) == (keeps, checks)


def test_ollama_never_takes_a_hosted_models_window():
    model = ChatOllama(model="deepseek-r1")
    assert spec(model).limits.window == spec("ollama:deepseek-r1").limits.window == 4_096
    assert TokenCounter("gpt-4o").for_call(model).spec.limits.window == 4_096
    assert spec(model.bind(options={"num_ctx": 9_000})).limits.window == 9_000
    roomy = ChatOllama(model="deepseek-r1", num_ctx=32_000)
    assert spec(roomy).limits.window == 32_000
    assert spec(roomy, options={"temperature": 0}).limits.window == 4_096


def test_the_id_tells_hosts_apart_and_holds_no_secret():
    def model_id(name, url):
        return spec(ChatOpenAI(model=name, base_url=url, api_key="dummy")).id

    assert model_id("GPT-4o", "http://127.0.0.1:1") == "gpt-4o"
    assert model_id("local", "http://ana:pw@127.0.0.1:1/v1") == model_id(
        "local", "http://127.0.0.1:1"
    )
    assert model_id("local", "http://127.0.0.1:1") != model_id("local", "http://127.0.0.1:2")


def reply(name, provider="openai"):
    return AIMessage("", response_metadata={"model_name": name, "model_provider": provider})


def test_a_deployment_learns_only_from_its_own_replies(server):
    counter, one, other = TokenCounter(None), server.azure("one"), server.azure("other")
    before = counter.for_call(one).spec
    counter.observe(reply("claude-haiku-4-5", "anthropic"), one)
    counter.observe(reply("gpt-4"), one.with_fallbacks([server.openai("gpt-4")]))
    counter.observe(reply("gpt-4"), other)
    assert counter.for_call(one).spec == before
    counter.observe(reply("gpt-4o"), one)
    after = counter.for_call(server.azure("one")).spec
    assert (after.name, after.exact, after.id) == ("gpt-4o", True, before.id)


def test_no_other_model_is_renamed(server):
    for model in "claude-sonnet-4-5", server.openai("local"), server.azure("model-router"):
        counter = TokenCounter(model)
        counter.observe(reply("gpt-4.1"))
        assert counter.for_call().spec == spec(model)
