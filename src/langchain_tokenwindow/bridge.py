"""One body of logic for sync and async callers.

Logic that may wait on something slow, such as a model, is written as a generator. It yields a
`Wait` at each slow call and is sent the result. `run` drives it for a sync caller. `arun` drives
it for an async one: the code between waits runs on a small pool of threads, where it may count
tokens or read a store, and each wait is awaited on the caller's loop. So a turn that is waiting
holds no thread, and thousands can wait at once.

Example:
    def greet(model) -> Steps[str]:
        reply = yield from call(model.invoke, model.ainvoke, "Hello", timeout=10)
        return reply.text

    run(greet(model))
    await arun(greet(model))
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial
from threading import Lock, Thread, get_ident
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

_POOL_THREADS = 32
_SLOW_THREADS = 40
_tasks: set[asyncio.Task[Any]] = set()  # The event loop keeps only weak references to its tasks.


class Wait(NamedTuple):
    """A slow call, in the form that each kind of caller needs."""

    blocking: Callable[[], Any]
    awaitable: Callable[[], Awaitable[Any]]


Steps: TypeAlias = Generator[Wait, Any, T]
"""Logic that waits with `yield from`, and returns a `T`."""


class Caller(NamedTuple):
    """What is carrying out some steps: an event loop and its thread, or else a thread alone."""

    loop: asyncio.AbstractEventLoop | None
    thread: int

    def start(self, steps: Steps[T]) -> Future[T]:
        """Begin other steps in the background: as a task of the loop, or on a daemon thread.

        Returns:
            Their future. If the loop cancels them as it closes, it fails with `InterruptedError`.
        """
        if self.loop is None:
            return _on_own_thread(partial(run, steps))
        future = running_future()

        def settle(task: asyncio.Task[T]) -> None:
            _tasks.discard(task)
            if task.cancelled():
                future.set_exception(InterruptedError("Its event loop was closed."))
            elif error := task.exception():
                future.set_exception(error)
            else:
                future.set_result(task.result())

        def begin() -> None:
            _tasks.add(task := asyncio.create_task(arun(steps)))
            task.add_done_callback(settle)

        if self.thread == get_ident():
            begin()
        else:
            self.loop.call_soon_threadsafe(begin)
        return future

    @property
    def stalled(self) -> bool:
        """True if it is no use waiting for work on the loop: it has stopped, or would be blocked
        by the wait itself."""
        return self.loop is not None and (not self.loop.is_running() or self.thread == get_ident())


_ASK_FOR_CALLER: Any = object()  # Yielded in place of a `Wait`, and answered on the spot.


class _Done(NamedTuple):
    value: Any


def run(steps: Steps[T]) -> T:
    """Carry out the steps on this thread, and return their result."""
    advance = partial(_advance, steps, Caller(None, get_ident()))
    step = advance(steps.send, None)
    try:
        while isinstance(step, Wait):
            try:
                resume = partial(advance, steps.send, step.blocking())
            except Exception as error:
                resume = partial(advance, steps.throw, error)
            step = resume()
    finally:
        steps.close()
    result: T = step.value
    return result


async def arun(steps: Steps[T]) -> T:
    """Carry out the steps without blocking the event loop, and return their result."""
    advance = partial(_advance, steps, Caller(asyncio.get_running_loop(), get_ident()))
    step = await offload(advance, steps.send, None)
    while isinstance(step, Wait):
        try:
            resume = partial(advance, steps.send, await step.awaitable())
        except Exception as error:
            resume = partial(advance, steps.throw, error)
        except BaseException:
            steps.close()
            raise
        step = await offload(resume)
    result: T = step.value
    return result


async def offload(function: Callable[..., T], /, *args: Any) -> T:
    """Run a short blocking function, such as a store's read, on the shared pool."""
    pool, context = _pool(os.getpid()), copy_context()
    return await asyncio.get_running_loop().run_in_executor(pool, context.run, function, *args)


async def offload_slow(function: Callable[..., T], /, *args: Any) -> T:
    """Run a blocking function that may take long, such as a model that has no async form.

    It takes no thread from the shared pool or the loop's default one, which other turns need.
    """
    return await asyncio.wrap_future(_slow_pool(os.getpid()).submit(partial(function, *args)))


