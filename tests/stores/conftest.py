import pytest
import redis
import sqlalchemy

from langchain_tokenwindow.stores.opening import open_store

DURABLE = ["sqlite", "postgres", "redis"]
BORROWED = ["sqlite-engine", "postgres-engine", "redis-client"]


def pytest_itemcollected(item):
    # Forking while threads run is what some of these tests are about.
    item.add_marker(pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"))


@pytest.fixture
def new_url(request, tmp_path):
    """Makes the URL of an empty database of some kind."""

    def make(kind):
        if kind == "sqlite":
            return f"sqlite:///{tmp_path}/chat.db"
        return request.getfixturevalue(f"{kind}_server").new_url()

    return make


@pytest.fixture(params=DURABLE)
def url(request, new_url):
    url = new_url(request.param)
    yield url
    open_store(url).close()


@pytest.fixture(params=["memory", *DURABLE, *BORROWED])
def store(request, new_url):
    """Every store. A user's engine or client has the settings that suit a store least."""
    kind, _, borrowed = request.param.partition("-")
    target = None if kind == "memory" else new_url(kind)
    if borrowed == "engine":
        address = target.replace("postgresql:", "postgresql+psycopg2:")
        target = sqlalchemy.create_engine(address, isolation_level="AUTOCOMMIT")
        request.addfinalizer(target.dispose)
    elif borrowed == "client":
        target = redis.Redis.from_url(target, decode_responses=True, max_connections=4)
        request.addfinalizer(target.close)
    with open_store(target) as store:
        yield store


@pytest.fixture(params=["memory", *DURABLE])
def own_store(request, new_url):
    """One store of each kind, for the slower tests."""
    with open_store(None if request.param == "memory" else new_url(request.param)) as store:
        yield store
