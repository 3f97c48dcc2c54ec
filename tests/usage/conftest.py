import logging

import pytest

from langchain_tokenwindow.usage.handler import TokenUsageCallbackHandler
from tests.usage.odd_server import OddServer


@pytest.fixture
def server():
    with OddServer() as running:
        yield running


@pytest.fixture
def usage():
    return TokenUsageCallbackHandler(group_by="user")


@pytest.fixture
def config(usage):
    return {"callbacks": [usage]}


@pytest.fixture(autouse=True)
def no_swallowed_errors(caplog):
    """LangChain only logs what a handler raises. A test that expects a log clears it."""
    yield
    logged = caplog.get_records("call")
    assert not [record.getMessage() for record in logged if record.levelno >= logging.WARNING]
