"""The speed of whole turns on each store: python -m benchmarks.stores

Every store is durable: SQLite and PostgreSQL as they come, Redis with `appendfsync always`.
The model answers at once, so a turn is the chain, the window and the store.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from uuid import uuid4

from langchain_core.messages import AIMessage, HumanMessage

from benchmarks.speed.models import Instant
from langchain_tokenwindow import RunnableWithMemory, TokenWindow
from langchain_tokenwindow.stores.opening import open_store
from tests.support.databases import NotInstalled, Postgres, Redis

TURNS = 1000
SENTENCE = "The train to the coast leaves early, so pack a coat and some bread for the way. "
fork = multiprocessing.get_context("fork")


def text(sentences):
    return f"{uuid4().hex[:8]} {SENTENCE * sentences}"


def reply():
    usage = {"input_tokens": 7000, "output_tokens": 85, "total_tokens": 7085}
    metadata = {"model_name": "gpt-4o-mini", "finish_reason": "stop", "token_usage": usage}
    return AIMessage(text(4), id=str(uuid4()), usage_metadata=usage, response_metadata=metadata)


def transcript(length):
    return [reply() if number % 2 else HumanMessage(text(1)) for number in range(length)]


def chat_on(store):
    model = Instant()
    chat = RunnableWithMemory(model, TokenWindow("gpt-4o-mini", max_input_tokens=8000), store=store)

    def ask(name):
        model.reply = text(4)
        return chat.invoke(text(1), {"configurable": {"session_id": name}})

    return ask


def timed(clock, function, *args):
    began = clock()
    function(*args)
    return (clock() - began) * 1000


def store_cpu(store):
    """Milliseconds of this process's CPU for one read of the new turn and one append."""
    name, turn = uuid4(), transcript(2)

    def turns():
        for number in range(TURNS):
            store.read(name, 2 * max(number - 1, 0))
            store.append(name, turn)

    return timed(time.process_time, turns) / TURNS


def throughput(store, workers, shared):
    """Turns per second and the 99th percentile of a turn, from conversations of 1,000 messages."""
    names = [uuid4()] * workers if shared else [uuid4() for _ in range(workers)]
    for name in set(names):
        store.append(name, transcript(1000))
    barrier, results = fork.Barrier(workers, timeout=60), fork.Queue()

    def work(name):
        ask = chat_on(store)
        ask(name)
        barrier.wait()
        began = time.monotonic()
        times = [timed(time.perf_counter, ask, name) for _ in range(TURNS)]
        results.put((began, time.monotonic(), times))

    for name in names:
        fork.Process(target=work, args=(name,), daemon=True).start()
    starts, ends, times = zip(*(results.get(timeout=300) for _ in names), strict=True)
    every = [each for worker in times for each in worker]
    return len(every) / (max(ends) - min(starts)), statistics.quantiles(every, n=100)[-1]


def opening(store):
    """The median milliseconds of a new process's first turn, at 1,000 and at 100,000 messages."""
    ask, results, times = chat_on(store), fork.Queue(), {1000: [], 100_000: []}
    for length in times:
        store.append(length, transcript(length))
    ask("warm")

    def first_turn(length):
        ask("warm")  # Connects, which costs the same at any length.
        results.put(timed(time.perf_counter, ask, length))

    for _ in range(15):
        for length in times:
            fork.Process(target=first_turn, args=(length,), daemon=True).start()
            times[length].append(results.get(timeout=60))
    return map(statistics.median, times.values())


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def turns(targets):
    workers = ["1 worker", "4 workers", "4 on one conversation"]
    heading("Store", "Store CPU", *workers, "Opening 1,000", "Opening 100,000")
    for name, target in targets.items():
        with open_store(target) as store:
            chat_on(store)("warm")
            cells = [name, f"{store_cpu(store):.2f} ms"]
            for workers, shared in [(1, False), (4, False), (4, True)]:
                if target is None and workers > 1:
                    cells.append("n/a")
                else:
                    cells.append(
                        "{:,.0f}/s, p99 {:.1f} ms".format(*throughput(store, workers, shared))
                    )
            row(*cells, *(f"{median:.1f} ms" for median in opening(store)))


def main():
    print(f"Load average before the run: {os.getloadavg()[0]:.1f}")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        targets = {"Memory": None, "SQLite": f"sqlite:///{folder}/chat.db"}
        for name, kind in {"PostgreSQL": Postgres, "Redis": Redis}.items():
            try:
                targets[name] = stack.enter_context(kind(durable=True)).url
            except NotInstalled as missing:
                print(f"{name} is skipped: {missing}")
        turns(targets)


if __name__ == "__main__":
    main()
