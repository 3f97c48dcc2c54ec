"""Many threads and processes on one conversation, and processes that die."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from threading import Barrier, Event, Thread

import pytest

from langchain_tokenwindow.stores.opening import open_store
from tests.stores.helpers import fork, kill_midway, run_processes, turn, turns_in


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


def test_every_acknowledged_turn_survives_kills(url):
    store, choose = open_store(url), random.Random(0)
    store.append("warm", turn(0))  # So that no child spends its time importing a driver.

    for life in range(16):
        write = partial(store.append, life, turn("a") + turn("b" * 3000))
        acknowledged = kill_midway(write, choose.uniform(0, 0.003))
        names = turns_in(store.read(life).messages)
        assert len(names) // 2 in (acknowledged, acknowledged + 1)
        assert names == ["a", "b" * 3000] * (len(names) // 2)


@pytest.mark.parametrize("edit", ["rewind", "delete_turn", "replace", "fork"])
def test_an_edit_that_is_killed_is_whole_or_absent(url, edit):
    store, choose = open_store(url), random.Random(0)
    names = [str(number) for number in range(200)]

    def step(life, epoch, copies):
        if edit == "rewind":
            store.rewind(life, -2)
        elif edit == "delete_turn":
            store.delete_turn(life, 0)
        elif edit == "replace":
            page = store.read(life, -4)
            store.save_turn(life, turn("new"), epoch=epoch, replace_from=(page.start, page.keys[0]))
        else:
            store.fork(life, f"{life}.{next(copies)}")

    for life in range(5):
        epoch = store.begin_turn(life, owner=life)
        store.append(life, [message for name in names for message in turn(name)])
        done = kill_midway(partial(step, life, epoch, count()), choose.uniform(0, 0.01))
        found = turns_in(store.read(life).messages)
        listed = store.conversations(owner=life)
        if edit == "fork":
            assert len(listed) - 1 in (done, done + 1)
            assert all(turns_in(store.read(each.session_id).messages) == names for each in listed)
            continue
        assert len(names) - len(found) in (done, done + 1)
        assert listed[0].length == 2 * len(found)
        kept = names[-len(found) :] if edit == "delete_turn" else names[: len(found)]
        assert found == ([*kept[:-1], "new"] if edit == "replace" else kept)


def test_deletions_and_appends_from_many_workers_all_count(url):
    store = open_store(url)
    store.append("shared", [message for _ in range(40) for message in turn("old")])

    def work(number):
        if number % 2:
            write_from_threads(store, number, threads=2, turns=10)
        else:
            for _ in range(20):
                store.delete_turn("shared", 0)

    run_processes(work, 4)
    check_writers(store, 4, turns=10)


def test_a_note_never_outlives_the_text_it_was_made_from(store):
    epoch = store.append("shared", turn("first"))

    def work(seed):
        for number in range(15):
            page = store.read("shared")
            text = {"text": repr(turns_in(page.messages)).encode()}
            store.put_derived("shared", epoch, text, covers=page.length, key=page.keys[-1])
            replace = (2, page.keys[2])
            store.save_turn("shared", turn(f"{seed} {number}"), epoch=epoch, replace_from=replace)
            [note] = store.get_notes("shared", epoch, ["text"])
            if note and page.length > 2:
                assert note != text["text"]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert store.read("shared").length == 4


def test_one_worker_wins_an_owner_a_fork_and_a_lease(url):
    store, wins = open_store(url), fork.SimpleQueue()
    epoch = store.append("source", turn(1))

    def work(number):
        with suppress(PermissionError):
            store.begin_turn("new", owner=number)
            wins.put("owner")
        with suppress(ValueError):
            store.fork("source", "copy")
            wins.put("fork")
        store.put_derived("source", epoch, {"lease": b"%d" % number}, covers=0, key="", rank=1)
        if store.get_notes("source", epoch, ["lease"]) == [b"%d" % number]:
            wins.put("lease")

    run_processes(work, 6)
    wins.put(None)
    assert sorted(iter(wins.get, None)) == ["fork", "lease", "owner"]


def test_erase_wins_over_turns_and_forks_on_other_workers(url):
    store = open_store(url)
    epochs = [store.begin_turn(number, owner="ana") for number in range(4)]
    for number in range(4):
        store.append(number, turn("secret"))

    def work(number):
        if number == 4:
            store.erase("ana")
            return
        with suppress(ValueError):
            for attempt in range(20):
                store.save_turn(number, turn("secret"), epoch=epochs[number])
                store.fork(number, f"{number}.{attempt}")

    run_processes(work, 5)
    assert store.conversations() == []
