import multiprocessing
import os
import time

from langchain_core.messages import AIMessage, HumanMessage

fork = multiprocessing.get_context("fork")


def turn(name):
    return [HumanMessage(f"Q {name}"), AIMessage(f"A {name}")]


def turns_in(messages):
    """The names of the turns, having checked that each is whole."""
    names = [message.content[2:] for message in messages[::2]]
    assert messages == [message for name in names for message in turn(name)]
    return names


def run_processes(target, count):
    """Call `target(number)` in that many forked processes, all starting together."""
    barrier = fork.Barrier(count)

    def main(number):
        barrier.wait()
        target(number)

    processes = [fork.Process(target=main, args=(number,), daemon=True) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * count


def kill_midway(step, seconds):
    """Repeat `step` in a process that is killed this long after the first. Counts those done."""
    reading, writing = os.pipe()

    def repeat():
        while True:
            step()
            os.write(writing, b".")

    process = fork.Process(target=repeat, daemon=True)
    process.start()
    os.close(writing)
    with open(reading, "rb") as receipts:
        assert receipts.read(1)
        time.sleep(seconds)
        process.kill()
        process.join()
        return 1 + len(receipts.read())
