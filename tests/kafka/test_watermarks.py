"""Event time over several partitions."""

import asyncio

import pytest

from flowlet import EventTime, Flow, Job
from flowlet.connectors.kafka import KafkaSource, fetcher
from flowlet.connectors.kafka.cluster import Cluster
from flowlet.connectors.memory import ListSink
from tests.helpers import Gated, Scripted, until
from tests.kafka.flows import ON_ONE_BROKER, counting, finish, reading

pytestmark = ON_ONE_BROKER

# One batch for each fetch, so that a partition can be ahead of another.
TRICKLE = {"fetch_max_bytes": 1}


async def test_nothing_is_late_when_the_first_fetch_returns_only_one_partition(kafka):
    topic, sink = await kafka.topic(3), ListSink()
    for partition in (0, 1):
        await kafka.write(topic, range(1, 1001), partition, timestamp=int)
    job = counting(KafkaSource(kafka.address, topic, bounded=True, config=TRICKLE), sink)
    await finish(job)
    assert [result.value for result in sink.items] == [198, *[200] * 9, 2]
    assert job.metrics().steps["count"].late == 0


async def test_a_partition_far_ahead_in_event_time_waits_for_the_others(kafka):
    topic, count = await kafka.topic(3), 50_000
    await kafka.write(topic, range(1, count), partition=0, timestamp=int)
    await kafka.write(topic, range(10**6, 10**6 + count), partition=1, timestamp=int)
    job, items = reading(KafkaSource(kafka.address, topic), time=EventTime())
    async with job:
        await until(lambda: len(items) == 2 * count - 1)
    # Some are read before the partition has a watermark: at most what fits in its channel.
    assert sum(item >= 10**6 for item in items[: items.index(count - 1)]) < 10_000


async def test_an_empty_partition_holds_the_watermark_only_until_it_is_idle(kafka):
    topic, sink = await kafka.topic(2), ListSink()
    await kafka.write(topic, [1, 50, 10**9], timestamp=int)
    async with counting(KafkaSource(kafka.address, topic), sink, idle_after=0.1):
        await until(lambda: sink.items)
    assert sink.items[0].value == 2


async def test_a_partition_with_a_backlog_does_not_go_idle_behind_a_blocked_sink(kafka):
    topic, sink = await kafka.topic(2), Gated()
    for partition in (0, 1):
        await kafka.write(topic, range(1, 20_001), partition, timestamp=int)
    source = KafkaSource(kafka.address, topic, bounded=True, config=TRICKLE)
    async with counting(source, sink, size=0.002, idle_after=0.05) as job:
        await until(lambda: sink.calls)
        await asyncio.sleep(0.5)
        sink.gate.set()
        await job.wait()
    assert job.metrics().steps["count"].late == 0
    assert sum(result.value for result in sink.items) == 40_000


async def test_a_preloaded_topic_is_read_to_its_end_before_other_sources_start(kafka):
    topic, flow, sink, events = await kafka.topic(2), Flow("preload"), ListSink(), Scripted()
    await kafka.transact(await kafka.transactional_producer(), topic, range(3000))
    events.add("event")
    flow.source(KafkaSource(kafka.address, topic), preload=True).union(flow.source(events)).sink(sink)
    async with Job(flow):
        await until(lambda: "event" in sink.items)
    assert sink.items == [*range(3000), "event"]


async def test_nothing_is_late_from_a_partition_that_is_added_under_the_job(kafka):
    topic, sink, producer = await kafka.topic(), ListSink(), kafka.producer(**{"linger.ms": 0})
    source = KafkaSource(kafka.address, topic, config={"metadata_max_age_ms": 3_600_000})
    async with counting(source, sink) as job:
        await kafka.write(topic, [1, 100], timestamp=int)
        await until(lambda: sink.items)
        await kafka.grow(topic, 2)
        await kafka.write(topic, [150], partition=1, timestamp=int, producer=producer)
        await kafka.write(topic, [160, 300], partition=0, timestamp=int, producer=producer)
        await kafka.write(topic, [300], partition=1, timestamp=int, producer=producer)
        await until(lambda: len(sink.items) == 2)
    assert [result.value for result in sink.items] == [1, 3]
    assert job.metrics().steps["count"].late == 0


async def test_a_partition_added_while_the_others_are_quiet_is_found_too(kafka):
    topic = await kafka.topic()
    await kafka.write(topic, [1])
    job, items = reading(KafkaSource(kafka.address, topic, config={"metadata_max_age_ms": 3_600_000}), time=EventTime())
    async with job:
        await until(lambda: items)
        await kafka.grow(topic, 2)
        await kafka.write(topic, [2], partition=1)
        await until(lambda: items == [1, 2])


@pytest.mark.parametrize("timed", [False, True])
async def test_only_live_messages_with_event_time_cost_a_listing_of_the_partitions(kafka, monkeypatch, timed):
    monkeypatch.setattr(fetcher, "_WATCH_SECONDS", 3600)
    topic, producer, listings, count = await kafka.topic(), kafka.producer(**{"linger.ms": 0}), [], Cluster.has_grown
    monkeypatch.setattr(Cluster, "has_grown", lambda *arguments: listings.append(1) or count(*arguments))
    source = KafkaSource(kafka.address, topic, config=TRICKLE | {"max_partition_fetch_bytes": 1})
    job, items = reading(source, time=EventTime() if timed else None)
    for number in range(20):
        await kafka.write(topic, [number], producer=producer)
    async with job:
        await until(lambda: len(items) == 20)
        for number in range(20, 30):
            await kafka.write(topic, [number], producer=producer)
            await until(lambda: number in items)  # noqa: B023
    assert len(listings) == (11 if timed else 1)
