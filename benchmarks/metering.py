"""How close the usage handler comes to the bill, and what it costs to run.

python -m benchmarks.metering [replay] [speed] [reads] [parallel] [timeline] [memory]
"""

import asyncio
import json
import mmap
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from uuid import uuid4

from langchain_core.callbacks import (
    AsyncCallbackManager,
    CallbackManager,
    UsageMetadataCallbackHandler,
)
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGenerationChunk

from benchmarks import data
from langchain_tokenwindow.usage import TokenUsageCallbackHandler, timeline
from tests.usage.calls import result, say, start
from tests.usage.odd_server import OddServer, chat_events


def streams(rows):
    """The recorded streams whose requests can be counted offline."""
    return [row for row in rows if row.get("chunks") and row["kind"] != "opaque"]


def group(row):
    reasons = row["model"].startswith(("o", "gpt-5"))
    return row["api"], "reasoning" if reasons else "plain"


def replay(rows):
    """Stream each row through the real client with its usage removed; yield the two errors."""
    with OddServer() as server:
        for row in rows:
            chat = row["api"] == "chat"
            events = chat_events(row["chunks"], row["model"]) if chat else _responses_events(row)
            server.answer = lambda _, events=events: events
            options = dict(row["request"])
            name = options.pop("model", None) or row["model"]
            for key in ("stream", "stream_options", "moderation"):
                options.pop(key, None)
            messages = (_chat_messages if chat else _responses_messages)(options)
            if row["host"] == "azure":
                model = server.azure(use_responses_api=not chat)
            else:
                model = server.openai(name, use_responses_api=not chat)
            usage = TokenUsageCallbackHandler()
            list(model.stream(messages, {"callbacks": [usage]}, **options))
            bill, [call] = row["usage"], usage.calls
            sent = bill["prompt_tokens" if chat else "input_tokens"]
            received = bill["completion_tokens" if chat else "output_tokens"]
            yield row, call, call.input_tokens - sent, call.output_tokens - received


def _chat_messages(options):
    return [{"content": "", **message} for message in options.pop("messages")]


def _responses_messages(options):
    items = options.pop("input")
    if isinstance(items, str):
        return [HumanMessage(items)]
    messages = []
    for item in items:
        if item.get("type") == "function_call_output":
            messages.append(ToolMessage(item["output"], tool_call_id=item["call_id"]))
        elif item.get("type") == "function_call":
            # LangChain holds the calls of one reply in one message.
            earlier = messages.pop().content if isinstance(messages[-1], AIMessage) else []
            messages.append(AIMessage([*earlier, item]))
        else:
            messages.append({"role": item["role"], "content": item["content"]})
    return messages


def _responses_events(row):
    response = {"id": "resp_0", "object": "response", "model": row["model"], "output": []}
    events = [{"type": "response.created", "response": response}]
    for chunk in row["chunks"]:
        if status := chunk.get("finish_reason"):
            done = {**response, "status": status}
            if status == "incomplete":
                done["incomplete_details"] = {"reason": "max_output_tokens"}
            events.append({"type": f"response.{status}", "response": done})
            continue
        index = chunk["output_index"]
        at = {"output_index": index, "item_id": f"item_{index}"}
        if chunk["type"] == "item":
            item = {"id": at["item_id"], **chunk["item"]}
            item |= {"function_call": {"arguments": ""}, "reasoning": {"summary": []}}.get(
                item["type"], {}
            )
            events.append({"type": "response.output_item.added", **at, "item": item})
        else:
            at |= {"content_index": 0, "summary_index": 0, "delta": chunk["delta"]}
            events.append({"type": f"response.{chunk['type']}.delta", **at})
    return events


def report_replay():
    groups = defaultdict(list)
    for row, *outcome in replay(streams(data.rows("usage/openai.jsonl.xz"))):
        groups[group(row)].append(outcome)
    print("API, models          streams  prompt exact  reply exact  within 1  not above the bill")
    for key, outcomes in sorted(groups.items()):
        checks = [(sent == 0, got == 0, abs(got) <= 1, got <= 0) for _, sent, got in outcomes]
        shares = (f"{sum(column) / len(checks):12.1%}" for column in zip(*checks, strict=True))
        print(f"{', '.join(key):20} {len(checks):7}", *shares)


def _best(work, repeats=7):
    """The least CPU time of several runs, in microseconds."""
    times = []
    for _ in range(repeats):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times) * 1e6


