"""Chunks that the client drops. Their message is read whole, or the job fails by name."""

import asyncio
import random
import time

import pytest

from flowlet import Flow, Job, StepError
from flowlet.connectors.pulsar import rescue
from tests.helpers import Gated, until
from tests.kafka.flows import reading
from tests.pulsar.flows import ON_ONE_BROKER, read_all, read_until, source_of, warnings_in
from tests.pulsar.wire import WHOLE, WireProducer

pytestmark = ON_ONE_BROKER

# Once a minute the client drops the chunks that are older than a minute.
PAST_THE_CLIENTS_PATIENCE = 125


FOREVER = {"retentionTimeInMinutes": -1, "retentionSizeInMB": -1}


def producers(server, *, kept=True, deduplicated=False):
    """A topic, a producer for chunks and one for other messages.

    With deduplication, a broker that has loaded the topic between two chunks drops the last one as a duplicate.
    """
    policies = {"retention_policies": FOREVER} if kept else {}
    topic = server.topic(namespace=server.namespace(deduplicationEnabled=deduplicated, **policies))
    return topic, WireProducer(server, topic), WireProducer(server, topic)


async def test_a_wrong_clock_and_a_restart_between_the_chunks_lose_nothing(server, tmp_path):
    topic, large, small = producers(server)
    large.chunks(0)
    server.manage("PUT", topic, "unload")
    small.message(b"1")
    small.message(b"2", late_ms=120_000)
    assert await read_until(server, topic, tmp_path, b"2") == [b"1", b"2"]
    large.chunks(1, 2)
    small.message(b"3")
    assert len(await server.messages(topic)) == 4
    assert await read_until(server, topic, tmp_path, b"3") == [WHOLE, b"3"]


async def test_first_chunks_that_were_deleted_while_the_job_was_down_are_an_error(server, tmp_path, caplog):
    topic, large, small = producers(server, kept=False)
    await read_until(server, topic, tmp_path, None)
    large.chunks(0)
    server.manage("PUT", topic, "unload")
    small.message(b"1")
    await read_until(server, topic, tmp_path, b"1")
    large.chunks(1, 2)
    small.message(b"2")
    server.expire(topic)
    await until(lambda: server.ledgers(topic) == 1)
    with pytest.raises(StepError, match=rf"{topic} no longer has the first chunks .* \d+:1.*on_data_loss"):
        await read_until(server, topic, tmp_path, b"2")
    assert await read_until(server, topic, tmp_path, b"2", on_data_loss="skip") == [b"2"]
    assert sum("first chunks" in warning for warning in warnings_in(caplog)) == 1


async def test_a_reconnection_that_the_source_misses_loses_nothing(server):
    topic, large, small = producers(server)
    job, items = reading(source_of(server, topic, decode=bytes))
    async with job:
        large.chunks(0)
        block_until(lambda: server.dispatched(topic))
        server.manage("PUT", topic, "unload")
        block_until(lambda: server.dispatched(topic))
        large.chunks(1, 2)
        small.message(b"1")
        await until(lambda: b"1" in items)
    assert items == [message.data() for message in await server.messages(topic)] == [WHOLE, b"1"]


def block_until(condition):
    """The job shares the loop, so it sees nothing meanwhile."""
    while not condition():
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("chunks", "times"),
    [
        pytest.param((0, 1, 0, 1, 2), 1, id="all again"),
        pytest.param((0, 1, 1, 2), 1, id="one again"),
        pytest.param((0, 1, 0, 1, 1, 2), 1, id="all again and then one"),
        pytest.param((0, 1, 2, 1, 2), 1, id="the rest again after the whole"),
        pytest.param((0, 1, 2, 0, 1, 2, 0, 1, 2), 1, id="all again after the whole"),
        pytest.param((0, 1), 0, id="given up"),
    ],
)
async def test_a_message_whose_producer_sent_chunks_again_is_read_once(server, chunks, times, caplog):
    topic, large, small = producers(server, deduplicated=True)
    small.message(b"1")
    large.chunks(*chunks)
    large.chunks(0, 1, 2, sequence=1)
    small.message(b"2")
    assert await read_all(server, topic, decode=bytes) == [b"1", *[WHOLE] * times, WHOLE, b"2"]
    assert not warnings_in(caplog)


async def test_a_message_is_rescued_from_among_more_unfinished_ones_than_a_reader_keeps(server):
    topic, large, small = producers(server)
    large.chunks(0)
    for sequence in range(12):
        small.chunks(0, sequence=sequence)
    large.chunks(1, 1, 2)
    small.message(b"1")
    assert await read_all(server, topic, decode=bytes) == [WHOLE, b"1"]


async def test_a_dropped_message_is_read_although_none_follows_it(server):
    topic, large, _ = producers(server)
    large.chunks(0, 1, 1, 2)
    assert await asyncio.wait_for(read_all(server, topic, decode=bytes), 20) == [WHOLE]


@pytest.mark.soak
@pytest.mark.parametrize("chunks", [(0,), (0, 1)])
async def test_a_bounded_read_ends_at_a_message_that_its_producer_gave_up(server, chunks, caplog):
    topic, large, small = producers(server)
    small.message(b"1")
    large.chunks(*chunks)
    read = read_all(server, topic, decode=bytes, config={"operation_timeout_seconds": 1})
    assert await asyncio.wait_for(read, 60) == [b"1"]
    assert [warning for warning in warnings_in(caplog) if f"{topic} ends with a part of a message" in warning]


async def test_latest_after_a_message_in_chunks_reports_no_loss(server, tmp_path):
    topic, large, small = producers(server)
    large.chunks(0, 1, 2)
    await read_until(server, topic, tmp_path, None, start="latest")
    server.manage("PUT", topic, "unload")
    small.message(b"1")
    assert await read_until(server, topic, tmp_path, b"1", start="latest") == [b"1"]


