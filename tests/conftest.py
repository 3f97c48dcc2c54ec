import pytest
from hypothesis import settings

from tests.support.server import Server

pytest_plugins = ["tests.support.databases"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def server():
    with Server() as running:
        yield running
