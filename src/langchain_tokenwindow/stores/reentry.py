"""Saving a stream that the garbage collector closes, which it can do at any point of any thread."""

import sys
from threading import Thread
from traceback import walk_stack

from langchain_tokenwindow.bridge import Steps, run


def run_outside_store_call(steps: Steps[None]) -> None:
    """Carry out steps that use a store: now, or on a new thread if this one is in a store's call.

    That call may hold a lock or a transaction, and cannot go on until this function returns. To
    wait for it would deadlock, and to join its transaction would commit half of it.
    """
    # The stack is asked, so that ordinary calls need not keep track.
    callers = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(1)))
    if any(module.startswith("langchain_tokenwindow.stores.") for module in callers):
        Thread(target=run, args=(steps,), name="tokenwindow-save", daemon=False).start()
    else:
        run(steps)
