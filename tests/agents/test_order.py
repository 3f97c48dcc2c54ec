"""The fit sees the final request, wherever the middleware is listed."""

from dataclasses import replace

import pytest
from deepagents import create_deep_agent
from deepagents.backends.utils import create_file_data
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, wrap_model_call
from langchain.chat_models import init_chat_model
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.messages import SystemMessage
from langchain_openai import ChatOpenAI

from langchain_tokenwindow import TokenWindow
from langchain_tokenwindow.middleware import TokenWindowMiddleware
from tests.support.anthropic import AnthropicServer
from tests.support.chats import chat, prose
from tests.support.server import Refused, Reply
from tests.support.versions import needs

LONG = {"messages": [*chat(300), "Well?"]}


def look(topic: str) -> str:
    """Look something up."""
    return f"About {topic}: {prose(2500, topic)}"


def capped(tokens=3000, **options):
    return TokenWindowMiddleware(TokenWindow(max_input_tokens=tokens), **options)


def changing(change):
    return wrap_model_call(lambda request, handler: handler(change(request)), name="Changing")


def receipt(result):
    return result["messages"][-1].response_metadata["tokenwindow"]


def only_gpt_4_is_up(call):
    if call.body["model"] != "gpt-4":
        raise Refused("Down.", status=500)
    return "OK"


def test_a_prompt_that_is_added_later_is_budgeted(server):
    later = changing(lambda request: request.override(system_message=SystemMessage(prose(1500))))
    result = create_agent(server.openai(), [look], middleware=[capped(), later]).invoke(LONG)
    assert receipt(result)["tokens"] == server.calls[0].prompt_tokens <= 3000


@pytest.mark.parametrize("order", [1, -1])
def test_a_fallback_model_is_fitted_for_itself(server, order):
    server.reply = only_gpt_4_is_up
    middleware = [ModelFallbackMiddleware(server.openai("gpt-4")), TokenWindowMiddleware()]
    create_agent(server.openai(), [look], middleware=middleware[::order]).invoke(LONG)
    assert server.calls[1].prompt_tokens < 8192 < server.calls[0].prompt_tokens


def test_so_is_one_of_the_models_own_fallbacks(server):
    server.reply = only_gpt_4_is_up
    llm = server.openai().with_fallbacks([server.openai("gpt-4")])
    create_agent(llm, [look], middleware=[TokenWindowMiddleware()]).invoke(LONG)
    assert server.calls[1].prompt_tokens < 8192 < server.calls[0].prompt_tokens
    assert [len(call.body["tools"]) for call in server.calls] == [1, 3]


def test_and_a_model_that_the_config_chooses(server):
    llm = init_chat_model(base_url=f"{server.url}/v1", api_key="test")
    agent = create_agent(llm, [look], middleware=[TokenWindowMiddleware()])
    agent.invoke(LONG, {"configurable": {"model": "openai:gpt-4"}})
    assert server.calls[0].body["model"] == "gpt-4" and server.calls[0].prompt_tokens < 8192


@pytest.mark.parametrize(
    "change",
    [
        lambda request: request.override(model=request.model.bind(seed=7)),
        lambda request: request.override(model=request.model.model_copy(update={"seed": 7})),
        lambda request: replace(request, model=request.model.bind(seed=7).with_retry()),
    ],
)
def test_a_model_that_is_made_from_the_given_one_is_fitted_once(server, change):
    fits = []
    window = TokenWindowMiddleware(TokenWindow(max_input_tokens=3000, on_fit=fits.append))
    create_agent(server.openai(), [look], middleware=[window, changing(change)]).invoke(LONG)
    assert server.calls[0].body["seed"] == 7
    assert [fit.tokens for fit in fits] == [server.calls[0].prompt_tokens]


def test_later_middleware_sees_the_real_model_and_the_whole_history(server):
    llm = server.openai()

    def check(request):
        assert isinstance(request.model, ChatOpenAI) and request.model.profile == llm.profile
        assert request.model == llm and llm == request.model and len(request.messages) == 601
        assert "tokenwindow" not in request.model.invoke("An aside.").response_metadata
        return request

    assert receipt(create_agent(llm, middleware=[capped(), changing(check)]).invoke(LONG))


def test_prompt_caching_knows_its_model():
    with AnthropicServer() as server:
        caching = AnthropicPromptCachingMiddleware(unsupported_model_behavior="raise")
        create_agent(server.claude(), [look], middleware=[capped(), caching]).invoke(LONG)
    assert "cache_control" in str(server.calls[0].body) and server.calls[0].prompt_tokens < 3000


def test_another_middlewares_overflow_is_not_taken_for_the_models(server):
    fits = []

    def overflow(request):
        fits.append(request)
        return request.model.invoke(prose(6000))

    server.window = 4000
    agent = create_agent(server.openai(), middleware=[capped(), changing(overflow)])
    with pytest.raises(Exception, match="maximum context length"):
        agent.invoke(LONG)
    assert len(fits) == len(server.calls) == 1


def test_of_two_windows_the_later_one_fits(server):
    middleware = [capped(5000), capped(2000, name="Second")]
    result = create_agent(server.openai(), [look], middleware=middleware).invoke(LONG)
    assert receipt(result)["budget"] == 2000 and len(server.calls[0].body["tools"]) == 3


def test_the_cap_holds_in_a_deep_agent_with_memory(server):
    server.reply = lambda call: (
        Reply(calls=[("look", {"topic": str(len(server.calls))})]) if len(server.calls) < 8 else "."
    )
    agent = create_deep_agent(
        server.openai(), [look], memory=["/AGENTS.md"], middleware=[capped(12_000)]
    )
    files = {"/AGENTS.md": create_file_data(f"REMEMBER {prose(4000)}")}
    result = agent.invoke({"messages": "Go.", "files": files})
    assert "REMEMBER" in server.calls[-1].text and receipt(result)["dropped"]
    assert receipt(result)["tokens"] == pytest.approx(server.calls[-1].prompt_tokens, rel=0.002)
    assert max(call.prompt_tokens for call in server.calls) <= 12_000


@needs("deepagents", "0.7", "cannot replace a middleware by its name")
@pytest.mark.parametrize("subagent", ["general-purpose", "reader"])
def test_a_sub_agent_is_capped_and_searches_only_its_own_thread(server, subagent):
    task = {"description": "Read on.", "subagent_type": subagent}
    script = [
        Reply(calls=[("task", task)]),
        *(Reply(calls=[("look", {"topic": f"topic{n}"})]) for n in range(5)),
        Reply(calls=[("search_history", {"query": "topic0 pelican"})]),
        "Read.",
        "Done.",
    ]
    server.reply = lambda call: script.pop(0)
    middleware = capped(8000, name="SummarizationMiddleware")
    reader = {"name": "reader", "description": "Reads.", "system_prompt": "Read."}
    subagents = [{**reader, "middleware": [middleware]}]
    agent = create_deep_agent(server.openai(), [look], middleware=[middleware], subagents=subagents)
    agent.invoke({"messages": "The password is pelican."})
    found = server.calls[-2].messages[-1]["content"]
    assert "About topic0" in found and "pelican" not in found
    assert max(call.prompt_tokens for call in server.calls) <= 8000
