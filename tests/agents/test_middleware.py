import re
from itertools import count as counter
from itertools import pairwise

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    PIIMiddleware,
)
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from pydantic import BaseModel, Field

from langchain_tokenwindow import Relevance, Summarize, TokenWindow, Truncate
from langchain_tokenwindow.middleware import TokenWindowMiddleware
from tests.support.anthropic import AnthropicServer
from tests.support.chats import Scripted, chat, prose, text_of, tool_round
from tests.support.server import Refused, Reply

THREAD = {"configurable": {"thread_id": "1"}, "recursion_limit": 1000}
GIANT = f"HEAD {prose(27_000)} TAIL"


def look_up(topic: str, words: int = 60) -> str:
    return GIANT if topic == "giant" else f"About {topic}: {prose(words, topic)}"


TOOLS = [
    StructuredTool.from_function(look_up, name=f"tool_{n}", description=prose(65, n))
    for n in range(20)
]


def agent_for(llm, *middleware, tools=TOOLS, checkpointer=None, response_format=None, **options):
    return create_agent(
        llm,
        tools,
        system_prompt="Be thorough.",
        middleware=[*middleware, TokenWindowMiddleware(TokenWindow(**options))],
        checkpointer=checkpointer or InMemorySaver(),
        response_format=response_format,
    )


def two_rounds_a_turn(server):
    """Three parallel calls, twice, and then an answer. One result in turn 3 is giant."""
    steps = counter()

    def reply(call):
        if "running summary" in str(call.body):
            return "Hidden gist."
        turn, step = divmod(next(steps), 3)
        assert f"Question {turn}?" in call.text
        topics = [
            "giant" if (turn, step, n) == (3, 0, 1) else f"{turn}-{step}-{n}" for n in range(3)
        ]
        calls = [(f"tool_{n}", {"topic": topic}) for n, topic in enumerate(topics)]
        return Reply(f"Answer {turn}.", reasoning=True) if step == 2 else Reply("", calls, True)

    server.window, server.reply = 8192, reply


async def ask(how, agent, text):
    value = {"messages": [("user", text)]}
    if how == "astream":
        return [pair async for pair in agent.astream(value, THREAD, stream_mode="messages")]
    if how == "stream":
        return list(agent.stream(value, THREAD, stream_mode="messages"))
    return await agent.ainvoke(value, THREAD) if how == "ainvoke" else agent.invoke(value, THREAD)


@pytest.mark.parametrize("strategy", [Truncate, Relevance, Summarize])
@pytest.mark.parametrize(
    ("how", "responses"),
    [("invoke", False), ("astream", False), ("ainvoke", True), ("stream", True)],
)
async def test_twelve_turns_with_twenty_tools_and_a_giant_result(server, strategy, how, responses):
    two_rounds_a_turn(server)
    fits, llm = [], server.openai(use_responses_api=responses)
    agent = agent_for(llm, strategy=strategy, context_window=8192, on_fit=fits.append)
    for turn in range(12):
        output = await ask(how, agent, f"Question {turn}?")
        assert "Hidden gist" not in str(output)

    assert not server.refused
    sent = [call for call in server.calls if "tools" in call.body]
    assert [fit.tokens for fit in fits] == [call.prompt_tokens for call in sent]
    assert 1700 < fits[0].parts["tools and schema"] < 2100
    assert ("Hidden gist" in sent[-1].text) == (strategy is Summarize)
    messages = agent.get_state(THREAD).values["messages"]
    assert len(messages) == 120 and GIANT in [message.content for message in messages]
    assert "earlier_" not in text_of(messages)


@pytest.mark.parametrize("strategy", [Truncate, Relevance, Summarize])
@pytest.mark.parametrize("output_version", ["v0", "v1"])
def test_signed_thinking_is_kept_until_the_prefix_changes(strategy, output_version):
    with AnthropicServer() as server:
        two_rounds_a_turn(server)
        llm = server.claude().model_copy(update={"output_version": output_version})
        agent = agent_for(llm, tools=TOOLS[:3], strategy=strategy, context_window=8192)
        for turn in range(12):
            agent.invoke({"messages": [("user", f"Question {turn}?")]}, THREAD)
    assert not server.refused
    assert "signature" in str(server.calls[2].messages)
    assert "signature" in str(agent.get_state(THREAD).values["messages"][1].content)


