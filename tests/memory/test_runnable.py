"""Receipts, models out of sight, waiting, and what LangChain expects of a `Runnable`."""

import asyncio
import copy
import pickle
import threading
from dataclasses import dataclass, field

import openai
import pytest
from langchain.chat_models import init_chat_model
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import convert_to_openai_messages
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder, PromptTemplate
from langchain_core.runnables import ConfigurableField, RunnableLambda, RunnablePassthrough
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.graph import MessagesState, StateGraph
from pydantic import ValidationError

from langchain_tokenwindow import Page, RunnableWithMemory, Store, Summarize, TokenWindow, Truncate
from langchain_tokenwindow.window import fitted_model
from tests.memory.histories import Own
from tests.support.chats import MODEL, Scripted, chat, prose, session, text_of
from tests.support.server import Refused

PROMPT = ChatPromptTemplate([MessagesPlaceholder("history"), ("human", "{input}")])
WINDOW = TokenWindow(MODEL, strategy=Truncate, max_input_tokens=1000)
ASK = {"input": "Hi"}
ROUTES = {
    "model": lambda llm: llm,
    "prompt": lambda llm: PROMPT | llm,
    "text parser": lambda llm: PROMPT | llm | StrOutputParser(),
    "json parser": lambda llm: PROMPT | llm | JsonOutputParser(),
    "changed reply": lambda llm: PROMPT | llm | StrOutputParser() | (lambda text: text.upper()),
    "step between": lambda llm: PROMPT | (lambda value: value.to_messages()) | llm,
    "as text": lambda llm: PromptTemplate.from_template("{history}\n{input}") | llm,
    "hidden model": lambda llm: PROMPT | (lambda value: llm.invoke(value)),
    "hidden chain": lambda llm: RunnableLambda(lambda _: PROMPT | llm),
    "hidden wrap": lambda llm: RunnableLambda(lambda _: PROMPT | WINDOW.wrap(llm)),
}


def remembered(route, model, window=WINDOW):
    keys = {"history_messages_key": "history"} if route.startswith("hidden") else {}
    chain = RunnableWithMemory(ROUTES[route](model), window, **keys)
    chain.history("ana").add_messages(chat(60))
    return chain


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_every_reply_has_its_receipt(route, streamed):
    model = Scripted(reply='{"a": 1}')
    chain = remembered(route, model)
    first, *rest = chain.stream(ASK, session()) if streamed else [chain.invoke(ASK, session())]
    receipt = chain.history("ana").transcript[-1].response_metadata["tokenwindow"]
    kept = text_of(model.requests[0]).count("answer ") * 2
    assert (receipt["budget"], receipt["dropped"]) == (1000, 120 - kept) and receipt["tokens"] > 600
    if hasattr(first, "response_metadata"):
        assert sum(rest, first).response_metadata["tokenwindow"] == receipt


@pytest.mark.parametrize("remember", [False, True])
def test_a_graph_that_streams_messages_shows_the_receipt_once(remember):
    model = RunnableWithMemory(Scripted(), WINDOW) if remember else WINDOW.wrap(Scripted())
    graph = StateGraph(MessagesState).set_entry_point("chat")
    graph.add_node("chat", lambda state: {"messages": [model.invoke(state["messages"])]})
    stream = graph.compile().stream({"messages": ["Hi"]}, session(), stream_mode="messages")
    receipts = [chunk.response_metadata.get("tokenwindow") for chunk, _ in stream]
    assert receipts[0]["budget"] == 1000 and len(receipts) > 2 and not any(receipts[1:])


@pytest.mark.parametrize("route", ROUTES)
async def test_turns_that_wait_for_a_summary_hold_no_thread(route):
    waiting, release = [], asyncio.Event()

    async def write(messages):
        waiting.append(threading.active_count())
        if len(waiting) == 70:
            release.set()
        await release.wait()
        return "Cats."

    strategy = Summarize(RunnableLambda(write))
    window = TokenWindow(MODEL, strategy=strategy, max_input_tokens=1000)
    chain, before = remembered(route, Scripted(reply="{}"), window), threading.active_count()
    for name in range(70):
        chain.history(name).add_messages(chat(4, words=150, tag=f"{name} "))
    await asyncio.gather(*(chain.ainvoke(ASK, session(name)) for name in range(70)))
    assert waiting[69] - before < 45


