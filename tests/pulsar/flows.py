"""Small flows that the Pulsar tests share."""

import pytest

from flowlet import Checkpoints, Flow, Job
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.connectors.pulsar import PulsarSink, PulsarSource
from tests.helpers import Scripted, until
from tests.kafka.flows import finish, reading

ON_ONE_BROKER = pytest.mark.xdist_group("pulsar")
# New partitions and messages are found sooner.
WATCHFUL = {"metadata_max_age_ms": 50}
# The subscription follows the position at once, and not a minute of messages behind a ledger's end.
NO_CHUNKS = {"expect_chunks": False}


def source_of(server, topics, **options):
    return PulsarSource(server.url, topics, subscription="job", **options)


class Observed(PulsarSource):
    """It can start at given positions, and shows its own."""

    def __init__(self, server, topics, stored=(), **options):
        super().__init__(server.url, topics, subscription="job", **options)
        self._stored = dict(stored)

    async def open(self, context):
        self.positions = context.positions
        for split, position in self._stored.items():
            context.set_position(split, position)
        await super().open(context)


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


async def read_until(server, topic, state, last, **options):
    """The bytes that a job reads until it has `last`. With None it stops at once."""
    job, items = reading(source_of(server, topic, decode=bytes, **options), state)
    async with job:
        await until(lambda: last is None or last in items or job.status == "failed")
    return items


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
