"""Messages that a producer sends in chunks, which the client joins out of the source's sight."""

import asyncio
import time
from contextlib import asynccontextmanager
from functools import partial
from itertools import pairwise

import pytest

from flowlet import ConnectorError, Flow, Job
from flowlet.connectors.pulsar import gaps
from flowlet.connectors.pulsar import partition as partition_module
from flowlet.connectors.pulsar import source as source_module
from flowlet.connectors.pulsar.link import Link
from flowlet.connectors.pulsar.options import Config
from flowlet.connectors.pulsar.partition import BEGINNING, Partition, Subscription
from tests.connectors.test_stored_positions import plain
from tests.helpers import Gated, until
from tests.kafka.flows import reading
from tests.pulsar.flows import ON_ONE_BROKER, source_of

pytestmark = ON_ONE_BROKER

LARGE = 11 << 20
# The client asks for more once it has room for half of this, so it can be left with a part of a message.
QUEUE = {"receiver_queue_size": 8}


class Reader:
    """Takes one message at a time from a partition, and keeps its size, its id and the position after it."""

    def __init__(self, link, partition):
        self.link, self.partition = link, partition
        self.sizes, self.ids, self.positions = [], [], []

    async def read_to(self, size):
        async with asyncio.timeout(30):
            while size not in self.sizes:
                if self.partition.suspect:
                    await self.partition.attach(self.link)
                for message in self.partition.take(1) or []:
                    self.sizes.append(len(message.data()))
                    self.ids.append(message.message_id())
                    self.positions.append(self.partition.position)
                await asyncio.sleep(0.001)


@asynccontextmanager
async def reader_of(server, topic, position=None, *, bounded=False):
    subscription = Subscription("job", [topic], from_latest=False, bounded=bounded, skip_lost=False)
    link = Link(Config(server.url, None, QUEUE), lambda problem: None, lambda: None)
    reader = Reader(link, Partition(topic, topic, subscription, position))
    try:
        await link.start(partial(reader.partition.attach, link))
        yield reader
    finally:
        await link.close()


@asynccontextmanager
async def left_with_one_chunk(server, *, has_read=True):
    """A message of size 1, which the reader may have taken. Six more wait, then one in chunks, and one of size 3."""
    topic = server.topic()
    await server.send(topic, [b"1", *[b"22"] * 6, bytes(LARGE), b"333"], chunked=True)
    async with reader_of(server, topic) as reader:
        if has_read:
            await reader.read_to(1)
        await until(lambda: server.subscription(topic)["consumers"][0]["msgOutCounter"] >= 8)
        yield reader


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


async def test_a_restart_between_the_chunks_of_a_message_does_not_lose_it(server):
    for _ in range(100):
        topic = server.topic()
        await server.send_amid_others(topic, bytes(LARGE), b"1")
        await server.send(topic, [b"22"])
        async with reader_of(server, topic) as first:
            await first.read_to(2)
        whole_at = first.sizes.index(LARGE)
        if any(after.entry_id() > before.entry_id() + 1 for before, after in pairwise(first.ids[:whole_at])):
            break
    else:
        pytest.fail("no small message came between the chunks")
    async with reader_of(server, topic, first.positions[whole_at - 1]) as second:
        await second.read_to(2)
    assert second.sizes == first.sizes[whole_at:]


@pytest.mark.parametrize("has_read", [True, False])
async def test_a_reconnection_between_the_chunks_of_a_message_does_not_lose_it(server, has_read, monkeypatch):
    monkeypatch.setattr(partition_module, "_FIRST_MESSAGE_SECONDS", 30)
    async with left_with_one_chunk(server, has_read=has_read) as reader:
        topic = reader.partition.topic
        server.manage("PUT", topic, "unload")
        await until(lambda: server.subscription(topic)["consumers"])
        await reader.read_to(3)
    assert reader.sizes == [1, *[2] * 6, LARGE, 3]