@pytest.mark.parametrize("route", ROUTES)
async def test_a_summary_is_started_ahead_of_the_cut_once_a_reply_is_complete(route):
    model, during = Scripted(reply=f'"{prose(40)}"'), []

    async def write(messages):
        during.append(len(model.requests))
        return "Cats."

    window = TokenWindow(MODEL, strategy=Summarize(RunnableLambda(write)), max_input_tokens=1000)
    chain = remembered(route, model, window)
    while not model.requests or "Cats." not in text_of(model.requests[-1]):
        started = len(during)
        [chunk async for chunk in chain.astream({"input": prose(20)}, session("new"))]
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    assert started > 0


@pytest.mark.parametrize("remember", [True, False])
def test_a_streams_chunks_are_merged_once(monkeypatch, remember):
    calls, merge = [], fitted_model.add_ai_message_chunks
    monkeypatch.setattr(
        fitted_model, "add_ai_message_chunks", lambda *c: calls.append(c) or merge(*c)
    )
    window = TokenWindow(MODEL, strategy=Truncate)
    runnable = RunnableWithMemory(Scripted(), window) if remember else window.wrap(Scripted())
    assert len(list(runnable.stream("Hi", session()))) > 2 and len(calls) == 1


def hidden(server, function, **options):
    fits = []
    window = TokenWindow(MODEL, strategy=Truncate, context_window=4000, on_fit=fits.append)
    chain, server.window = RunnableWithMemory(function, window, **options), 4000
    for name in ("ana", "bob"):
        chain.history(name).add_messages(chat(60))
    return chain, fits


@pytest.mark.parametrize("how", ["store", "own history", "provider's client"])
def test_an_overflow_out_of_sight_teaches_only_its_own_conversation(server, how):
    llm, client = server.openai(), openai.OpenAI(base_url=f"{server.url}/v1", api_key="test")
    histories = {name: Own() for name in ("ana", "bob")}

    def answer(messages):
        messages = [("system", prose(2000 if messages[-1].text == "Long" else 1)), *messages]
        if how == "provider's client":
            client.chat.completions.create(
                model=MODEL, messages=convert_to_openai_messages(messages)
            )
            return "OK"
        return llm.invoke(messages)

    chain, fits = hidden(server, answer, store=histories.get if how == "own history" else None)
    with pytest.raises(openai.BadRequestError):
        chain.invoke("Long", session())
    chain.invoke("Hi", session("bob"))
    assert fits[-1].budget == fits[0].budget
    for _ in range(3):
        chain.invoke("Long", session())
    receipt = chain.history("ana").transcript[-1].response_metadata["tokenwindow"]
    assert len(server.refused) == 1 and receipt["learned"]["ceiling"] < 2000


@pytest.mark.parametrize("cause", ["another step", "another model", "a document over the limit"])
def test_an_error_that_less_history_would_not_cure_teaches_nothing(server, cause):
    llm = server.openai()

    def answer(messages):
        if messages[-1].text == "Hi":
            return llm.invoke(messages)
        if cause == "another step":
            raise ValueError("This model's maximum context length is 512 tokens.")
        if cause == "another model":
            llm.invoke(messages)
            llm.invoke(prose(4100))
        return llm.invoke([("system", prose(9000)), *messages])

    chain, fits = hidden(server, answer)
    with pytest.raises(Exception, match="maximum context length"):
        chain.invoke("Read this.", session())
    chain.invoke("Hi", session())
    assert fits[-1].budget == fits[0].budget


def test_refusals_without_figures_never_leave_a_conversation_stuck(server):
    def reply(call):
        if call.prompt_tokens > 500:
            raise Refused("Your input exceeds the context window of this model.")
        return "OK"

    llm, server.reply = server.openai(), reply
    chain, _ = hidden(server, lambda messages: llm.invoke(messages))
    results = chain.batch(["Hi"] * 6, session(max_concurrency=1), return_exceptions=True)
    failed = [isinstance(result, Exception) for result in results]
    assert failed[0] and not any(failed[3:]) and failed == sorted(failed, reverse=True)


@pytest.mark.parametrize("default", ["gpt-4o", None])
@pytest.mark.parametrize("route", ["model", "prompt", "step between", "as text"])
def test_a_configurable_model_is_fitted_for_each_call(server, route, default):
    options = {"base_url": f"{server.url}/v1", "api_key": "test", "model_provider": "openai"}
    chain = RunnableWithMemory(
        ROUTES[route](init_chat_model(default, configurable_fields=["model"], **options))
    )
    chain.store.append("ana", chat(250))
    for name in ("gpt-4", "gpt-4o"):
        chain.invoke(ASK, {"configurable": {"session_id": "ana", "model": name}})
    small, large = (call.prompt_tokens for call in server.calls)
    assert 4000 < small < 8192 < large and "question 0:" in server.calls[1].text


