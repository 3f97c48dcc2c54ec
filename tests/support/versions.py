"""Marks for the tests that need a newer client than `make test-lowest` can install."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def is_older(package, release):
    return Version(version(package)) < Version(release)


def needs(package, release, reason):
    """Skip a test where `package` is older than `release`. `reason` says what older ones do."""
    return pytest.mark.skipif(is_older(package, release), reason=f"{package} < {release} {reason}")
