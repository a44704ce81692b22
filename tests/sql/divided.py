"""A flow that each worker of a Cluster loads. The environment says where it reads and writes."""

import os
from pathlib import Path

from flowlet import Flow
from flowlet.connectors.sql import PostgresSink
from tests.cluster.shop import Rationed


def storing():
    flow = Flow("storing")
    orders = flow.source(Rationed(Path(os.environ["STORING_ALLOWED"])))
    orders.sink(PostgresSink(os.environ["STORING_DSN"], "t", columns=["id"]), name="out")
    return flow


def __getattr__(name):
    """Each load makes the flow anew."""
    if name != "flow":
        raise AttributeError(name)
    return storing()