def call(
    blocking: Callable[..., T],
    awaitable: Callable[..., Awaitable[T]],
    /,
    *args: Any,
    timeout: float | None = None,
) -> Steps[T]:
    """Call whichever of two twins suits the caller.

    Raises:
        TimeoutError: After `timeout` seconds. An async call is cancelled. A blocking one cannot
            be, so it is left on a thread of its own that does not stop the process from exiting.
    """
    result: T
    if timeout is None:
        result = yield Wait(partial(blocking, *args), partial(awaitable, *args))
    else:
        result = yield Wait(
            lambda: _on_own_thread(partial(blocking, *args)).result(timeout),
            lambda: asyncio.wait_for(awaitable(*args), timeout),
        )
    return result


def in_thread(function: Callable[..., T], /, *args: Any) -> Steps[T]:
    """Call a user's function, which may block for long and so must stay off the shared pool."""
    bound = partial(function, *args)
    return call(bound, lambda: asyncio.wrap_future(_on_own_thread(bound)))


def sleep(seconds: float) -> Steps[None]:
    """Wait for that long."""
    return call(time.sleep, asyncio.sleep, seconds)


def start(steps: Steps[T]) -> Steps[Future[T]]:
    """Begin other steps in the background, and return their future. See `Caller.start`."""
    return (yield from caller()).start(steps)


def caller() -> Steps[Caller]:
    """Find out what is carrying out these steps."""
    answer: Caller = yield _ASK_FOR_CALLER
    return answer


def wait(future: Future[T], timeout: float | None = None) -> Steps[T]:
    """The result of work from `start`. The work goes on if this caller is cancelled or times out.

    Raises:
        TimeoutError: After `timeout` seconds.
    """
    return call(
        partial(future.result, timeout),
        lambda: asyncio.wait_for(asyncio.wrap_future(future), timeout),
    )


def running_future() -> Future[Any]:
    """A future that those who wait for it cannot cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def _advance(
    steps: Steps[Any], caller: Caller, resume: Callable[[Any], Wait], value: Any
) -> Wait | _Done:
    """Run up to the next wait. `StopIteration` cannot pass through a future, so it is caught."""
    try:
        step = resume(value)
        while step is _ASK_FOR_CALLER:
            step = steps.send(caller)
        return step
    except StopIteration as stop:
        return _Done(stop.value)


def _on_own_thread(function: Callable[[], T]) -> Future[T]:
    future = running_future()
    _spawn(partial(_settle, future, partial(copy_context().run, function)))
    return future


def _spawn(work: Callable[[], None]) -> None:
    Thread(target=work, name="tokenwindow-call", daemon=True).start()


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


class _SlowPool:
    """Daemon threads for blocking calls that may be slow, or may never return.

    Once `_SLOW_THREADS` are busy, calls queue and the newest goes first. Each second in which the
    queue does not move adds a thread. So calls that hang, or that wait for one in the queue,
    cannot hold up a new one for long.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._queue: list[tuple[Future[Any], Callable[[], Any]]] = []
        self._threads = self._taken = 0
        self._watching = False

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._queue.append((future, partial(copy_context().run, function)))
            if self._threads < _SLOW_THREADS:
                self._add_thread()
            elif not self._watching:
                self._watching = True
                _spawn(self._watch)
        return future

    def _add_thread(self) -> None:
        _spawn(self._work)
        self._threads += 1

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads -= 1
                    return
                future, function = self._queue.pop()
                if not future.set_running_or_notify_cancel():
                    continue
                self._taken += 1
            _settle(future, function)

    def _watch(self) -> None:
        while True:
            taken = self._taken
            time.sleep(1)
            with self._lock:
                if not self._queue:
                    self._watching = False
                    return
                if self._taken == taken:
                    self._add_thread()


@cache
def _slow_pool(process_id: int) -> _SlowPool:
    return _SlowPool()


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """A pool for each process, as threads do not survive a fork.

    It is not the loop's default pool, which LangChain fills with slow calls.
    """
    return ThreadPoolExecutor(_POOL_THREADS, thread_name_prefix="tokenwindow")
