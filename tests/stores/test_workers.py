"""Many threads and processes on one conversation, and processes that die."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event, Thread

from langchain_tokenwindow.stores import open_store
from tests.stores.helpers import fork, run_processes, turn, turns_in


def write_from_threads(store, process, threads, turns):
    barrier = Barrier(threads)

    def write(thread):
        barrier.wait()
        for number in range(turns):
            store.append("shared", turn(f"{process}.{thread} {number}"))
            turns_in(store.read("shared", -4).messages)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(write, range(threads)))


def check_writers(store, writers, turns):
    written = {}
    for name in turns_in(store.read("shared").messages):
        writer, number = name.split()
        written.setdefault(writer, []).append(int(number))
    assert list(written.values()) == [list(range(turns))] * writers


def test_16_threads_lose_nothing(store):
    write_from_threads(store, 0, threads=16, turns=8)
    check_writers(store, 16, turns=8)


def test_8_processes_of_16_threads_lose_nothing_from_an_empty_database(url):
    run_processes(lambda number: write_from_threads(open_store(url), number, 16, turns=3), 8)
    check_writers(open_store(url), 8 * 16, turns=3)


def test_readers_see_one_snapshot_while_others_write_and_clear(store):
    def work(seed):
        choose = random.Random(seed)
        for _ in range(25):
            if choose.random() < 0.3:
                store.clear("shared")
            epoch = store.append("shared", turn(seed))
            store.put_notes("shared", epoch, {"epoch": epoch.encode()})
            page = store.read("shared")
            assert 2 * len(turns_in(page.messages)) == page.length
            assert store.get_notes("shared", page.epoch, ["epoch"])[0] in (
                None,
                page.epoch.encode(),
            )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_store_in_use_can_be_inherited_through_a_fork(url):
    store, done = open_store(url), Event()
    store.append("parent", turn(0))

    def keep_busy():
        while not done.wait(0.0005):
            store.append("parent", turn(0))

    def child(number):
        write_from_threads(store, number, threads=2, turns=10)

    busy = Thread(target=keep_busy)
    busy.start()
    try:
        run_processes(child, 4)
    finally:
        done.set()
        busy.join()
    check_writers(store, 8, turns=10)


def test_a_child_keeps_writing_after_its_parent_closes(url):
    store, barrier = open_store(url), fork.Barrier(2, timeout=60)
    store.append("ana", turn("parent"))

    def child():
        store.append("ana", turn("before"))
        barrier.wait()
        barrier.wait()
        store.append("ana", turn("after"))

    process = fork.Process(target=child, daemon=True)
    process.start()
    barrier.wait()
    store.close()
    barrier.wait()
    process.join()
    assert turns_in(store.read("ana").messages) == ["parent", "before", "after"]


def test_every_acknowledged_turn_survives_100_kills(url):
    store, choose = open_store(url), random.Random(0)
    store.append("warm", turn(0))  # So that no child spends its time importing a driver.

    def write_until_killed(name, pipe):
        while True:
            store.append(name, turn("a") + turn("b" * 3000))
            os.write(pipe, b".")

    for life in range(100):
        reading, writing = os.pipe()
        process = fork.Process(target=write_until_killed, args=(life, writing), daemon=True)
        process.start()
        os.close(writing)
        with open(reading, "rb") as receipts:
            assert receipts.read(1)
            time.sleep(choose.uniform(0, 0.003))
            process.kill()
            process.join()
            acknowledged = 1 + len(receipts.read())
        names = turns_in(store.read(life).messages)
        assert len(names) // 2 in (acknowledged, acknowledged + 1)
        assert names == ["a", "b" * 3000] * (len(names) // 2)
