"""Small flows that the Kafka tests share."""

import pytest

from flowlet import Checkpoints, EventTime, Flow, Job, agg, windows
from flowlet.connectors.kafka import KafkaSink, KafkaSource
from flowlet.connectors.memory import IterableSource, ListSink
from tests.helpers import Scripted

ON_ONE_BROKER = pytest.mark.xdist_group("kafka")
# New partitions and topics are found sooner.
WATCHFUL = {"metadata_max_age_ms": 100, "fetch_max_wait_ms": 50}


def reading(source, state=None, sink=None, **options):
    """A job, and the list that it fills."""
    flow, sink = Flow("reading"), sink or ListSink()
    flow.source(source, name="in", **options).sink(sink)
    return Job(flow, checkpoints=state and Checkpoints(state, interval=0.05)), sink.items


async def read_all(address, topics, **options):
    job, items = reading(KafkaSource(address, topics, bounded=True, **options))
    await finish(job)
    return items


def counting(source, sink, size=0.1, **time):
    flow = Flow("counting")
    timed = flow.source(source, time=EventTime(**time))
    timed.key_by(lambda _: 0).window(windows.Tumbling(size)).aggregate(agg.Count(), name="count").sink(sink)
    return Job(flow, capacity=256)


def writing(address, topic, state=None, source=None, interval=0.05, on_error="fail", **options):
    """A job, and the source to which the test adds records."""
    flow, source = Flow("writing"), source or Scripted()
    flow.source(source).sink(KafkaSink(address, topic, **options), name="out", on_error=on_error)
    return Job(flow, checkpoints=state and Checkpoints(state, interval=interval)), source


async def write_all(address, topic, records, state=None, **options):
    await finish(writing(address, topic, state, IterableSource(records), **options)[0])


async def finish(job):
    async with job:
        await job.wait()


def published(job):
    return job.metrics().steps["out"].records_out
