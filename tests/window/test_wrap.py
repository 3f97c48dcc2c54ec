from functools import reduce
from operator import add

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.runnables import ConfigurableField, RunnableLambda
from pydantic import BaseModel, Field

from langchain_tokenwindow import ContextBudgetError, TokenWindow
from tests.support import data
from tests.support.chats import chat, count, prose
from tests.support.server import Refused

LONG = [*chat(400), HumanMessage("And now?")]
TOOLS = [
    {"name": f"tool_{n}", "description": prose(60, n), "parameters": {"type": "object"}}
    for n in range(10)
]


class Verdict(BaseModel):
    word: str = Field(description=prose(300))


async def run(how, runnable, value):
    if how == "astream":
        return [chunk async for chunk in runnable.astream(value)]
    if how == "ainvoke":
        return await runnable.ainvoke(value)
    return list(runnable.stream(value)) if how == "stream" else runnable.invoke(value)


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize(
    "bind",
    [
        lambda wrap, llm: wrap(llm.bind_tools(TOOLS)),
        lambda wrap, llm: wrap(llm).bind_tools(TOOLS),
        lambda wrap, llm: wrap(llm.bind_tools(TOOLS).with_retry()),
        lambda wrap, llm: wrap(llm.with_structured_output(Verdict)),
        lambda wrap, llm: wrap(wrap(llm).with_structured_output(Verdict, include_raw=True)),
    ],
)
def test_bindings_are_budgeted_as_the_server_bills_them(server, bind, responses):
    server.reply, fits = '{"word": "yes"}', []
    window = TokenWindow(max_input_tokens=1500, cut_to=1.0, on_fit=fits.append)
    bind(window.wrap, server.openai(use_responses_api=responses)).invoke(LONG)
    assert 1400 < server.calls[0].prompt_tokens == fits[0].tokens <= 1500
    assert len(fits) == 1


def test_a_fallback_is_fitted_for_its_own_window(server):
    def reply(call):
        if call.body["model"] == "gpt-4o":
            raise Refused("Down.", status=500)
        return "OK"

    server.reply = reply
    model = server.openai("gpt-4o").with_fallbacks([server.openai("gpt-4")])
    TokenWindow(model, context_window=16_000).wrap(model).invoke(LONG)
    assert server.calls[1].prompt_tokens < 8192 < server.calls[0].prompt_tokens < 16_000


def test_a_configured_model_is_fitted_for_itself(server):
    model = server.openai("gpt-4o").configurable_fields(model_name=ConfigurableField("name"))
    wrapped = TokenWindow().wrap(model)
    wrapped.invoke(LONG)
    wrapped.invoke(LONG, {"configurable": {"name": "gpt-4"}})
    assert server.calls[1].prompt_tokens < 8192 < server.calls[0].prompt_tokens


def test_any_runnable_can_stand_for_the_model():
    assert (
        TokenWindow("gpt-4o", max_input_tokens=500).wrap(RunnableLambda(count)).invoke(LONG) <= 500
    )


@pytest.mark.parametrize("how", ["invoke", "stream", "ainvoke", "astream"])
@pytest.mark.parametrize("surcharge", [0, 2500])
async def test_an_overflow_is_refitted_once_and_remembered(server, how, surcharge):
    server.window, server.surcharge = 8192, surcharge
    wrapped = TokenWindow().wrap(server.openai())
    messages = list(LONG)
    for _ in range(3):
        reply = await run(how, wrapped, messages)
        messages += [reduce(add, reply) if "stream" in how else reply, HumanMessage("And now?")]
    assert [call.status for call in server.calls] == [400, 200, 200, 200]
    assert server.calls[-1].prompt_tokens > 4500


def test_a_second_overflow_and_any_other_error_are_raised(server):
    def refuse(call):
        raise error

    server.reply = refuse
    wrapped = TokenWindow().wrap(server.openai())
    error = Refused("Too long.", code="context_length_exceeded")
    with pytest.raises(Exception, match="Too long"):
        wrapped.invoke(LONG)
    error = Refused("Rate limit reached on tokens per min.", status=429)
    with pytest.raises(Exception, match="Rate limit"):
        wrapped.invoke(LONG)
    # A correction that did not help is not kept.
    assert [len(call.messages) == len(LONG) for call in server.calls] == [True, False, True]


def test_a_question_over_the_reported_limit_is_a_budget_error(server):
    server.window = 2000
    with pytest.raises(ContextBudgetError, match="2000"):
        TokenWindow().wrap(server.openai()).invoke(prose(3000))
    assert len(server.calls) == 1


def test_real_overflow_bodies_are_refitted_and_other_errors_are_not(server):
    for row in data.rows("usage/errors.jsonl"):

        def reply(call, row=row):
            if len(server.calls) > 1:
                return "OK"
            refusal = Refused("")
            refusal.body = row["body"]
            raise refusal

        server.calls, server.reply = [], reply
        wrapped = TokenWindow().wrap(server.openai())
        if row["category"] == "context_length":
            wrapped.invoke(LONG)
            assert server.calls[1].prompt_tokens < server.calls[0].prompt_tokens
        else:
            with pytest.raises(Exception, match="400"):
                wrapped.invoke(LONG)
            assert len(server.calls) == 1


def test_a_deployment_is_exact_once_a_reply_names_its_model(server):
    server.model, fits = "gpt-4o-2024-08-06", []
    wrapped = TokenWindow(context_window=8192, on_fit=fits.append).wrap(server.azure())
    list(wrapped.stream(LONG))
    wrapped.invoke(LONG)
    assert [fit.exact for fit in fits] == [False, True]
    assert fits[1].tokens == server.calls[1].prompt_tokens


def test_history_on_the_providers_side_is_refused(server):
    with pytest.raises(ValueError, match="use_previous_response_id"):
        TokenWindow().wrap(server.openai(use_previous_response_id=True))
