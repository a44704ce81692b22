"""Small flows that the Pulsar tests share."""

import pytest

from flowlet import Checkpoints, Flow, Job
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.connectors.pulsar import PulsarSink, PulsarSource
from tests.helpers import Scripted
from tests.kafka.flows import finish, reading

ON_ONE_BROKER = pytest.mark.xdist_group("pulsar")
# New partitions and messages are found sooner.
WATCHFUL = {"metadata_max_age_ms": 50}
# The subscription follows the position at once, and not a minute of messages behind a ledger's end.
NO_CHUNKS = {"expect_chunks": False}


def source_of(server, topics, **options):
    return PulsarSource(server.url, topics, subscription="job", **options)


def sink_to(server, topic, **options):
    return PulsarSink(server.url, topic, admin_url=server.admin_url, **options)


async def read_all(server, topics, state=None, **options):
    job, items = reading(source_of(server, topics, bounded=True, **options), state)
    await finish(job)
    return items


def writing(sink, state, source=None, **options):
    """A job, and the source to which the test adds records."""
    flow, source = Flow("writing"), source or Scripted()
    flow.source(source).sink(sink, name="out", **options)
    return Job(flow, checkpoints=state and Checkpoints(state, interval=0.02)), source


async def write_all(sink, state, records):
    await finish(writing(sink, state, IterableSource(records))[0])


def dead_letters(flow):
    sink = ListSink()
    flow.dead_letters.sink(sink)
    return sink.items
