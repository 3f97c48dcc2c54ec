import copy
import logging
import pickle
import re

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
from langchain_tokenwindow.strategies.jobs import wait_for_summaries
from tests.summarize.support import (
    QUESTION,
    fact,
    is_summary,
    repeat_facts,
    stored_chain,
    summarising,
)
from tests.support.chats import MODEL, Scripted, chat, count, prose, session, text_of, tool_round

PROMPT = ChatPromptTemplate([("placeholder", "{history}"), ("human", "{input}")])


def test_every_planted_fact_survives_a_long_chat_with_restarts(server, tmp_path):
    server.model, server.window, server.usage = "gpt-4o-2024-08-06", 8192, False
    answer = "今日はとても良い天気ですね。" * 10
    server.reply = lambda call: repeat_facts(call.text) if is_summary(call) else answer
    for turn in range(200):
        if turn % 50 == 0:
            llm = server.azure("team-bot")
            window = TokenWindow(llm, strategy=Summarize, context_window=8192)
            wait_for_summaries()
            chain = RunnableWithMemory(PROMPT | llm, window, store=f"sqlite:///{tmp_path}/chat.db")
        planted = f"FACT-{turn} " * (turn % 10 == 0)
        question = planted + "東京の観光名所を教えてください。" * 5
        chunks = chain.stream({"input": question}, session())
        assert "".join(chunk.content for chunk in chunks) == answer

    last = [call for call in server.calls if not is_summary(call)][-1]
    assert not server.refused
    assert set(re.findall(r"FACT-(\d+)", last.text)) == {*map(str, range(0, 200, 10))}
    cuts = {
        m.response_metadata["tokenwindow"]["cut"] for m in chain.store.read("ana").messages[1::2]
    }
    assert 8 <= sum(map(is_summary, server.calls)) <= len(cuts)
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
        window.fit([*messages, QUESTION])
        wait_for_summaries()
    fit = window.fit([*messages, QUESTION])
    assert not server.refused and fit.summary == "Facts: FACT-first FACT-late"
    pieces = (re.findall(r"<user>(.*)", call.text) for call in server.calls)
    assert giant.content in "".join(piece for found in pieces for piece in found)
    assert caplog.text.count("Summarised") == len(server.calls) > 5


def test_a_summariser_with_a_smaller_window_than_was_thought_gets_smaller_batches(server):
    server.window, server.reply = 1500, lambda call: repeat_facts(call.text)
    window, messages = summarising(server.openai()), [*fact("a"), *chat(150), QUESTION]
    window.fit(messages)
    wait_for_summaries()
    fit = window.fit(messages)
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
    assert (
        '<user>[image]\n<assistant>[called lookup {"n": 7, "i": 0}]\n<tool output>sunny'
        in call.text
    )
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


@pytest.mark.parametrize(
    ("second", "expected"), [("Facts: FACT-a", "Facts: FACT-a"), ("", "omitted")]
)
def test_a_summary_that_is_too_long_is_asked_for_once_more(second, expected):
    wordy = f"{prose(200)} FACT-a {prose(200, 1)}"
    writer = Scripted(reply=lambda messages: wordy if len(writer.requests) == 1 else second)
    window, messages = summarising(writer, max_tokens=200), [*fact("a"), *chat(60), QUESTION]
    fit, again = window.fit(messages), window.fit(messages)
    assert expected in fit.summary and (again.summary, again.warnings) == (fit.summary, [])
    assert len(writer.requests) == 2 and wordy in text_of(writer.requests[1])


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


def test_the_summariser_sees_names_and_dates_in_the_conversations_zone():
    late = {"created_at": "2024-03-01T23:30:00+00:00"}
    old = [HumanMessage("I moved yesterday.", name="Ana", response_metadata=late), AIMessage("Oh.")]
    writer = Scripted()
    summarising(writer).fit(
        [*old, *chat(60), QUESTION], {"configurable": {"timezone": "Asia/Tokyo"}}
    )
    assert '<date 2024-03-02 Saturday>\n<user name="Ana">I moved' in text_of(writer.requests[0])


def test_rounds_that_a_long_turn_evicts_are_summarised_at_each_cut():
    window, messages = summarising(repeat_facts), [HumanMessage("Look everything up.")]
    for number in range(40):
        messages += tool_round(number, f"FACT-{number} {prose(100)}")
        fit = window.fit(messages)
        assert len(set(re.findall(r"FACT-\d+", text_of(fit.messages)))) == number + 1
    assert fit.dropped > 50


def test_a_giant_result_costs_no_more_than_its_head_and_tail():
    log = "FACT-head " + "request served in 3 ms\n" * 200_000 + "FACT-tail"
    writer = Scripted(reply=repeat_facts)
    fit = summarising(writer).fit([QUESTION, *tool_round(1, log), *chat(60), QUESTION])
    assert fit.summary == "Facts: FACT-head FACT-tail"
    assert sum(map(count, writer.requests)) < 10_000


def test_the_summariser_sees_all_of_a_message_that_fitted_the_budget():
    text = "FACT-middle ".join(["all is well " * 12_000] * 2)
    for seen in ([QUESTION, *tool_round(1, text)], [HumanMessage(text)]):
        messages = [*seen, AIMessage("Read."), *chat(20, words=400), *fact("late"), QUESTION]
        fit = summarising(RunnableLambda(repeat_facts), budget=80_000).fit(messages)
        assert fit.summary == "Facts: FACT-middle"


def test_a_window_can_be_pickled_and_copied():
    window, messages = summarising(Scripted(reply=repeat_facts)), [*fact("a"), *chat(60), QUESTION]
    window.fit(messages)
    (strategy,) = window.options.strategies
    for twin in (pickle.loads(pickle.dumps(strategy)), copy.deepcopy(strategy)):
        copied = TokenWindow(MODEL, strategy=twin, max_input_tokens=1500)
        assert copied.fit([*fact("b"), *messages]).summary == "Facts: FACT-b FACT-a"
