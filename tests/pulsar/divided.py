"""A flow that each worker of a Cluster loads. The environment says where it reads and writes."""

import os

from flowlet import Flow
from flowlet.connectors.pulsar import PulsarSink, PulsarSource


def copying():
    url, admin_url, source, target = os.environ["COPYING"].split()
    flow = Flow("copying")
    flow.source(PulsarSource(url, source, subscription="job")).sink(PulsarSink(url, target, admin_url=admin_url))
    return flow


def __getattr__(name):
    """Each load makes the flow anew."""
    if name != "flow":
        raise AttributeError(name)
    return copying()
