"""Keeping connections and locks from crossing a `fork`, as in a preloading web server."""

import os
from threading import RLock
from weakref import WeakSet


class ForkAware:
    """Once passed to `watch`, is told of every fork for as long as it lives."""

    def _before_fork(self) -> None:
        pass

    def _after_fork(self, *, child: bool) -> None:
        pass


registry_lock = RLock()
"""Guards the tables of open stores. Never held by another thread at a fork."""

_watched: WeakSet[ForkAware] = WeakSet()
_forking: list[ForkAware] = []


def watch(backend: ForkAware) -> None:
    """Tell a backend of every fork from now on."""
    with registry_lock:
        _watched.add(backend)


def _before() -> None:
    registry_lock.acquire()
    _forking.extend(_watched)
    for backend in _forking:
        backend._before_fork()


def _after(*, child: bool) -> None:
    while _forking:
        _forking.pop()._after_fork(child=child)
    registry_lock.release()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(
        before=_before,
        after_in_parent=lambda: _after(child=False),
        after_in_child=lambda: _after(child=True),
    )
