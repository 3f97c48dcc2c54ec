import asyncio
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_core.stores import InMemoryByteStore

from langchain_tokenwindow import (
    InMemoryStore,
    Relevance,
    RunnableWithMemory,
    Summarize,
    TokenUsageCallbackHandler,
    TokenWindow,
)
from tests.support.chats import MODEL, Scripted, chat, count, prose, session, text_of, tool_round

PROMPT = ChatPromptTemplate([("placeholder", "{history}"), ("human", "{input}")])
QUESTION = HumanMessage("And now?")


def repeat_facts(messages):
    text = messages if isinstance(messages, str) else text_of(messages)
    return "Facts: " + " ".join(dict.fromkeys(re.findall(r"FACT-\w+", text)))


def fact(name):
    return [HumanMessage(f"Remember FACT-{name}."), AIMessage("I will.")]


def summarising(writer, budget=1500, **options):
    return TokenWindow(MODEL, strategy=Summarize(writer, **options), max_input_tokens=budget)


def is_summary(call):
    return "running summary" in call.text


def test_every_planted_fact_survives_a_long_chat_with_restarts(server, tmp_path):
    server.model, server.window, server.usage = "gpt-4o-2024-08-06", 8192, False
    answer = "今日はとても良い天気ですね。" * 10
    server.reply = lambda call: repeat_facts(call.text) if is_summary(call) else answer
    for turn in range(200):
        if turn % 50 == 0:
            llm = server.azure("team-bot")
            window = TokenWindow(llm, strategy=Summarize, context_window=8192)
            chain = RunnableWithMemory(PROMPT | llm, window, store=f"sqlite:///{tmp_path}/chat.db")
        planted = f"FACT-{turn} " * (turn % 10 == 0)
        question = planted + "東京の観光名所を教えてください。" * 5
        chunks = chain.stream({"input": question}, session())
        assert "".join(chunk.content for chunk in chunks) == answer

    assert not server.refused
    assert set(re.findall(r"FACT-(\d+)", server.calls[-1].text)) == {*map(str, range(0, 200, 10))}
    assert 8 <= sum(map(is_summary, server.calls)) <= 12
    assert len(chain.history("ana").transcript) == 400


def test_each_evicted_message_is_shown_once_and_there_is_one_call_a_cut():
    writer = Scripted(reply=lambda messages: f"Summary {len(writer.requests)}.")
    window, messages = summarising(writer), chat(120)
    fits = [window.fit(messages[:end]) for end in range(1, 240, 2)]
    assert len(writer.requests) == len({fit.dropped for fit in fits}) - 1
    shown = "\n".join(map(text_of, writer.requests))
    assert [shown.count(m.content) for m in messages] == [i < fits[-1].dropped for i in range(240)]
    assert all(f"Summary {n}." in text_of(r) for n, r in enumerate(writer.requests[1:], 1))


def test_a_backlog_and_a_giant_message_are_split_to_fit(server, caplog):
    server.window, server.reply = 2000, lambda call: repeat_facts(call.text)
    giant = HumanMessage(" ".join(f"word{n}" for n in range(3000)))
    messages = [*fact("first"), giant, AIMessage("Long."), *chat(150), *fact("late"), *chat(40)]
    window = TokenWindow(server.openai(), strategy=Summarize, context_window=2000)
    with caplog.at_level(logging.INFO, "langchain_tokenwindow"):
        fit = window.fit([*messages, QUESTION])
    assert not server.refused and fit.summary == "Facts: FACT-first FACT-late"
    pieces = (re.findall(r"<user>(.*)", call.text) for call in server.calls)
    assert giant.content in "".join(piece for found in pieces for piece in found)
    assert caplog.text.count("Summarised") == len(server.calls) > 5


