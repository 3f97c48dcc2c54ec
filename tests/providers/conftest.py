import pytest

from tests.providers.helpers import Providers


@pytest.fixture(scope="session")
def running_providers():
    with Providers() as running:
        yield running


@pytest.fixture
def providers(running_providers):
    """Every provider's server and real client. Clients are slow to make, so tests share them."""
    running_providers.reset()
    return running_providers
