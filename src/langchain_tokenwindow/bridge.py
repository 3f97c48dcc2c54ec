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
from contextlib import closing
from contextvars import copy_context
from functools import cache, partial
from threading import Thread
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

T = TypeVar("T")

_POOL_THREADS = 32


class Wait(NamedTuple):
    """A slow call, in the form that each kind of caller needs."""

    blocking: Callable[[], Any]
    awaitable: Callable[[], Awaitable[Any]]


Steps: TypeAlias = Generator[Wait, Any, T]
"""Logic that waits with `yield from`, and returns a `T`."""


class _Done(NamedTuple):
    value: Any


def run(steps: Steps[T]) -> T:
    """Carry out the steps on this thread, and return their result."""
    with closing(steps):
        step = _advance(steps.send, None)
        while isinstance(step, Wait):
            try:
                resume = partial(_advance, steps.send, step.blocking())
            except Exception as error:
                resume = partial(_advance, steps.throw, error)
            step = resume()
    return cast(T, step.value)


async def arun(steps: Steps[T]) -> T:
    """Carry out the steps without blocking the event loop, and return their result."""
    step = await offload(_advance, steps.send, None)
    while isinstance(step, Wait):
        try:
            resume = partial(_advance, steps.send, await step.awaitable())
        except Exception as error:
            resume = partial(_advance, steps.throw, error)
        except BaseException:
            steps.close()
            raise
        step = await offload(resume)
    return cast(T, step.value)


async def offload(function: Callable[..., T], /, *args: Any) -> T:
    """Run a short blocking function, such as a store's read, on the shared pool."""
    pool = _pool(os.getpid())
    return await asyncio.wrap_future(pool.submit(copy_context().run, partial(function, *args)))


async def offload_slow(function: Callable[..., T], /, *args: Any) -> T:
    """Run a blocking function that may take long, such as a model that has no async form.

    It gets a thread of its own, as other turns need the shared pool and the loop's default one.
    """
    return await asyncio.wrap_future(on_own_thread(partial(function, *args)))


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
    slow = Wait(partial(blocking, *args), partial(awaitable, *args))
    limited = Wait(
        lambda: on_own_thread(slow.blocking).result(timeout),
        lambda: asyncio.wait_for(slow.awaitable(), timeout),
    )
    return cast(T, (yield slow if timeout is None else limited))


def in_thread(function: Callable[..., T], /, *args: Any) -> Steps[T]:
    """Call a user's function, which may block for long and so must stay off the shared pool."""
    return call(function, partial(offload_slow, function), *args)


def sleep(seconds: float) -> Steps[None]:
    """Wait for that long."""
    return call(time.sleep, asyncio.sleep, seconds)


def event_loop() -> Steps[asyncio.AbstractEventLoop | None]:
    """The loop of the async caller that is carrying out these steps, or `None` for a sync one."""

    async def running_loop() -> asyncio.AbstractEventLoop | None:
        return asyncio.get_running_loop()

    return call(lambda: None, running_loop)


def wait(future: Future[T], timeout: float | None = None) -> Steps[T]:
    """The result of a `running_future`. Its work goes on if this caller is cancelled or times out.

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


def on_own_thread(function: Callable[[], T]) -> Future[T]:
    """Start a function on a new daemon thread, and return its future."""
    future = running_future()

    def settle() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=copy_context().run, args=(settle,), name="tokenwindow-call", daemon=True).start()
    return future


def _advance(resume: Callable[[Any], Wait], value: Any) -> Wait | _Done:
    """Run up to the next wait. `StopIteration` cannot pass through a future, so it is caught."""
    try:
        return resume(value)
    except StopIteration as stop:
        return _Done(stop.value)


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """A pool for each process, as threads do not survive a fork.

    It is not the loop's default pool, which LangChain fills with slow calls.
    """
    return ThreadPoolExecutor(_POOL_THREADS, thread_name_prefix="tokenwindow")
