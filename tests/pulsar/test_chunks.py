"""Messages that a producer sends in chunks, which the client joins out of the source's sight."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from flowlet import Flow, Job
from flowlet.connectors.pulsar import gaps
from flowlet.connectors.pulsar.ids import BEGINNING
from tests.helpers import Gated, until
from tests.kafka.flows import reading
from tests.pulsar.flows import ON_ONE_BROKER, read_until, source_of
from tests.pulsar.wire import WHOLE, WireProducer

pytestmark = ON_ONE_BROKER

LARGE = 11 << 20
# The client asks for more once it has room for half of this, so it can be left with a part of a message.
QUEUE = {"receiver_queue_size": 8}


@asynccontextmanager
async def left_with_one_chunk(server):
    """A job is stuck at small messages until the block ends. One in chunks follows them, and one of size 3."""
    topic, flow, sink = server.topic(), Flow("reading"), Gated()
    await server.send(topic, [*[b"1"] * 15, bytes(LARGE), b"333"], chunked=True)
    flow.source(source_of(server, topic, decode=len, config=QUEUE)).sink(sink)
    async with Job(flow, batch_size=1, capacity=1):
        await until(lambda: server.dispatched(topic) >= 16)
        yield topic
        sink.gate.set()
        await until(lambda: 3 in sink.items)
    assert sink.items == [*[1] * 15, LARGE, 3]


@pytest.mark.soak
async def test_a_message_in_chunks_is_read_once_and_its_chunks_are_kept_while_the_job_stands_at_it(server, tmp_path):
    topic = server.topic()
    for value in (b"1", bytes(LARGE), b"333"):
        await server.send(topic, [value], chunked=True)
        job, sizes = reading(source_of(server, topic, decode=len, config={"receiver_queue_size": 1}), tmp_path)
        async with job:
            await until(lambda sizes=sizes: sizes)
        assert sizes == [len(value)]
        assert server.subscription(topic)["msgBacklog"] >= len(value) >> 22
        server.manage("PUT", topic, "unload")


async def test_the_broker_keeps_the_first_chunks_of_a_message_through_a_restart(server, tmp_path):
    topic = server.topic(namespace="public/default")
    large, small = WireProducer(server, topic), WireProducer(server, topic)
    await read_until(server, topic, tmp_path, None)
    large.chunks(0)
    await server.send(topic, range(60))
    await read_until(server, topic, tmp_path, b"59")
    assert server.ledgers(topic) == 2
    large.chunks(1, 2)
    small.message(b"1")
    assert await read_until(server, topic, tmp_path, b"1") == [WHOLE, b"1"]


async def test_a_reconnection_between_the_chunks_of_a_message_does_not_lose_it(server):
    async with left_with_one_chunk(server) as topic:
        server.manage("PUT", topic, "unload")
        await until(lambda: server.subscription(topic)["consumers"])


async def test_the_subscription_moves_past_a_gap_once_later_messages_have_closed_it(server, tmp_path, monkeypatch):
    topic = server.topic()
    await server.send(topic, [b"1", bytes(LARGE)], chunked=True)
    job, sizes = reading(source_of(server, topic, decode=len), tmp_path)
    async with job:
        await until(lambda: len(sizes) == 2)
        monkeypatch.setattr(gaps, "_OPEN_MS", 0)
        monkeypatch.setattr(gaps, "_MERGED_MS", 0)
        await server.send(topic, [b"333"])
        await until(lambda: server.subscription(topic)["msgBacklog"] == 1 and len(sizes) == 3)


def test_gaps_stay_few_and_open_for_a_minute_of_publish_time_whatever_one_clock_says():
    before, open_gaps = BEGINNING.serialize(), gaps.Gaps()
    for published_ms in range(0, 200_001, 100):
        open_gaps.add(BEGINNING, published_ms)
        open_gaps.close_old(published_ms)
    assert open_gaps.stored == tuple((before, second * 1000) for second in range(140, 201, 10))
    open_gaps.add(BEGINNING, 10**12)
    open_gaps.close_old(300_000)
    assert open_gaps.stored == ()


@pytest.mark.soak
async def test_backpressure_that_outlasts_the_clients_patience_loses_no_message_in_chunks(server):
    async with left_with_one_chunk(server):
        await asyncio.sleep(125)  # Once a minute the client drops the chunks that are older than a minute.