async def test_latest_amid_the_chunks_of_a_message_reads_it(server, tmp_path):
    topic, large, small = producers(server)
    large.chunks(0, 1)
    await read_until(server, topic, tmp_path, None, start="latest")
    large.chunks(2)
    small.message(b"1")
    assert await read_until(server, topic, tmp_path, b"1", start="latest") == [WHOLE, b"1"]


async def test_a_topic_that_begins_amid_a_message_at_the_first_start_is_no_error(server, tmp_path, caplog):
    topic, large, small = producers(server)
    small.message(b"1")
    large.chunks(1, 2)
    small.message(b"2")
    assert await read_until(server, topic, tmp_path, b"2") == [b"1", b"2"]
    small.message(b"3")
    assert await read_until(server, topic, tmp_path, b"3") == [b"3"]
    assert [topic in warning for warning in warnings_in(caplog)] == [True]


async def test_chunks_that_are_too_far_apart_to_be_joined_are_an_error(server, monkeypatch):
    monkeypatch.setattr(rescue, "_LONGEST_SCAN_SECONDS", 0)
    topic, large, small = producers(server)
    large.chunks(0)
    small.message(b"1")
    job, _ = reading(source_of(server, topic, start="latest"))
    with pytest.raises(StepError, match=rf"{topic} has a message with a chunk at \d+:2 .* too far back"):
        async with job:
            large.chunks(1, 2)
            small.message(b"2")
            await job.wait()


async def test_repeated_chunks_that_cannot_safely_be_left_out_are_an_error(server, tmp_path):
    topic, large, small = producers(server)
    small.message(b"1")
    await read_until(server, topic, tmp_path, None, start="latest")
    large.chunks(0, 1)
    server.manage("PUT", topic, "unload")
    large.chunks(0, 1, 1, 2)
    small.message(b"2")
    with pytest.raises(StepError, match=f"{topic} has a message .* sent again"):
        await read_until(server, topic, tmp_path, b"2")


async def test_a_message_that_the_client_finds_damaged_is_an_error(server):
    topic, _, small = producers(server)
    small.message(b"1")
    small.damaged()
    small.message(b"2")
    with pytest.raises(StepError, match=rf"{topic} has a damaged message at \d+:1.*on_data_loss"):
        await read_all(server, topic, decode=bytes)
    assert await read_all(server, topic, decode=bytes, on_data_loss="skip") == [b"1", b"2"]


@pytest.mark.soak
async def test_a_producer_that_stalls_between_chunks_loses_nothing(server):
    topic, large, small = producers(server)
    # With the usual timeout the source would try a new consumer, whose patience begins anew.
    job, items = reading(source_of(server, topic, decode=bytes, config={"operation_timeout_seconds": 600}))
    async with job:
        large.chunks(0)
        await asyncio.sleep(PAST_THE_CLIENTS_PATIENCE)
        large.chunks(1)
        await until(lambda: len(server.manage("GET", topic, "stats")["subscriptions"]) > 1)  # A reader waits.
        large.chunks(2)
        small.message(b"1")
        await until(lambda: b"1" in items)
    assert items == [WHOLE, b"1"]


SENDINGS = [(0, 1, 2), (0, 1, 0, 1, 2), (0, 1, 1, 2), (0, 0, 1, 2), (0, 1, 2, 2), (0, 1, 2, 1, 2), (0,), (0, 1)]


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(10))
async def test_chunks_in_any_order_through_restarts_and_unloads_are_read_as_they_were_finished(server, tmp_path, seed):
    chance, (topic, _, small) = random.Random(seed), producers(server)
    sending, expected, items = {}, [], []
    await read_until(server, topic, tmp_path, None)
    for life in range(6):
        job, read = reading(source_of(server, topic, decode=bytes), tmp_path)
        async with job:
            for step in range(25):
                if len(sending) < 3:
                    sending[WireProducer(server, topic)] = list(chance.choice(SENDINGS)), []
                producer = chance.choice(list(sending))
                left, sent = sending[producer]
                sent.append(left.pop(0))
                producer.chunks(sent[-1])
                expected += [WHOLE] * (sent[-1] == 2 and sent.count(2) == 1)
                if not left:
                    del sending[producer]
                if chance.random() < 0.05:
                    server.manage("PUT", topic, "unload")
                if chance.random() < 0.3 or step == 24:
                    expected.append(b"%d/%d" % (life, step))
                    small.message(expected[-1], late_ms=chance.choice([0, 0, 120_000]))
                await asyncio.sleep(0)
            await until(lambda job=job, read=read, last=expected[-1]: last in read or job.status == "failed", 120)
        items += read
    assert items == expected


class Slow(Gated):
    async def write(self, records):
        self.items += records
        await asyncio.sleep(0.2 * len(records))


@pytest.mark.soak
async def test_a_job_that_takes_minutes_from_chunk_to_chunk_loses_nothing(server):
    topic, large, _ = producers(server)
    count, flow, sink = 5 * (PAST_THE_CLIENTS_PATIENCE + 10), Flow("slow"), Slow()
    large.chunks(0)
    await server.send(topic, [b"1"] * count)
    large.chunks(1, 2)
    await server.send(topic, [b"2"])
    source = source_of(server, topic, decode=bytes, bounded=True, config={"receiver_queue_size": 8})
    flow.source(source).sink(sink)
    async with Job(flow, batch_size=1, capacity=1) as job:
        await job.wait()
    assert sink.items == [*[b"1"] * count, WHOLE, b"2"]
