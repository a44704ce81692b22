"""One broker for all the Pulsar tests."""

from contextlib import closing

import pytest

from tests.java import missing_java, skip_unless_ci
from tests.pulsar.broker import Broker
from tests.pulsar_client import need_pulsar_client

need_pulsar_client()

from flowlet.connectors.pulsar.link import Link  # noqa: E402
from flowlet.connectors.pulsar.options import Config  # noqa: E402
from tests.pulsar.outsider import Outsider  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def connectors_client_comes_first():
    """Otherwise the outsider's would have the process's log, and the first source would warn of that."""
    Link(Config("pulsar://127.0.0.1:6650", None, None)).client.shutdown()  # It never connects.


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    if missing := missing_java("Pulsar"):
        skip_unless_ci(missing)
    with Broker(tmp_path_factory.mktemp("pulsar")) as started:
        yield started


@pytest.fixture(scope="session")
def server(broker):
    with closing(Outsider(broker.url, broker.admin_url)) as outsider:
        forever = {"retentionTimeInMinutes": -1, "retentionSizeInMB": -1}
        outsider.admin("PUT", "namespaces/public/kept", {"retention_policies": forever})
        # The cursor of deduplication moves only now and then, and can keep a ledger that a test wants deleted.
        outsider.admin("PUT", "namespaces/public/trimmed", {"deduplicationEnabled": False})
        yield outsider