def test_a_store_may_be_a_dataclass():
    @dataclass
    class Own(Store):
        rows: list = field(default_factory=list)

        def read(self, session_id, start=0, stop=None):
            span = range(len(self.rows))[start:stop]
            return Page("e" * bool(self.rows), len(self.rows), span.start, self.rows[start:stop])

        def append(self, session_id, messages):
            self.rows += messages
            return "e"

        def clear(self, session_id):
            self.rows = []

        def get_notes(self, session_id, epoch, keys):
            return [None for _ in keys]

        def put_notes(self, session_id, epoch, values, *, rank=0):
            pass

    model = Scripted(reply="OK")
    chain = RunnableWithMemory(model, WINDOW, store=Own())
    chain.batch(["One", "Two"], session(max_concurrency=1))
    assert text_of(model.requests[1]) == "One\nOK\nTwo"
    with pytest.raises(NotImplementedError, match="begin_turn"):
        chain.invoke("Hi", {"configurable": {"session_id": "ana", "owner": "me"}})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda chain: pickle.loads(pickle.dumps(chain))])
def test_a_chain_can_still_be_copied(clone, tmp_path):
    model = FakeListChatModel(responses=["OK"]).configurable_fields(sleep=ConfigurableField("nap"))
    chain = RunnableWithMemory(PROMPT | model, WINDOW, store=f"sqlite:///{tmp_path}/chat.db")
    chain.invoke(ASK, session())
    clone(chain).invoke(ASK, session())
    assert len(clone(chain.history("ana")).transcript) == 4


@pytest.mark.parametrize("first", [RunnablePassthrough.assign(topic=lambda _: "cats"), None])
def test_the_schemas_and_the_graph_are_the_chains_without_the_history(first):
    inner = PROMPT | Scripted() | StrOutputParser()
    chain = RunnableWithMemory(first | inner if first else inner, WINDOW)
    assert chain.get_input_jsonschema()["required"] == ["input"]
    assert [*chain.get_input_jsonschema()["properties"]] == ["input"]
    with pytest.raises(ValidationError):
        chain.input_schema.model_validate({"question": "Hi"})
    assert chain.get_output_jsonschema()["type"] == "string"
    assert {"ChatPromptTemplate", "Scripted"} <= {n.name for n in chain.get_graph().nodes.values()}
    assert {s.id for s in chain.config_specs} == {
        "session_id",
        "owner",
        "rewind_to",
        "timezone",
        "compact",
    }


@pytest.mark.parametrize("nested", [False, True])
async def test_its_own_run_streams_events_once(nested):
    chain = remembered("text parser", Scripted())
    events = (chain | StrOutputParser() if nested else chain).astream_events(ASK, session())
    own = [e async for e in events if e["name"] == "RunnableWithMemory" and "chunk" in e["data"]]
    assert "".join(event["data"]["chunk"] for event in own) == "All right then."


def test_a_streamed_json_string_is_saved_once():
    chain = remembered("json parser", Scripted(reply='"one two three"'))
    list(chain.stream(ASK, session()))
    assert chain.history("ana").transcript[-1].text == "one two three"


def test_a_bare_model_takes_text_or_messages_and_nothing_else():
    schema = RunnableWithMemory(Scripted(), WINDOW).input_schema
    assert schema.model_validate("Hi").root == "Hi"
    with pytest.raises(ValidationError):
        schema.model_validate(7)
    mapped = RunnableWithMemory({"input": RunnablePassthrough()} | PROMPT | Scripted(), WINDOW)
    assert mapped.input_schema.model_validate("Hi").root == "Hi"


@pytest.mark.parametrize("how", ["invoke", "stream", "ainvoke", "astream"])
async def test_the_trace_has_a_run_of_its_own_and_only_real_messages(how):
    chain, collector = remembered("text parser", Scripted()), RunCollectorCallbackHandler()
    result = getattr(chain, how)(ASK, session(callbacks=[collector], run_name="chat"))
    if how == "astream":
        [chunk async for chunk in result]
    else:
        await result if how == "ainvoke" else list(result)
    (run,) = collector.traced_runs
    assert (run.name, run.inputs, run.outputs) == ("chat", ASK, {"output": "All right then."})
    prompt, model, _ = run.child_runs[0].child_runs
    assert (prompt.name, model.name) == ("ChatPromptTemplate", "Scripted")
    assert prompt.inputs == {**ASK, "history": []} and "answer 59" in str(model.inputs)
