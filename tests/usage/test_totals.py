"""Totals, groups, and `on_call`."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
from langchain_core.runnables import RunnableLambda, RunnableParallel

from langchain_tokenwindow import RunnableWithMemory
from langchain_tokenwindow.strategies.base import SUMMARY_TAG
from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from langchain_tokenwindow.usage.records import Usage
from langchain_tokenwindow.usage.totals import UsageReport
from tests.usage.calls import ANSWER, QUESTION, WAYS, billed, record, result, start, tokens


async def test_concurrent_and_nested_runs_are_kept_apart(server, usage):
    server.usage, server.reply = False, lambda call: call.text * 2
    model = server.openai(streaming=True)
    inner = RunnableLambda(lambda text: model.invoke(text + "?"))
    chain = RunnableParallel(direct=model, nested=inner)
    users = range(1, 7)
    configs = [{"callbacks": [usage], "metadata": {"user": user}} for user in users]
    await chain.abatch([f"user{user} " * user for user in users], configs)
    assert tokens(usage.total) == billed(server)
    for user, total in usage.by("user").items():
        own = [call for call in server.calls if f"user{user}" in call.text]
        assert (total.calls, total.output_tokens) == (2, sum(c.completion_tokens for c in own))


def test_threads_lose_nothing_even_across_resets(usage):
    def work(user):
        for _ in range(300):
            usage.on_llm_end(result(), run_id=start(usage, user=user % 2))
            usage.by("user")
        return usage.reset()

    with ThreadPoolExecutor(8) as pool:
        reports = list(pool.map(work, range(8)))
    assert tokens(sum((report.total for report in reports), Usage())) == (24_000, 12_000)
    assert sum(total.calls for report in reports for total in report.by("user").values()) == 2400
    assert usage.total == Usage()


@pytest.mark.parametrize("way", ["invoke", "stream", "astream", "events v3"])
def test_a_handler_attached_twice_counts_once(server, usage, way):
    server.usage, server.reply = False, ANSWER
    WAYS[way](server.openai(callbacks=[usage]), QUESTION, {"callbacks": [usage, usage]})
    assert (usage.total.calls, tokens(usage.total)) == (1, billed(server))


def test_a_run_id_may_be_used_again(server, usage):
    run_id = uuid4()
    for _ in range(2):
        server.openai().invoke(QUESTION, {"callbacks": [usage], "run_id": run_id})
    assert tokens(usage.total) == billed(server)


def test_a_run_that_ends_in_the_middle_of_another_s_recording_is_kept(usage, monkeypatch):
    pending, add = [start(usage)], UsageReport.add

    def interrupted(report, call):
        total = report.total
        while pending:  # As when the garbage collector closes a forgotten stream.
            usage.on_llm_end(result(), run_id=pending.pop())
        report.total = total
        add(report, call)

    monkeypatch.setattr(UsageReport, "add", interrupted)
    record(usage)
    assert usage.total.calls == 2


def test_memory_tells_the_handler_whose_conversation_it_is(server):
    usage = TokenUsageCallbackHandler(group_by="session_id")
    chat = RunnableWithMemory(server.openai())
    for session in ("ana", "ben", "ana"):
        list(chat.stream(QUESTION, {"callbacks": [usage], "configurable": {"session_id": session}}))
    assert {name: total.calls for name, total in usage.by("session_id").items()} == {
        "ana": 2,
        "ben": 1,
    }
    assert tokens(usage.total) == billed(server)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_summary_that_starts_after_its_turn_has_ended_is_the_turn_s_user_s(server, asynchronous):
    saved, configs = [], []

    async def save(call):
        saved.append(call)

    usage = TokenUsageCallbackHandler(
        group_by="user", on_call=save if asynchronous else saved.append
    )

    def turn(question, config):
        configs.append(config)
        return server.openai().invoke(question, config)

    RunnableLambda(turn).invoke(QUESTION, {"callbacks": [usage], "metadata": {"user": "ana"}})
    with ThreadPoolExecutor(1) as background:
        config = {**configs[0], "tags": [SUMMARY_TAG]}
        background.submit(server.openai("gpt-4.1-nano").invoke, ANSWER, config).result()
    assert [(call.model, call.summary) for call in saved] == [
        ("gpt-4o-mini", False),
        ("gpt-4.1-nano", True),
    ]
    assert tokens(usage.of("user", "ana")) == billed(server)
    assert usage.summaries == usage.of("model", "gpt-4.1-nano")


def test_groups_add_up_to_the_total(usage):
    user = uuid4()
    for value in (user, str(user), ["a", "list"]):
        record(usage, user=value)
    record(usage)
    groups = usage.by("user")
    calls = {value: total.calls for value, total in groups.items()}
    assert calls == {str(user): 2, "['a', 'list']": 1, None: 1}
    assert sum(groups.values(), Usage()) == usage.total


def test_an_untracked_key_names_the_fix(usage):
    with pytest.raises(ValueError, match=r"group_by=\['session_id'\]"):
        usage.by("session_id")


@pytest.mark.parametrize(
    "options", [{"group_by": [1]}, {"on_call": []}, {"max_calls": -1}, {"max_groups": 0}]
)
def test_bad_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        TokenUsageCallbackHandler(**options)


def test_memory_is_bounded_and_a_forgotten_group_says_so():
    prices = {"gpt-4o-mini": {"input": 1, "output": 1}}  # Far quicker than the published list.
    usage = TokenUsageCallbackHandler(group_by="user", max_calls=10, max_groups=10, prices=prices)

    def objects_after(users):
        for user in users:
            record(usage, user=user)
            record(usage, user="regular")
        gc.collect()
        return len(gc.get_objects())

    assert objects_after(range(2100)) + 300 > objects_after(range(2100, 2600))
    record(usage, user=0)
    groups = usage.by("user")
    assert (usage.total.calls, usage.total.lower_bound, len(groups)) == (5201, False, 10)
    assert (groups["regular"].calls, groups["regular"].lower_bound) == (2600, False)
    assert groups[0].lower_bound


def test_summaries_are_totalled_apart_and_printed(server, usage, config):
    server.send_usage({"prompt_tokens": 12_000, "completion_tokens": 500})
    server.openai().invoke(QUESTION, config)
    server.openai().invoke(QUESTION, {**config, "tags": [SUMMARY_TAG]})
    server.openai("mine").invoke(QUESTION, config)
    assert [call.summary for call in usage.calls] == [False, True, False]
    assert str(usage.summaries) == "12,000 in + 500 out tokens, $0.002100"
    assert str(usage).splitlines() == [
        "model               calls   input  cached  output                  cost",
        "gpt-4o-mini             2  24,000       0   1,000             $0.004200",
        "mine                    1  12,000       0     500              no price",
        "total                   3  36,000       0   1,500  $0.004200 + unpriced",
        "of which summaries      1  12,000       0     500             $0.002100",
    ]
    assert str(usage) == str(usage.reset())


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("way", ["invoke", "stream", "ainvoke", "astream"])
def test_on_call_gets_each_record_once(server, way, asynchronous):
    saved = []

    async def write(call):
        await asyncio.sleep(0.01)
        saved.append(call)

    usage = TokenUsageCallbackHandler(on_call=write if asynchronous else saved.append)
    config = {"callbacks": [usage], "metadata": {"invoice": 7}}
    WAYS[way](server.openai(), QUESTION, config)
    assert saved == usage.calls and saved[0].metadata["invoice"] == 7


def test_on_call_may_read_the_handler():
    seen = []
    usage = TokenUsageCallbackHandler(on_call=lambda _: seen.append(usage.total.calls))
    record(usage)
    assert seen == [1]


def fail(_):
    raise OSError("The database is down.")


async def afail(call):
    fail(call)


@pytest.mark.parametrize("on_call", [fail, afail, lambda call: afail(call)])
def test_a_failing_on_call_loses_neither_the_reply_nor_the_record(server, caplog, on_call):
    usage = TokenUsageCallbackHandler(on_call=on_call)
    assert server.openai().invoke(QUESTION, {"callbacks": [usage]}).text == "OK"
    assert list(usage.undelivered) == usage.calls and tokens(usage.total) == billed(server)
    assert "kept in `undelivered`" in caplog.text
    caplog.clear()


def test_raise_error_lets_on_call_stop_the_run(server, caplog):
    usage = TokenUsageCallbackHandler(on_call=fail)
    usage.raise_error = True
    with pytest.raises(OSError, match="database is down"):
        server.openai().invoke(QUESTION, {"callbacks": [usage]})
    assert tokens(usage.total) == billed(server)
    caplog.clear()


async def test_aflush_delivers_streams_in_progress(server):
    saved = asyncio.Queue()
    usage = TokenUsageCallbackHandler(on_call=saved.put)
    stream = server.openai().astream(QUESTION, {"callbacks": [usage]})
    await anext(stream)
    await usage.aflush()
    await stream.aclose()
    assert (saved.get_nowait().status, saved.empty()) == ("abandoned", True)
