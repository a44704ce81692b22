"""One broker for all the Kafka tests."""

import os

import pytest

from tests.kafka.broker import Broker, missing_tools
from tests.kafka.outsider import Outsider

EXTERNAL = os.environ.get("FLOWLET_TEST_KAFKA")


@pytest.fixture(scope="session")
def tools():
    if missing := missing_tools():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(missing)


@pytest.fixture(scope="session")
def broker(request, tmp_path_factory):
    """The tests' own broker, for those that kill it or need its secure listeners."""
    if EXTERNAL:
        pytest.skip("it needs a broker of its own: unset FLOWLET_TEST_KAFKA")
    request.getfixturevalue("tools")
    with Broker(tmp_path_factory.mktemp("kafka"), secure=True) as started:
        yield started


@pytest.fixture(scope="session")
def kafka(request):
    return Outsider(EXTERNAL or request.getfixturevalue("broker").address)