def test_a_summariser_with_a_smaller_window_than_was_thought_gets_smaller_batches(server):
    server.window, server.reply = 1500, lambda call: repeat_facts(call.text)
    fit = summarising(server.openai()).fit([*fact("a"), *chat(150), QUESTION])
    assert (fit.summary, fit.warnings) == ("Facts: FACT-a", [])


def test_the_summariser_gets_plain_text_and_none_of_the_models_tools(server):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    old = [
        HumanMessage([picture]),
        *tool_round(7, "sunny"),
        SystemMessage("SECRET"),
        AIMessage("A"),
    ]
    llm = server.openai().bind_tools([{"name": "lookup", "parameters": {"type": "object"}}])
    window = TokenWindow(llm, strategy=Summarize(prompt="Sum {it} up."), max_input_tokens=1500)
    window.fit([*old, *chat(60), QUESTION])
    (call,) = server.calls
    assert "tools" not in call.body and call.messages[0]["content"] == "Sum {it} up."
    assert '<user>[image]\n<assistant>[called lookup {"n": 7, "i": 0}]\n<tool>sunny' in call.text
    assert "SECRET" not in call.text and QUESTION.content not in call.text


def test_the_default_summariser_drops_the_settings_that_shape_replies(server):
    options = {"response_format": {"type": "json_object"}, "user": "team"}
    llm = server.openai(max_tokens=16, stop=["\n"], model_kwargs=options)
    TokenWindow(llm, strategy=Summarize, max_input_tokens=1500).fit([*chat(60), QUESTION])
    body = server.calls[0].body
    assert (body["max_completion_tokens"], body["user"]) == (256, "team")
    assert not {"stop", "response_format"} & body.keys()


def test_the_window_holds_when_the_summary_is_too_long():
    fit = summarising(Scripted(reply=prose(5000)), max_tokens=200).fit([*chat(60), QUESTION])
    assert fit.parts["summary"] <= 200 and count(fit.messages) <= 1500


def test_an_edited_history_never_gets_a_stale_summary():
    window = summarising(RunnableLambda(repeat_facts))
    messages = [*chat(10), *fact("old"), *chat(60), QUESTION]
    assert window.fit(messages).summary == "Facts: FACT-old"
    messages[20].content = "Remember FACT-new."
    assert window.fit(messages).summary == "Facts: FACT-new"
    messages[20].content = [{"type": "text", "text": "FACT-block"}]
    assert window.fit(messages).summary == "Facts: FACT-block"
    messages[20].content[0]["text"] = "FACT-deep"
    assert window.fit(messages).summary == "Facts: FACT-deep"


async def test_a_shared_cache_spares_another_worker_the_call():
    writer, cache = Scripted(reply=repeat_facts), InMemoryByteStore()
    messages = [*fact("a"), *chat(60), QUESTION]
    summarising(writer, cache=cache).fit([SystemMessage("It is Monday."), *messages])
    again = [("system", "It is Friday."), *((m.type, m.content) for m in messages)]
    assert (await summarising(writer, cache=cache).afit(again)).summary == "Facts: FACT-a"
    assert len(writer.requests) == 1


def stored_chain(writer, store, model=None, **options):
    return RunnableWithMemory(model or Scripted(), summarising(writer, **options), store=store)


def test_a_stored_summary_outlives_a_restart_but_not_a_clear():
    writer, store, model = Scripted(reply=repeat_facts), InMemoryStore(), Scripted()
    store.append("ana", [*fact("a"), *chat(60)])
    for _ in range(2):
        chain = stored_chain(writer, store, model)
        chain.invoke("Hi", session())
    assert len(writer.requests) == 1 and "FACT-a" in text_of(model.requests[1])
    chain.history("ana").clear()
    store.append("ana", [*fact("b"), *chat(60)])
    chain.invoke("Hi", session())
    assert model.requests[2][0].content.startswith("<earlier_summary>\nFacts: FACT-b\n")


