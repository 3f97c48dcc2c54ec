"""One body of logic for sync and async callers.

The logic is plain blocking code. An async caller runs it on a worker thread with `offload`, and
`call` takes whatever has an async form (a model, embeddings, a history) back to the caller's loop.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_caller: ContextVar[asyncio.Future[Any] | None] = ContextVar("tokenwindow_caller", default=None)


@cache
def _workers(process_id: int) -> ThreadPoolExecutor:
    """A pool for each process, as threads do not survive a fork.

    Not the loop's default pool: a worker waits on async calls that may need that one.
    """
    return ThreadPoolExecutor(max_workers=512, thread_name_prefix="tokenwindow")


async def offload(function: Callable[..., T], /, *args: Any) -> T:
    """Run blocking logic without blocking the event loop."""
    loop = asyncio.get_running_loop()
    waiting = loop.create_future()
    context = copy_context()
    context.run(_caller.set, waiting)
    try:
        return await loop.run_in_executor(_workers(os.getpid()), context.run, function, *args)
    finally:
        waiting.cancel()


def call(
    blocking: Callable[..., T],
    awaitable: Callable[..., Awaitable[T]],
    /,
    *args: Any,
    timeout: float | None = None,
) -> T:
    """Call whichever of two twins suits the caller, or raise `TimeoutError`.

    If an async caller is cancelled, so is the call, and `asyncio.CancelledError` is raised here.
    """
    waiting = _caller.get()
    if waiting is None:
        if timeout is None:
            return blocking(*args)
        return _workers(os.getpid()).submit(copy_context().run, blocking, *args).result(timeout)

    async def on_loop() -> T:
        _caller.set(None)
        task = asyncio.ensure_future(awaitable(*args))
        waiting.add_done_callback(lambda _: task.cancel())
        return await asyncio.wait_for(task, timeout)

    if waiting.done():
        raise asyncio.CancelledError
    future = asyncio.run_coroutine_threadsafe(on_loop(), waiting.get_loop())
    try:
        return future.result()
    except Exception:
        if future.cancelled():
            raise asyncio.CancelledError from None
        raise