def _per_chunk(make_handlers, asynchronous, length):
    """A whole stream without usage through LangChain's dispatch, counting and pricing included."""
    words = [" the", " quick", " brown", " fox", " jumps", " over", " a", " lazy", " dog"]
    chunks = [ChatGenerationChunk(message=AIMessageChunk(words[i % 9])) for i in range(length)]
    about = {"invocation_params": {"model": "gpt-4o-mini"}}
    prompt, reply, handlers = [[HumanMessage("Go on.")]], result(0, 0), make_handlers()
    rounds = max(1, 10_000 // length)

    def fresh():
        """A first word of its own keeps a stream's count out of the cache."""
        return [ChatGenerationChunk(message=AIMessageChunk(uuid4().hex)), *chunks[1:]]

    def blocking():
        for _ in range(rounds):
            [run] = CallbackManager(handlers).on_chat_model_start({}, prompt, **about)
            for chunk in fresh():
                run.on_llm_new_token(chunk.text, chunk=chunk)
            run.on_llm_end(reply)

    async def awaiting():
        for _ in range(rounds):
            [run] = await AsyncCallbackManager(handlers).on_chat_model_start({}, prompt, **about)
            for chunk in fresh():
                await run.on_llm_new_token(chunk.text, chunk=chunk)
            await run.on_llm_end(reply)

    work = (lambda: asyncio.run(awaiting())) if asynchronous else blocking
    return _best(work) / rounds / length


def report_speed():
    print("µs added to a chunk      ours  UsageMetadataCallbackHandler")
    for mode, asynchronous in (("sync", False), ("async", True)):
        for length in (100, 1_000, 10_000):
            bare = _per_chunk(list, asynchronous, length)
            ours, stock = (
                _per_chunk(lambda kind=kind: [kind()], asynchronous, length) - bare
                for kind in (TokenUsageCallbackHandler, UsageMetadataCallbackHandler)
            )
            print(f"{mode:5} {length:6} chunks {ours:9.1f} {stock:9.1f}")


def _open_streams(streams):
    """A handler with this many streams in progress, each from its own user, and their ids."""
    usage = TokenUsageCallbackHandler(group_by="user")
    prompt = [HumanMessage("Go on.")]
    runs = [start(usage, messages=prompt, user=user) for user in range(streams)]
    for run_id in runs:
        say(usage, run_id)
    assert usage.total.calls == streams
    return usage, runs


def _reads(streams):
    """Microseconds for a read when nothing is new, and for a chunk with each kind of read."""
    usage, runs = _open_streams(streams)
    sample = list(enumerate(runs))[:: max(1, streams // 500)]

    def chunks(read):
        for user, run_id in sample:
            say(usage, run_id)
            read(user)

    reads = (lambda _: usage.total, lambda user: usage.of("user", user), lambda _: usage.by("user"))
    idle = _best(lambda: [usage.total for _ in sample], 3)
    return [t / len(sample) for t in (idle, *(_best(partial(chunks, r), 3) for r in reads))]


def report_reads():
    print("open streams  µs: total, nothing new  chunk + total  chunk + of  chunk + by")
    for streams in (200, 2_000, 20_000):
        print(f"{streams:12,}", *(f"{figure:15.1f}" for figure in _reads(streams)))


def _concurrent_calls(calls):
    """This many streams without usage at once, each reading the total on each of its chunks."""
    usage, prompt = TokenUsageCallbackHandler(), [[HumanMessage("Go on.")]]
    about = {"invocation_params": {"model": "gpt-4o-mini"}}

    async def stream():
        [run] = await AsyncCallbackManager([usage]).on_chat_model_start({}, prompt, **about)
        for _ in range(5):
            chunk = ChatGenerationChunk(message=AIMessageChunk(" word"))
            await run.on_llm_new_token(chunk.text, chunk=chunk)
            assert usage.total.output_tokens
            await asyncio.sleep(0)
        await run.on_llm_end(result(0, 0))

    async def together():
        await asyncio.gather(*(stream() for _ in range(calls)))

    asyncio.run(together())


def _tool_calls(calls):
    """A stream without usage that makes this many tool calls, after a round of as many."""
    usage, salt = TokenUsageCallbackHandler(), uuid4().hex
    made = [{"name": "weather", "args": {"at": f"{salt}{i}"}, "id": f"c{i}"} for i in range(calls)]
    prompt = [HumanMessage("Go on."), AIMessage("", tool_calls=made)]
    prompt += [ToolMessage(f"Mild at {call['args']}.", tool_call_id=call["id"]) for call in made]
    run_id = start(usage, messages=prompt)
    for index, call in enumerate(made):
        piece = {**call, "args": json.dumps(call["args"]), "index": index}
        chunk = ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[piece]))
        usage.on_llm_new_token("", chunk=chunk, run_id=run_id)
        assert usage.total.output_tokens
    usage.on_llm_end(result(0, 0), run_id=run_id)


def report_parallel():
    print("ms in all                 usual size  ten times  ratio")
    for name, work, size in (
        ("concurrent model calls", _concurrent_calls, 200),
        ("concurrent model calls", _concurrent_calls, 2_000),
        ("tool calls in one reply", _tool_calls, 20),
        ("tool calls in one reply", _tool_calls, 200),
    ):
        usual, large = (_best(partial(work, n), 3) / 1000 for n in (size, 10 * size))
        print(f"{size:5,} {name:23} {usual:8.1f} {large:10.1f} {large / usual:6.1f}")


def report_timeline():
    receipt = {"tokens": 900, "budget": 1000, "cut": 0, "parts": {"history": 800, "summary": 100}}
    reply = result(900, 50).generations[0][0].message
    reply.response_metadata = {"model_name": "gpt-4o-mini", "tokenwindow": receipt}
    print("calls  ms to draw  kB in a notebook")
    for calls in (200, 2_000, 20_000):
        chat = [HumanMessage("Go on."), reply] * calls
        elapsed = _best(lambda chat=chat: timeline(chat)._repr_html_(), 3)
        print(f"{calls:6,} {elapsed / 1000:9.0f} {len(timeline(chat)._repr_html_()) / 1000:9.0f}")


def _resident():
    """Bytes of memory in use, on Linux."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def report_memory():
    usage, reply = TokenUsageCallbackHandler(group_by="user"), result()
    usage.on_llm_end(reply, run_id=start(usage))
    base, began = _resident(), time.process_time()
    print("calls, each from a new user  growth of resident memory")
    for number in range(1, 1_000_001):
        usage.on_llm_end(reply, run_id=start(usage, user=f"user-{number}"))
        if number % 250_000 == 0:
            growth = _resident() - base
            print(f"{number:27,}  {growth / 1e6:.0f} MB")
    print(f"{time.process_time() - began:.0f} µs for each call")


if __name__ == "__main__":
    parts = {
        "memory": report_memory,
        "speed": report_speed,
        "reads": report_reads,
        "parallel": report_parallel,
        "timeline": report_timeline,
        "replay": report_replay,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
