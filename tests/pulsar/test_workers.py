"""The source and the sink, each divided among workers."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from flowlet import Checkpoints
from flowlet.cluster import Cluster
from tests.helpers import crash, until
from tests.kafka.flows import published
from tests.pulsar.flows import NO_CHUNKS, ON_ONE_BROKER, WATCHFUL, sink_to, source_of, write_all, writing
from tests.shares import divided, in_worker, rescaled, take_over_from_two_workers

pytestmark = ON_ONE_BROKER


def source(server, topic, **options):
    return source_of(server, topic, config=WATCHFUL | NO_CHUNKS, **options)


async def fill(server, topic, partitions, first=0):
    """Partition N gets the value `first + N`."""
    await asyncio.gather(*(server.send(f"{topic}-partition-{each}", [first + each]) for each in range(partitions)))


async def test_each_reads_its_own_on_one_subscription_through_changes_of_their_number(server):
    topic, [first] = server.topic(3), divided(1)
    await fill(server, topic, 3)
    await first.read(source(server, topic, start="latest"), 0)
    await fill(server, topic, 3, 10)
    even, odd = rescaled([first], 2)
    async with even.reading(source(server, topic, start="latest")), odd.reading(source(server, topic, start="latest")):
        await until(lambda: (sorted(even.records), odd.records) == ([10, 12], [11]))
    await until(lambda: all(server.subscription(split)["msgBacklog"] == 1 for split in first.splits))
    await fill(server, topic, 3, 20)
    four = rescaled([even, odd], 4)
    assert [await each.read(source(server, topic, bounded=True)) for each in four] == [[20], [21], [22], []]


async def test_a_worker_that_had_no_partition_reads_one_that_was_added_in_full(server):
    topic, (_, running, down) = server.topic(1), divided(3)
    await down.read(source(server, topic, start="latest"), 0)
    async with running.reading(source(server, topic, start="latest")):
        server.manage("POST", topic, "partitions", 3)
        await fill(server, topic, 3)
        assert await down.read(source(server, topic, start="latest"), 1) == [2]
        await until(lambda: running.records == [1])


@pytest.mark.parametrize("stored", [0, 1], ids=["with the note", "without"])
async def test_a_bounded_read_leaves_nothing_out_though_one_worker_never_stored_its_ends(server, stored):
    topic, two = server.topic(2), divided(2)
    await fill(server, topic, 2)
    assert await two[stored].read(source(server, topic, bounded=True)) == [stored]
    await server.send(f"{topic}-partition-{stored}", ["beyond the end"])
    assert await rescaled(two, 1)[0].read(source(server, topic, bounded=True)) == [1 - stored]


async def test_a_partition_that_was_added_to_positions_of_format_1_is_read_in_full(server):
    topic, [first] = server.topic(1), divided(1)
    await first.read(source(server, topic, start="latest"), 0)
    del first.positions["topics"], first.positions["start"]
    server.manage("POST", topic, "partitions", 2)
    await fill(server, topic, 2)
    assert [await each.read(source(server, topic, start="latest"), 1) for each in rescaled([first], 2)] == [[0], [1]]


@pytest.mark.parametrize("chosen", [None, "mine"])
async def test_each_sink_numbers_its_batches_under_a_name_of_its_own(server, tmp_path, chosen):
    topic, config = server.topic(), chosen and {"producer_name": chosen}
    workers = [writing(in_worker(each, sink_to(server, topic, config=config)), tmp_path / str(each)) for each in (0, 1)]
    async with AsyncExitStack() as running:
        for number, (job, records) in enumerate(workers):
            await running.enter_async_context(job)
            records.add(number)
            await until(lambda job=job: published(job))
        names = {each["producerName"] for each in server.manage("GET", topic, "stats")["publishers"]}
    name = chosen or "flowlet/writing/out"
    assert (await server.values(topic), names) == ([0, 1], {name, f"{name}#1"})


async def test_take_over_lists_the_ids_of_each_worker(server, tmp_path):
    topic = server.topic()

    async def write(number, state, take_over):
        sink = in_worker(number, sink_to(server, topic, take_over=take_over, config={"batching_max_messages": 1}))
        await write_all(sink, tmp_path / f"{state}{number}", [number] * (number + 1))

    await take_over_from_two_workers(write, "was the state wiped")
    assert await server.values(topic) == [0, 1, 1] * 2


@pytest.mark.soak
async def test_a_cluster_copies_each_message_once_across_a_crash_and_a_change_of_size(server, tmp_path, monkeypatch):
    topic, target = server.topic(4), server.topic()
    monkeypatch.setenv("COPYING", f"{server.url} {server.admin_url} {topic} {target}")

    def stats():
        return server.manage("GET", target, "stats")

    for turn, (workers, end) in enumerate([(2, crash), (1, Cluster.stop)]):
        await fill(server, topic, 4, 4 * turn)
        checkpoints = Checkpoints(tmp_path, interval=0.02)
        async with Cluster("tests.pulsar.divided:flow", workers, checkpoints=checkpoints) as job:
            await until(lambda turn=turn: stats()["msgInCounter"] >= 4 * turn + 4)
            assert len(stats()["publishers"]) == workers
            await end(job)
    assert sorted(await server.values(target)) == list(range(8))
