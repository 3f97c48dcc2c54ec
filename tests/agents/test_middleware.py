import pickle
import re
from collections import defaultdict
from copy import deepcopy
from itertools import count as counter
from itertools import pairwise

import pytest
from blockbuster import blockbuster_ctx
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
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

from langchain_tokenwindow import (
    Digest,
    Recall,
    Relevance,
    Strategy,
    Summarize,
    TokenWindow,
    Truncate,
)
from langchain_tokenwindow.middleware import TokenWindowMiddleware
from tests.support.anthropic import AnthropicServer
from tests.support.chats import Scripted, chat, prose, text_of, tool_round
from tests.support.server import Reply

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


@pytest.mark.parametrize(
    ("strategy", "how", "responses"),
    [
        (Digest, "invoke", False),
        (Truncate, "astream", False),
        (Relevance, "ainvoke", True),
        (Summarize, "stream", True),
    ],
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


@pytest.mark.parametrize(("strategy", "output_version"), [(Digest, "v0"), (Relevance, "v1")])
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


def test_what_is_recalled_changes_only_at_a_cut(server):
    calls = Reply(calls=[("tool_0", {"topic": "a", "words": 300})])
    server.reply = lambda call: calls if len(server.calls) < 15 else "Lisbon."
    agent = agent_for(server.openai(), tools=TOOLS[:1], strategy=Relevance, max_input_tokens=3000)
    old = [HumanMessage("My cat is from Lisbon."), AIMessage("Oh."), *chat(40)]
    late = [HumanMessage("The cat is grey."), AIMessage("Oh."), *chat(8)]
    given = [*old, *chat(40), *late, ("user", "Where is my cat from?")]
    replies = agent.invoke({"messages": given}, THREAD)["messages"][len(given) :: 2]
    quotes = defaultdict(set)
    for reply, call in zip(replies, server.calls, strict=True):
        quoted = "".join(re.findall("<earlier_messages>.*?</earlier_messages>", call.text, re.S))
        quotes[reply.response_metadata["tokenwindow"]["cut"]].add(quoted)
        assert "Lisbon" in quoted
    assert 1 < len(quotes) < len(replies) and all(len(each) == 1 for each in quotes.values())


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
    middleware = middleware[:: -1 if window_first else 1]
    agent = create_agent(model, middleware=middleware, checkpointer=InMemorySaver())
    agent.invoke({"messages": "My address is ana@example.com"}, THREAD)
    agent.invoke({"messages": [*chat(60), "What is my address?"]}, THREAD)
    for request in (writer.requests[0], model.requests[1]):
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


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("how", ["stream", "astream"])
async def test_a_streamed_reply_has_one_receipt(server, how, streams):
    server.reply = "A reply in several chunks."
    llm = server.openai(disable_streaming=not streams, stream_usage=True)
    agent = agent_for(llm, max_input_tokens=5000)
    chunks = [chunk for chunk, _ in await ask(how, agent, "Well?")]
    streamed = [chunk.response_metadata.get("tokenwindow") for chunk in chunks]
    assert (len(chunks) > 1) == streams and not any(streamed[1:])
    saved = agent.get_state(THREAD).values["messages"][-1].response_metadata["tokenwindow"]
    assert streamed[0]["tokens"] == saved["tokens"] == server.calls[0].prompt_tokens


def test_by_default_nothing_private_is_streamed(server):
    server.reply = lambda call: (
        "Done." if server.calls[1:] else Reply(calls=[("search_history", {"query": "river"})])
    )
    agent = agent_for(server.openai(), max_input_tokens=5000)
    given = {"messages": [*chat(200), "Go."]}
    for mode, part in agent.stream(given, THREAD, stream_mode=["values", "updates"]):
        for state in part.values() if mode == "updates" else [part]:
            assert set(state) == {"messages"}
    assert "<#" in server.calls[1].text


def test_output_keys_keep_a_summary_out_of_the_streams():
    summarize = Summarize(Scripted(reply="Hidden."))
    agent = agent_for(Scripted(), tools=[], strategy=summarize, max_input_tokens=1500)
    options = {"stream_mode": ["values", "updates"], "output_keys": ["messages"]}
    streamed = list(agent.stream({"messages": [*chat(60), "Hi"]}, THREAD, **options))
    assert "Hidden." not in str(streamed) and "Hidden." in str(agent.get_state(THREAD).values)


@pytest.mark.parametrize("copy", [deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_used_middleware_can_be_copied(server, copy):
    middleware = TokenWindowMiddleware(TokenWindow(max_input_tokens=3000), name="Window")
    for _ in range(2):
        agent = create_agent(server.openai(), TOOLS[:1], middleware=[middleware])
        agent.invoke({"messages": [*chat(100), "Hi"]})
        middleware = copy(middleware)
    assert server.calls[0].body == server.calls[1].body and middleware.name == "Window"


async def test_the_event_loop_is_never_blocked(server):
    search = Reply(calls=[("search_history", {"query": "river"}), ("read_history", {"ref": 1})])
    server.reply = lambda call: "Done." if call.messages[-1]["role"] == "tool" else search
    llm = server.openai()
    await llm.ainvoke("The client loads its modules on first use.")
    agent = agent_for(llm, max_input_tokens=5000)
    with blockbuster_ctx():
        result = await agent.ainvoke({"messages": [*chat(200), "Go."]}, THREAD)
    assert result["messages"][-2].text.startswith("<#1 ")


def test_the_time_zone_reaches_the_strategies():
    zones = []

    class Noting(Strategy):
        def allowance(self, budget):
            return 200

        def recall(self, past):
            zones.append(str(past.timezone))
            return Recall()

    agent = agent_for(Scripted(), tools=[], strategy=Noting, max_input_tokens=1500)
    config = {"configurable": {"thread_id": "1", "timezone": "Asia/Tokyo"}}
    agent.invoke({"messages": [*chat(60), "Hi"]}, config)
    assert zones == ["Asia/Tokyo"]
