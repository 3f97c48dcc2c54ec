import gc
import ssl
from functools import cache

import pytest
from hypothesis import settings

from tests.support.server import Server

pytest_plugins = ["tests.support.databases"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Each HTTP client would spend 25 ms on loading the same certificates.
ssl.create_default_context = cache(ssl.create_default_context)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Nearly all that imports allocate stays, so looking for garbage in it only doubles their time.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)  # At the default of 700, collecting takes a twentieth of the run.
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Or else each full collection, here and in every fork, walks what earlier files cached."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def server():
    with Server() as running:
        yield running