async def test_after_a_stall_a_job_reads_a_gap_with_a_new_consumer_and_reports_no_trouble(server, monkeypatch, caplog):
    monkeypatch.setattr(gaps, "_STALL_SECONDS", 0.5)
    topic, flow, sink = server.topic(), Flow("reading"), Gated()
    await server.send(topic, [*[b"1"] * 20, bytes(LARGE), b"333"], chunked=True)
    flow.source(source_of(server, topic, decode=len, config=QUEUE)).sink(sink)
    async with Job(flow, batch_size=1, capacity=1):
        await until(lambda: sink.calls)
        [stalled] = server.subscription(topic)["consumers"]
        await asyncio.sleep(1)
        sink.gate.set()
        await until(lambda: 3 in sink.items)
        assert stalled["connectedSince"] not in [
            each["connectedSince"] for each in server.subscription(topic)["consumers"]
        ]
    assert sink.items == [*[1] * 20, LARGE, 3]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


async def test_a_new_consumer_passes_over_what_was_read_while_the_job_is_held_up(server, monkeypatch):
    """Otherwise it would stall on its way back to the gap, and be replaced again and again."""
    monkeypatch.setattr(gaps, "_STALL_SECONDS", 1)
    topic, flow, sink = server.topic(), Flow("reading"), Gated()
    await server.send(topic, [*[b"1"] * 40, bytes(LARGE), b"333"], chunked=True)
    source = source_of(server, topic, decode=len, config=QUEUE)
    flow.source(source).sink(sink)
    attach, attached, held_up = Partition.attach, [], True

    async def counted(partition, link):
        await attach(partition, link)
        attached.append(partition)

    def poll(partition, *arguments):
        if held_up and len(attached) > 1:
            partition.poll_at = time.monotonic() + 0.01
            return []
        return real_poll(partition, *arguments)

    real_poll = source_module._poll
    monkeypatch.setattr(Partition, "attach", counted)
    monkeypatch.setattr(source_module, "_poll", poll)
    async with Job(flow, batch_size=1, capacity=1):
        await until(lambda: sink.calls)
        await asyncio.sleep(1.5)
        sink.gate.set()
        await until(lambda: len(attached) > 1)
        await until(lambda: any(each["msgOutCounter"] > 40 for each in server.subscription(topic)["consumers"]))
        held_up = False
        await until(lambda: 3 in sink.items)
    assert sink.items == [*[1] * 40, LARGE, 3]


async def test_a_loss_met_while_looking_ahead_ends_reading_unless_the_partition_is_finished(server, monkeypatch):
    monkeypatch.setattr(partition_module, "_FIRST_MESSAGE_SECONDS", 30)
    topic = server.topic()
    await server.send(topic, [b"1", b"22"])
    async with reader_of(server, topic) as reader:
        await reader.read_to(1)
    read, published_ms, _, _ = reader.positions[0]
    async with reader_of(server, topic, (read, published_ms - 1, read, ()), bounded=True) as finished:
        await finished.partition.look_ahead()
        assert finished.partition.readable
    async with reader_of(server, topic, (read, published_ms - 1, None, ())) as unfinished:
        with pytest.raises(ConnectorError, match="is it a new cluster"):
            await unfinished.partition.look_ahead()
        assert not unfinished.partition.readable


async def test_a_position_is_stored_as_the_format_says(server):
    topic = server.topic()
    await server.send(topic, [b"1"])
    async with reader_of(server, topic) as reader:
        await reader.read_to(1)
    read, published_ms, stop, open_gaps = plain(reader.positions[0])
    assert (read, type(published_ms), stop) == (reader.ids[0].serialize(), int, None)
    assert open_gaps == ((BEGINNING.serialize(), published_ms),)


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
    async with left_with_one_chunk(server) as reader:
        await asyncio.sleep(125)  # Once a minute the client drops the chunks that are older than a minute.
        await reader.read_to(3)
    assert reader.sizes == [1, *[2] * 6, LARGE, 3]