def test_a_turn_of_a_hundred_rounds(server):
    def reply(call):
        done = len(server.calls) - 1
        assert "The question." in call.text and (not done or f"About {done - 1}:" in call.text)
        return (
            "Done."
            if done == 100
            else Reply(calls=[("tool_0", {"topic": str(done), "words": 150})])
        )

    server.window, server.reply = 8192, reply
    agent_for(server.openai(), context_window=8192).invoke({"messages": "The question."}, THREAD)
    assert len(server.calls) == 101 and not server.refused
    sent = [call.messages for call in server.calls]
    assert sum(later[: len(earlier)] != earlier for earlier, later in pairwise(sent)) <= 8


def test_what_is_recalled_holds_through_the_rounds(server):
    calls = Reply(calls=[("tool_0", {"topic": "a", "words": 300})])
    server.reply = lambda call: calls if len(server.calls) < 15 else "Lisbon."
    agent = agent_for(server.openai(), tools=TOOLS[:1], strategy=Relevance, max_input_tokens=3000)
    old = [HumanMessage("My cat is from Lisbon."), AIMessage("Oh."), *chat(40)]
    late = [HumanMessage("The cat is grey."), AIMessage("Oh."), *chat(8)]
    agent.invoke({"messages": [*old, *chat(40), *late, ("user", "Where is my cat from?")]}, THREAD)
    (quote,) = {re.search("<earlier_messages>.*</", call.text, re.S)[0] for call in server.calls}
    assert "Lisbon" in quote


class Verdict(BaseModel):
    word: str = Field(description=prose(300))


@pytest.mark.parametrize("output", [Verdict, ToolStrategy(Verdict), ProviderStrategy(Verdict)])
@pytest.mark.parametrize("model", ["gpt-4o-mini", "gpt-4"])
def test_structured_output_is_budgeted(server, output, model):
    answer = Reply(calls=[("Verdict", {"word": "yes"})])
    server.reply = lambda call: '{"word": "yes"}' if "response_format" in call.body else answer
    fits = []
    options = {"max_input_tokens": 3000, "on_fit": fits.append}
    agent = agent_for(server.openai(model), response_format=output, **options)
    result = agent.invoke({"messages": [*chat(60), ("user", "Well?")]}, THREAD)
    assert result["structured_response"] == Verdict(word="yes")
    assert fits[0].tokens == server.calls[0].prompt_tokens <= 3000


def facts(messages):
    return "Facts: " + " ".join(dict.fromkeys(re.findall(r"FACT-\w+", text_of(messages))))


def test_the_summary_survives_a_restart_and_follows_a_fork(tmp_path):
    writer, model = Scripted(reply=facts), Scripted()

    def say(*messages, config=THREAD):
        with SqliteSaver.from_conn_string(str(tmp_path / "agent.db")) as saver:
            options = {"strategy": Summarize(writer), "max_input_tokens": 1500}
            agent = agent_for(model, tools=[], checkpointer=saver, **options)
            assert set(agent.invoke({"messages": list(messages)}, config)) == {"messages"}
            return agent.get_state(THREAD).config

    early = say("FACT-a", *chat(60), "Hi")
    calls = len(writer.requests)
    say("Hi again")
    assert len(writer.requests) == calls and "FACT-a" in text_of(model.requests[-1])
    say("FACT-b", *chat(60), "Hi")
    assert "Facts: FACT-a FACT-b\n" in text_of(model.requests[-1])
    say("FACT-c", *chat(60), "Hi", config=early)
    assert "Facts: FACT-a FACT-c\n" in text_of(model.requests[-1])


