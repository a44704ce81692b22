"""One broker for all the Kafka tests."""

import os

import pytest

from flowlet.connectors.kafka import group
from tests.java import skip_unless_ci
from tests.kafka.broker import Broker, missing_tools
from tests.kafka.outsider import TIMEOUT, Outsider

EXTERNAL = os.environ.get("FLOWLET_TEST_KAFKA")


@pytest.fixture(scope="session")
def tools():
    if missing := missing_tools():
        skip_unless_ci(missing)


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
    outsider = Outsider(EXTERNAL or request.getfixturevalue("broker").address)
    outsider.await_coordinators()
    return outsider


@pytest.fixture
def patient_commits(monkeypatch):
    """A stop gives up on the group's offsets after two seconds, which a busy machine may need."""
    monkeypatch.setattr(group, "_COMMIT_SECONDS", TIMEOUT)
