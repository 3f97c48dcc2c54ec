"""Where summaries are kept, who shares them, and what removes them."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

import pytest
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.stores import InMemoryByteStore

from langchain_tokenwindow import (
    InMemoryStore,
    RunnableWithMemory,
    StoreError,
    Summarize,
    TokenWindow,
    open_store,
)
from langchain_tokenwindow.strategies.jobs import wait_for_summaries
from tests.summarize.support import QUESTION, fact, repeat_facts, stored_chain, summarising
from tests.support.chats import MODEL, Scripted, chat, session, text_of

HISTORY = [*fact("a"), *chat(60)]


def summary_after_a_turn(writer, store, session_id="ana", **options):
    """What a worker that has just started sends as the summary."""
    fits = []
    chain = stored_chain(writer, store, on_fit=fits.append, **{"ahead": False, **options})
    chain.invoke("Hi", session(session_id))
    return fits[0].summary


def test_workers_share_one_call(store, gate):
    store.append("ana", HISTORY)
    with ThreadPoolExecutor(8) as pool:
        turns = [pool.submit(summary_after_a_turn, gate, store) for _ in range(8)]
        assert gate.entered.wait(10)
        wait(turns, timeout=0.3)
        gate.opened.set()
    assert {turn.result() for turn in turns} == {"Facts: FACT-a"} and len(gate.requests) == 1


def test_the_lease_of_a_worker_that_has_stopped_lapses(gate, skip_time):
    store = InMemoryStore()
    store.append("ana", HISTORY)
    assert summary_after_a_turn(gate, store, timeout=0.1) is None
    assert gate.entered.wait(10)
    skip_time(31)
    assert summary_after_a_turn(repeat_facts, store, timeout=1) == "Facts: FACT-a"


def test_each_prompt_keeps_its_own_summary():
    store, writer = InMemoryStore(), Scripted(reply=lambda messages: messages[0].text)
    store.append("ana", HISTORY)
    templated = (
        ChatPromptTemplate([("system", "In verse."), MessagesPlaceholder("record")]) | writer
    )
    for _ in range(2):
        assert summary_after_a_turn(writer, store, prompt="In French.") == "In French."
        assert summary_after_a_turn(writer, store, prompt="In Dutch.") == "In Dutch."
        assert summary_after_a_turn(templated, store, prompt="In Dutch.") == "In verse."
    assert len(writer.requests) == 3


def test_a_rewind_or_a_fork_costs_no_call_and_shows_nothing_removed(store):
    writer = Scripted(reply=repeat_facts)
    for name in "abcd":
        store.append("ana", [*fact(name), *chat(30)])
        summary_after_a_turn(writer, store)
    calls = len(writer.requests)
    store.fork("ana", "copy")
    store.rewind("copy", -2)
    assert summary_after_a_turn(writer, store, "copy") == "Facts: FACT-a FACT-b FACT-c FACT-d"
    store.rewind("ana", 126)
    assert summary_after_a_turn(writer, store) == "Facts: FACT-a FACT-b"
    assert len(writer.requests) == calls
    store.delete_turn("ana", 0)
    assert summary_after_a_turn(writer, store) == "Facts: FACT-b"


def test_the_last_16_summaries_are_kept_for_rewinds():
    store, writer = InMemoryStore(), Scripted(reply="Gist.")
    for number in range(24):
        store.append("ana", chat(15, tag=f"part {number} "))
        summary_after_a_turn(writer, store)
    (kept,) = store._backend._conversations.values()
    assert sum(b"Gist." in note.value for note in kept.notes.values()) == 16
    store.rewind("ana", 32 * 15)
    summary_after_a_turn(writer, store)
    assert "part 10 " not in text_of(writer.requests[-1])


@pytest.mark.parametrize("removal", ["clear", "delete_turn"])
def test_a_summary_of_what_was_removed_meanwhile_is_not_saved(store, gate, removal):
    store.append("ana", HISTORY)
    summary_after_a_turn(gate, store, timeout=0.1)
    assert gate.entered.wait(10)
    store.clear("ana") if removal == "clear" else store.delete_turn("ana", 0)
    store.append("ana", chat(61))
    gate.opened.set()
    assert wait_for_summaries(10)
    assert summary_after_a_turn(repeat_facts, store) == "Facts:"


def test_no_call_begins_after_an_erasure(store):
    def erasing(messages):
        calls.append(store.erase("ana"))
        return "Gist."

    calls, model = [], Scripted()
    store.update("ana", owner="ana")
    store.append("ana", chat(200, tag="SECRET "))
    window = TokenWindow(MODEL, strategy=Summarize(erasing), context_window=2000)
    with suppress(StoreError):
        config = {"configurable": {"session_id": "ana", "owner": "ana"}}
        RunnableWithMemory(model, window, store=store).invoke("Hi", config)
    assert wait_for_summaries(10) and len(calls) == 1
    assert "SECRET" not in str(model.requests) and "Gist." not in str(model.requests)


def test_clearing_leaves_no_summary_in_memory(tmp_path):
    def contents(thing):
        # Looking inside other threads' frames, or into C extensions, can crash the interpreter.
        kind = type(thing)
        is_data = issubclass(kind, dict | list | tuple | set) or "langchain" in str(kind)
        return gc.get_referents(thing) if is_data else ()

    def holders():
        gc.collect()
        parts = (part for holder in gc.get_objects() for part in contents(holder))
        parts = (p for part in parts for p in (part, *contents(part)))
        texts = (p if type(p) is str else repr(p) for p in parts if type(p) in (str, bytes))
        return sum("TERCES-EHT"[::-1] in text for text in texts)

    gc.freeze()  # Leaves all that exists by now out of the search.
    store = open_store(f"sqlite:///{tmp_path}/chat.db")
    chain = stored_chain(lambda _: "the-secret".upper(), store)
    store.append("ana", HISTORY)
    chain.invoke("Hi", session())
    chain.runnable.requests.clear()
    assert wait_for_summaries(10) and holders()
    store.clear("ana")
    assert not holders()


def test_the_note_of_format_1_is_used_without_a_call():
    store, writer = InMemoryStore(), Scripted(reply=repeat_facts)
    note = json.dumps({"covers": 100, "text": "FACT-old", "digest": ""}).encode()
    store.put_notes("ana", store.append("ana", HISTORY), {"summary": note}, rank=100)
    assert summary_after_a_turn(writer, store) == "FACT-old" and not writer.requests
    store.append("ana", [*fact("new"), *chat(60)])
    assert summary_after_a_turn(writer, store) == "Facts: FACT-old FACT-new"


def fit_with_state(writer, messages, state):
    class WithState(Summarize):
        def steps(self, past):
            return super().steps(replace(past, state=state))

    window = TokenWindow(MODEL, strategy=WithState(writer), max_input_tokens=1500)
    return window.fit([*messages, QUESTION])


def test_a_checkpointed_summary_with_the_keys_of_another_release_is_written_again():
    state = {}
    fit_with_state(repeat_facts, HISTORY, state)
    (name,) = state
    state[name] = {"covers": state[name]["covers"], "key": "0" * 32, "text": "FACT-unchecked"}
    fit = fit_with_state(repeat_facts, HISTORY, state)
    assert (fit.summary, fit.warnings) == ("Facts: FACT-a", [])


def test_an_agents_state_carries_the_summary_to_another_worker_until_an_edit():
    writer, state = Scripted(reply=repeat_facts), {}
    for _ in range(2):
        assert fit_with_state(writer, HISTORY, state).summary == "Facts: FACT-a"
        state = json.loads(json.dumps(state))
    assert len(writer.requests) == 1
    assert fit_with_state(lambda _: 1 / 0, HISTORY[2:], state).summary is None
    assert "FACT-a" not in str(state)


def test_an_agents_summary_of_format_1_is_written_again_and_leaves_the_state():
    state = {"summary": {"covers": 2, "text": "FACT-old", "digest": ""}}
    assert fit_with_state(repeat_facts, HISTORY, state).summary == "Facts: FACT-a"
    assert "FACT-old" not in str(state)


def test_a_cache_that_cannot_save_still_serves_the_turn():
    class Full(InMemoryByteStore):
        def mset(self, pairs):
            raise OSError("disk full")

    fit = summarising(repeat_facts, cache=Full()).fit([*HISTORY, QUESTION])
    assert fit.summary == "Facts: FACT-a"
