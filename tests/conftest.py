import gc
import os

import pytest

# Here, so that the tests of remotes share the broker and the database server.
pytest_plugins = ["tests.kafka.fixtures", "tests.sql.fixtures"]

# The tests' process holds every library, so with Python's thresholds collections take an eighth of its time.
gc.set_threshold(20_000)

# Without a login and an endpoint, an S3 client would ask the cloud's metadata address, and with the developer's own
# it would reach a real bucket. Nothing listens on this port.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[name]
os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:1", AWS_ACCESS_KEY_ID="nobody", AWS_SECRET_ACCESS_KEY="no-secret")


@pytest.fixture
def prompt_budget(monkeypatch):
    """Memory holds about the cache. State would otherwise grow between two looks by as much as the machine is fast."""
    monkeypatch.setattr("flowlet.checkpoint.budget._LEAST_OVERDRAFT_BYTES", 0)
    monkeypatch.setattr("flowlet.checkpoint.budget._BETWEEN_LOOKS_SECONDS", 0)
