"""Totals while streams are in progress, and what one call may not do to another."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage

from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from langchain_tokenwindow.usage.prices import PriceList
from langchain_tokenwindow.usage.records import Usage
from tests.usage.calls import ANSWER, QUESTION, record, result, say, start, tokens

HELLO = [HumanMessage("Hello")]  # 8 tokens as a request.


def test_a_read_prices_only_the_streams_that_have_changed(usage, monkeypatch):
    runs = [start(usage, messages=HELLO, user=user) for user in range(200)]
    for run_id in runs:
        say(usage, run_id)
    assert tokens(usage.total) == (1600, 200)
    priced, cost = [], PriceList.cost
    monkeypatch.setattr(PriceList, "cost", lambda *args: priced.append(1) or cost(*args))
    assert (usage.total.calls, len(usage.by("user")), len(usage.running)) == (200, 200, 200)
    assert not priced
    for user, run_id in enumerate(runs):
        say(usage, run_id)
        assert usage.total.output_tokens == 201 + user
        assert usage.of("user", user).output_tokens == 2
    assert len(priced) == 200


actions = st.sampled_from(["say", "say", "say", "end", "cancel", "read", "flush", "reset"])


@settings(max_examples=60)
@given(st.lists(st.tuples(actions, st.integers(0, 3)), max_size=30))
def test_the_totals_are_the_finished_calls_plus_the_streams(steps):
    usage, earlier = TokenUsageCallbackHandler(group_by="user"), Usage()
    runs, words, sent, received = {}, {}, 0, 0
    for action, slot in [*steps, *(("end", slot) for slot in range(4))]:
        if action == "say":
            if slot not in runs:
                model = "gpt-4o-mini" if slot else "gpt-4o"
                runs[slot], words[slot] = start(usage, model, messages=HELLO, user=slot % 2), 0
            say(usage, runs[slot])
            words[slot] += 1
        elif action == "end" and slot in runs:
            usage.on_llm_end(result(7, 40), run_id=runs.pop(slot))
            sent, received = sent + 7, received + 40
        elif action == "cancel" and slot in runs:
            usage.on_llm_error(GeneratorExit(), run_id=runs.pop(slot))
            sent, received = sent + 8, received + words[slot]
        elif action == "flush":
            usage.flush()
        elif action == "reset":
            earlier += usage.reset().total
        elif action == "read":
            live = sent + 8 * len(runs), received + sum(map(words.get, runs))
            assert tokens(earlier + usage.total) == live
            for parts in usage.by("user").values(), usage.by("model").values():
                assert sum(parts, Usage()) == usage.total
            assert sum(usage.calls + usage.running, Usage()) == usage.total
    assert (tokens(earlier + usage.total), usage.running) == ((sent, received), [])


def test_each_thread_reads_its_own_latest_chunk(usage):
    def stream(user):
        run_id = start(usage, messages=HELLO, user=user)
        for words in range(1, 40):
            say(usage, run_id)
            assert usage.of("user", user).output_tokens == words
        usage.on_llm_end(result(10, 50), run_id=run_id)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(stream, range(6)))
    finally:
        sys.setswitchinterval(interval)
    assert (tokens(usage.total), usage.total.estimated) == ((60, 300), False)


def test_a_slow_on_call_holds_up_no_other_call():
    entered, release = threading.Event(), threading.Event()

    def save(call):
        if call.metadata.get("slow"):
            entered.set()
            assert release.wait(10)

    usage = TokenUsageCallbackHandler(on_call=save)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(record, usage, slow=True)
        assert entered.wait(10)
        record(usage)
        assert (usage.total.calls, slow.done()) == (2, False)
        release.set()


def interrupted(model, config):
    stream = model.stream(QUESTION, config)
    list(islice(stream, 3))
    stream.close()
    call = config["callbacks"][0].calls[-1]
    return call.model, tokens(call), call.cost


@pytest.mark.parametrize("others", [["gpt-4-0613"], ["o1-pro", "no-such-model"]])
def test_another_user_s_reply_does_not_change_how_a_call_is_priced(server, config, others):
    server.reply, model = ANSWER, server.openai("gpt-4o-mini")
    alone = interrupted(model, config)
    for server.model in others:  # A proxy falls back for someone else.
        model.invoke(QUESTION, config)
    server.model = None
    assert interrupted(model, config) == alone


def test_a_deployment_that_routes_between_models_is_none_of_them(server, config):
    server.reply, model = ANSWER, server.azure("router")
    for server.model in ("gpt-4o-mini", "o1-pro", "o1-pro"):
        model.invoke(QUESTION, config)
    assert interrupted(model, config)[::2] == ("router", None)
