"""Marks for the tests that need a newer client than `make test-lowest` can install."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def needs(package, release, reason):
    """Skip a test where `package` is older than `release`. `reason` says what older ones do."""
    return pytest.mark.skipif(
        Version(version(package)) < Version(release), reason=f"{package} < {release} {reason}"
    )
