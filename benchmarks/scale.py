"""Times the largest requests and the most users, at their usual size and at ten times that."""

import asyncio
import base64
import io
import logging
import statistics
import threading
import time

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from PIL import Image

from benchmarks import vocabulary
from benchmarks.speed.histories import history
from benchmarks.speed.models import Instant
from langchain_tokenwindow import ContextBudgetError, RunnableWithMemory, Summarize, TokenWindow

MODEL = "gpt-4.1"
TOKENS_A_MESSAGE = 56  # In the generated English chats.


def cpu_ms(function, *args):
    started = time.process_time()
    function(*args)
    return (time.process_time() - started) * 1e3


def session(name):
    return {"configurable": {"session_id": name}}


def first_and_later(messages, turns, window):
    """The CPU of the first turn and the median of the next ten, on a list and on a store."""
    chain = RunnableWithMemory(Instant(), window)
    chain.store.append("ana", messages)
    listed, stored = [], []
    for _, turn in zip(range(11), turns, strict=False):
        listed.append(cpu_ms(window.fit, [*messages, turn[0]]))
        stored.append(cpu_ms(chain.invoke, [turn[0]], session("ana")))
        messages += turn
    return [listed[0], statistics.median(listed[1:]), statistics.median(stored[1:])]


def whole_window(tokens):
    messages, turns = history("english", tokens * 9 // 10 // TOKENS_A_MESSAGE)
    window = TokenWindow(MODEL, context_window=tokens + tokens // 10)
    figures = first_and_later(messages, turns, window)
    assert not window.fit([*messages, "Hi"]).dropped
    return figures


def thinking_rounds(number):
    """One turn that all fits, for an older Claude and for one that checks its thinking's prefix."""

    def round_at(n):
        call = {"name": "search", "args": {"query": f"part {n}"}, "id": f"toolu_{n}"}
        blocks = [
            {"type": "thinking", "thinking": f"Part {n} is next.", "signature": f"{n:0200}"},
            {"type": "tool_use", "id": call["id"], "name": "search", "input": call["args"]},
        ]
        found = ToolMessage(next(turns)[-1].content, tool_call_id=call["id"])
        return [AIMessage(blocks, tool_calls=[call]), found]

    turns, figures = history("english", 0)[1], []
    for model in ("claude-sonnet-4-5", "claude-opus-5-5"):
        window = TokenWindow(model, context_window=2_000_000)
        messages = [HumanMessage("Go."), *(m for n in range(number + 11) for m in round_at(n))]
        times = [cpu_ms(window.fit, messages[: 1 + 2 * n]) for n in range(number, number + 11)]
        figures.append(statistics.median(times[1:]))
    return figures


def pictures(number):
    """Each is a different picture of 260 kB."""
    messages = []
    for _ in range(number):
        Image.effect_noise((512, 384), 90).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        messages += [HumanMessage([{"type": "image_url", "image_url": {"url": url}}])]
        messages += [AIMessage("Noise.")]
    return first_and_later(messages, history("english", 0)[1], TokenWindow(MODEL))


def refusal(megabytes):
    window, text = TokenWindow("gpt-4o"), "river stone " * (megabytes * 10**6 // 12)
    started = time.process_time()
    try:
        window.fit(text)
    except ContextBudgetError:
        return [(time.process_time() - started) * 1e3]
    raise AssertionError("The paste was not refused.")


async def crowd(users):
    """Every user's turn waits for a summary, and meanwhile one more user says hello."""
    waiting, release = 0, asyncio.Event()

    async def summarise(messages):
        nonlocal waiting
        waiting += 1
        await release.wait()
        return "They talked."

    async def hello():
        started = time.perf_counter()
        await chain.ainvoke("Hello", session(f"new {started}"))
        return (time.perf_counter() - started) * 1e3

    strategy = Summarize(RunnableLambda(summarise), timeout=None)
    chain = RunnableWithMemory(
        Instant(), TokenWindow(MODEL, strategy=strategy, max_input_tokens=600)
    )
    for user in range(users):
        chain.store.append(user, history("english", 20)[0])
    idle = statistics.median([await hello() for _ in range(9)])
    started = time.process_time()
    turns = asyncio.gather(*(chain.ainvoke("Go on.", session(user)) for user in range(users)))
    while waiting < users and not turns.done():
        await asyncio.sleep(0.05)
    busy, threads = statistics.median([await hello() for _ in range(9)]), threading.active_count()
    release.set()
    await turns
    return [(time.process_time() - started) * 1e3 / users, threads, idle, busy]


def table(columns, measure, sizes):
    print(f"\n| {' | '.join(columns)} |\n|{'--:|' * len(columns)}")
    for size in sizes:
        cells = (f"{v:,}" if isinstance(v, int) else f"{v:,.1f}" for v in measure(size))
        print(f"| {size:,} | {' | '.join(cells)} |", flush=True)


def main():
    logging.disable(logging.WARNING)
    vocabulary.register()
    TokenWindow(MODEL).fit("Load the vocabulary.")
    turns = ["First fit, ms", "Later fits, ms", "Stored turn, ms"]
    table(["Window that all fits, tokens", *turns], whole_window, [10**5, 10**6, 10**7])
    claude = ["Rounds with thinking, all in view", "Sonnet 4.5, ms", "Opus 5.5, ms"]
    table(claude, thinking_rounds, [200, 2000])
    table(["Pictures", *turns], pictures, [200, 2000])
    table(["Paste that is refused, MB", "ms"], refusal, [10, 100])
    waits = ["CPU a turn, ms", "Threads", "Another turn when idle, ms", "Meanwhile, ms"]
    table(["Turns waiting at once", *waits], lambda n: asyncio.run(crowd(n)), [2000, 20_000])


if __name__ == "__main__":
    main()