def test_a_summary_in_state_is_not_used_once_a_message_is_edited():
    model = Scripted()
    agent = agent_for(
        model, tools=[], strategy=Summarize(Scripted(reply=facts)), max_input_tokens=1500
    )
    agent.invoke({"messages": [HumanMessage("FACT-old", id="1"), *chat(60), "Hi"]}, THREAD)
    agent.invoke({"messages": [HumanMessage("FACT-new", id="1"), "Hi"]}, THREAD)
    assert "Facts: FACT-new\n" in text_of(model.requests[-1])


@pytest.mark.parametrize("responses", [False, True])
def test_a_thread_with_an_unanswered_call_goes_on(server, responses):
    stranded = AIMessage([{"type": "reasoning", "id": "rs_900", "summary": []}])
    broken = ["Look.", tool_round(0, "x")[0], "Think.", stranded, "Hello?"]
    result = agent_for(server.openai(use_responses_api=responses)).invoke(
        {"messages": broken}, THREAD
    )
    assert not server.refused and len(result["messages"]) == 6


@pytest.mark.parametrize("how", ["invoke", "astream"])
async def test_an_overflow_is_refitted_inside_the_retry_middleware(server, how):
    server.window = 4000
    agent = agent_for(server.openai(), ModelRetryMiddleware(initial_delay=0))
    agent.update_state(THREAD, {"messages": chat(100)})
    await ask(how, agent, "One?")
    await ask(how, agent, "Two?")
    assert [call.status for call in server.calls] == [400, 200, 200]


def test_a_fallback_model_is_fitted_for_itself(server):
    def reply(call):
        if call.body["model"] != "gpt-4":
            raise Refused("Down.", status=500)
        return "OK"

    server.reply = reply
    agent = agent_for(server.openai(), ModelFallbackMiddleware(server.openai("gpt-4")))
    agent.invoke({"messages": [*chat(300), "Well?"]}, THREAD)
    assert server.calls[1].prompt_tokens < 8192 < server.calls[0].prompt_tokens


def test_a_run_resumes_after_a_human_approves(server):
    server.reply = lambda call: (
        "Done." if server.calls[1:] else Reply(calls=[("tool_0", {"topic": "giant"})])
    )
    agent = agent_for(
        server.openai(), HumanInTheLoopMiddleware({"tool_0": True}), context_window=8192
    )
    assert "__interrupt__" in agent.invoke({"messages": [*chat(200), "Go."]}, THREAD)
    result = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert result["messages"][-1].content == "Done." and server.calls[1].prompt_tokens < 8192


@pytest.mark.parametrize("window_first", [False, True])
def test_redacted_text_reaches_neither_the_summariser_nor_the_recall(window_first):
    writer, model = Scripted(reply="Gist."), Scripted()
    window = TokenWindow(strategy=[Summarize(writer), Relevance], max_input_tokens=1500)
    middleware = [PIIMiddleware("email"), TokenWindowMiddleware(window)]
    agent = create_agent(model, middleware=middleware[:: -1 if window_first else 1])
    old = ["My address is ana@example.com", AIMessage("Noted."), *chat(60)]
    agent.invoke({"messages": [*old, "What is my address?"]})
    for request in (writer.requests[0], model.requests[0]):
        assert "REDACTED_EMAIL" in text_of(request) and "ana@" not in text_of(request)


def test_the_window_works_in_a_plain_graph_node():
    model = Scripted(reply="Visible.")
    window = TokenWindow(
        model, strategy=Summarize(Scripted(reply="Hidden.")), max_input_tokens=1500
    )
    graph = StateGraph(MessagesState)
    graph.add_node(
        "chat", lambda state: {"messages": [model.invoke(window.invoke(state["messages"]))]}
    )
    graph.add_edge(START, "chat")
    streamed = graph.compile().stream({"messages": [*chat(60), "Hi"]}, stream_mode="messages")
    assert "".join(chunk.content for chunk, _ in streamed) == "Visible."
    assert "Hidden." in text_of(model.requests[0])
