"""The speed of each store: turns, edits of a long conversation, and one owner's listing.

`python -m benchmarks.stores [turns] [edits] [listing] [engine]` runs those parts, or all of them.
Every store is durable: SQLite and PostgreSQL as they come, Redis with `appendfsync always`.
The model answers at once, so a turn is the chain, the window and the store.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import count
from uuid import uuid4

import redis
import sqlalchemy
from langchain_core.messages import AIMessage, HumanMessage

from benchmarks.speed.models import Instant
from langchain_tokenwindow import RunnableWithMemory, TokenWindow
from langchain_tokenwindow.stores import open_store
from tests.support.databases import NotInstalled, Postgres, Redis

TURNS = 1000
CONVERSATIONS = 200_000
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


def median_ms(function, *, times, before=None):
    """The median wall time of a call. `before` runs ahead of each, and is not timed."""
    results = []
    for _ in range(times):
        if before:
            before()
        results.append(timed(time.perf_counter, function))
    return f"{statistics.median(results):,.1f} ms"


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


def edit_times(store, messages):
    name, copy, ids = uuid4(), uuid4(), count()
    store.append(name, messages)

    def add_turn():
        store.append(name, [HumanMessage(text(1), id=f"question {next(ids)}"), reply()])

    def find_unknown():
        with suppress(ValueError):
            store.locate(name, "unknown")

    recent = (f"question {number}" for number in count())
    return [
        median_ms(lambda: store.rewind(name, next(recent)), times=21, before=add_turn),
        median_ms(find_unknown, times=3),
        median_ms(lambda: store.fork(name, copy), times=3, before=lambda: store.clear(copy)),
        median_ms(lambda: store.delete_turn(name, 0), times=3),
    ]


def edits(targets):
    heading("Store", "Messages", "Rewind a turn", "Unknown id", "Fork all", "Delete the first turn")
    messages = transcript(100_000)
    for name, target in targets.items():
        with open_store(target) as store:
            for length in (10_000, 100_000):
                row(name, f"{length:,}", *edit_times(store, messages[:length]))


def fill(store, target):
    """Add conversations of one turn: 10,000 for the owner "heavy", and 100 for each other owner.

    On a database they are written in bulk, as docs/storage-format.md lays them out.
    """
    owners = ["heavy" if n % 20 == 0 else f"owner-{n % 2000}" for n in range(CONVERSATIONS)]
    bodies, now = [b'{"type":"human","content":"Hi"}', b'{"type":"ai","content":"Hello"}'], 1.7e9
    store.read("creates the tables")
    if target is None:
        for number, owner in enumerate(owners):
            store.update(number, owner=owner, title="A title")
            store.append(number, [HumanMessage("Hi"), AIMessage("Hello")])
    elif target.startswith("redis"):
        with redis.from_url(target) as client, client.pipeline(transaction=False) as pipeline:
            for n, owner in enumerate(owners):
                fields = {"slot": n, "session_id": n, "epoch": f"{n:024x}", "length": 2}
                fields |= {"updated": now + n, "owner": owner, "owner_label": owner}
                fields |= {"title": "A title", **dict(enumerate(bodies))}
                pipeline.hset(f"tokenwindow:2:{{tokenwindow:conversation:{n}}}", mapping=fields)
                pipeline.zadd(f"tokenwindow:owner:{owner}", {n: -now - n})
                if n % 5000 == 4999:
                    pipeline.execute()
    else:
        engine = sqlalchemy.create_engine(target.replace("postgresql", "postgresql+psycopg"))
        tables = sqlalchemy.MetaData()
        tables.reflect(engine)
        headers = [
            {"slot": str(n), "session_id": b"%d" % n, "epoch": f"{n:024x}", "message_count": 2}
            | {"updated_at": now + n, "owner": owner.encode(), "owner_label": owner}
            | {"title": b"A title"}
            for n, owner in enumerate(owners)
        ]
        messages = [
            {"epoch": header["epoch"], "seq": seq, "body": body}
            for header in headers
            for seq, body in enumerate(bodies)
        ]
        with engine.begin() as connection:
            connection.execute(tables.tables["tokenwindow_conversations"].insert(), headers)
            connection.execute(tables.tables["tokenwindow_messages"].insert(), messages)
        engine.dispose()


def listing_times(store):
    owners = (f"owner-{number}" for number in count() if number % 20)  # Each is asked for once.
    assert len(store.conversations(owner=next(owners))) == 100
    return [
        median_ms(lambda: store.conversations(owner=next(owners)), times=51),
        median_ms(lambda: store.conversations(owner="heavy", limit=20), times=51),
        median_ms(lambda: store.conversations(owner="heavy", limit=500), times=51),
        median_ms(lambda: store.erase(next(owners)), times=3),
    ]


def listing(targets):
    heading("Store", "All of 100", "Newest 20 of 10,000", "Newest 500 of 10,000", "Erase 100")
    for name, target in targets.items():
        with open_store(target) as store:
            fill(store, target)
            row(name, *listing_times(store))


def engine(targets):
    """What it would cost to reach SQLite through SQLAlchemy, as PostgreSQL is reached."""
    url = targets["SQLite"]
    stores = {"sqlite3": open_store(url), "SQLAlchemy": open_store(sqlalchemy.create_engine(url))}
    chats, times = {}, {name: [] for name in stores}
    for name, store in stores.items():
        store.append(name, transcript(1000))
        chats[name] = chat_on(store)
    for _ in range(TURNS):  # Interleaved, so that both meet the same load.
        for name, ask in chats.items():
            times[name].append(timed(time.process_time, ask, name))
    heading("SQLite through", "CPU of a whole turn", "CPU to import")
    for name in stores:
        code = "import time, langchain_tokenwindow.stores; began = time.process_time(); "
        code += f"import {name.lower()}; print(1000 * (time.process_time() - began))"
        loading = float(subprocess.check_output([sys.executable, "-c", code]))
        row(name, f"{statistics.median(times[name]):.2f} ms", f"{loading:.0f} ms")


def main():
    parts = {part.__name__: part for part in (turns, edits, listing, engine)}
    print(f"Load average before the run: {os.getloadavg()[0]:.1f}")
    for part in sys.argv[1:] or parts:
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            targets = {"Memory": None, "SQLite": f"sqlite:///{folder}/chat.db"}
            for name, kind in {"PostgreSQL": Postgres, "Redis": Redis}.items():
                try:
                    targets[name] = stack.enter_context(kind(durable=True)).url
                except NotInstalled as missing:
                    print(f"{name} is skipped: {missing}")
            parts[part](targets)


if __name__ == "__main__":
    main()