def test_a_slow_turn_does_not_replace_a_newer_summary():
    store, started, release = InMemoryStore(), threading.Event(), threading.Event()

    def slow(messages):
        started.set()
        release.wait(10)
        return "Older."

    store.append("ana", chat(60))
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(stored_chain(RunnableLambda(slow), store).invoke, "Hi", session())
        started.wait(10)
        store.append("ana", chat(30))
        stored_chain(Scripted(reply="Newer."), store).invoke("Hi", session())
        release.set()
        turn.result()
    writer, model = Scripted(reply=text_of), Scripted()
    stored_chain(writer, store, model).invoke("Hi", session())
    assert "Newer." in text_of(model.requests[0])


async def test_concurrent_turns_pay_for_one_summary():
    writer = Scripted(reply=repeat_facts)
    window = summarising(writer)
    await asyncio.gather(*(window.afit([*chat(60), QUESTION]) for _ in range(8)))
    assert len(writer.requests) == 1


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("fault", ["raises", "empty", "wrong type", "slow"])
async def test_a_failure_keeps_the_last_summary_and_a_later_turn_catches_up(
    fault, asynchronous, caplog
):
    broken, release = False, threading.Event()
    faults = {
        "raises": lambda: 1 / 0,
        "empty": lambda: " ",
        "wrong type": dict,
        "slow": release.wait,
    }

    def write(messages):
        return faults[fault]() if broken else repeat_facts(messages)

    async def fit(messages):
        return await window.afit(messages) if asynchronous else window.fit(messages)

    window = summarising(RunnableLambda(write), timeout=2 if fault == "slow" else None)
    early = [*fact("a"), *chat(60)]
    late = [*early, *fact("b"), *chat(60), QUESTION]
    await fit([*early, QUESTION])
    broken = True
    failed = await fit(late)
    release.set()
    assert failed.summary == "Facts: FACT-a" and failed.tokens <= 1500
    assert failed.warnings[0] in caplog.text and failed.warnings[0] in str(failed)
    broken = False
    recovered = await fit(late)
    assert (recovered.summary, recovered.warnings) == ("Facts: FACT-a FACT-b", [])


@pytest.mark.parametrize("streaming", [False, True])
async def test_its_tokens_stay_out_of_the_stream_and_its_cost_is_marked(server, streaming):
    server.reply = lambda call: "Hidden gist." if is_summary(call) else "Visible."
    llm = server.openai(streaming=True) if streaming else server.openai()
    usage = TokenUsageCallbackHandler()
    chain = RunnableWithMemory(PROMPT | llm, TokenWindow(strategy=Summarize, max_input_tokens=1500))
    chain.history("ana").add_messages(chat(60))
    events = [e async for e in chain.astream_events({"input": "Hi"}, session(callbacks=[usage]))]

    assert "Hidden" not in str([e["data"] for e in events if e["event"].endswith("_stream")])
    ends = [e for e in events if e["event"] == "on_chat_model_end"]
    assert ["tokenwindow:summary" in e["tags"] for e in ends] == [True, False]
    assert [call.summary for call in usage.calls] == [True, False]
    assert usage.total.input_tokens == sum(call.prompt_tokens for call in server.calls)


def test_the_gist_and_the_exact_words_share_one_budget():
    strategy = [Summarize(RunnableLambda(repeat_facts)), Relevance]
    messages = [HumanMessage("My cat FACT-miso is from Lisbon."), AIMessage("Oh."), *chat(90)]
    window = TokenWindow(MODEL, strategy=strategy, max_input_tokens=1500)
    fit = window.fit([*messages, HumanMessage("Where is my cat from?")])
    assert fit.summary == "Facts: FACT-miso" and messages[0] in fit.recalled
    assert count(fit.messages) <= 1500


def test_a_window_with_only_a_name_says_that_it_needs_a_model():
    with pytest.raises(ValueError, match=r"Summarize\(model="):
        TokenWindow(MODEL, strategy=Summarize, max_input_tokens=500).fit([*chat(60), QUESTION])
