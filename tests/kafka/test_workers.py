"""The source and the sink, each divided among workers."""

import asyncio
import re
from contextlib import AsyncExitStack
from datetime import UTC, datetime

import pytest

from flowlet import ConnectorError
from flowlet.connectors.kafka import KafkaSink, KafkaSource
from tests.helpers import until
from tests.kafka.flows import ON_ONE_BROKER, WATCHFUL
from tests.kafka.outsider import unique
from tests.kafka.test_markers import HeldCommit
from tests.shares import Share, divided, in_worker, rescaled, take_over_from_two_workers
from tests.sql.targets import published, write_all, writing

pytestmark = ON_ONE_BROKER


def source(kafka, topics, **options):
    return KafkaSource(kafka.address, topics, **{"config": WATCHFUL, **options})


async def fill(kafka, topic, partitions, first=0):
    """Partition N gets the value `first + N`."""
    producer = kafka.producer()
    for number in range(partitions):
        await kafka.write(topic, [first + number], number, producer=producer)


@pytest.mark.usefixtures("patient_commits")
async def test_each_reads_and_commits_its_own_through_changes_of_their_number(kafka):
    topic, group = await kafka.topic(3), unique("group")
    await fill(kafka, topic, 3)
    [first] = divided(1)
    await first.read(source(kafka, topic, start="latest", bounded=True))
    await fill(kafka, topic, 3, 10)
    two = rescaled([first], 2)
    assert await two[0].read(source(kafka, topic, start="latest", group=group), 2) == [10, 12]
    assert await two[1].read(source(kafka, topic, start="latest", group=group), 1) == [11]
    assert await kafka.committed(group, topic, 3) == [2, 2, 2]
    await fill(kafka, topic, 3, 20)
    four = rescaled(two, 4)
    assert [await each.read(source(kafka, topic, bounded=True)) for each in four] == [[20], [21], [22], []]


@pytest.mark.parametrize("pattern", [False, True])
async def test_a_worker_that_had_no_partition_reads_one_that_was_added_in_full(kafka, pattern):
    topic, (_, running, down) = await kafka.topic(), divided(3)
    topics = re.compile(topic) if pattern else topic
    await down.read(source(kafka, topics, start="latest"), 0)
    # It finds the partition long before its metadata is old.
    async with running.reading(source(kafka, topics, start="latest", config={"metadata_max_age_ms": 600_000})):
        await kafka.grow(topic, 3)
        await fill(kafka, topic, 3)
        assert await down.read(source(kafka, topics, start="latest"), 1) == [2]
        await until(lambda: running.records == [1])


async def test_a_bounded_read_keeps_its_ends_though_one_worker_never_stored_any(kafka):
    topic, two = await kafka.topic(2), divided(2)
    await fill(kafka, topic, 2)
    await kafka.trim(topic, 1, partition=1)
    opened = source(kafka, topic, bounded=True)
    await opened.open(two[0])
    await opened.close()
    await kafka.grow(topic, 3)
    await fill(kafka, topic, 3, 10)
    assert [await each.read(source(kafka, topic, bounded=True)) for each in rescaled(two, 3)] == [[0], [11], []]


async def test_a_time_applies_in_each_worker_but_not_to_a_pattern_s_later_topic(kafka):
    topic, two = await kafka.topic(2), divided(2)
    options = {"topics": re.compile(f"{topic}.*"), "start": datetime.fromtimestamp(5, UTC)}
    for number, each in enumerate(two):
        await kafka.write(topic, [1000, 9000 + number], number, timestamp=int)
        assert await each.read(source(kafka, **options), 1) == [9000 + number]
    later = await kafka.topic(2, name=f"{topic}-later")
    for number in (0, 1):
        await kafka.write(later, [2000 + number], number, timestamp=int)
    assert await two[0].read(source(kafka, **options), 1) == [2000]
    assert await rescaled(two, 1)[0].read(source(kafka, **options), 1) == [2001]


async def test_only_the_owner_reports_a_loss_and_its_new_origin_survives(kafka):
    topic, [first] = await kafka.topic(2), divided(1)
    await first.read(source(kafka, topic), 0)
    await kafka.delete(topic)
    await fill(kafka, await kafka.topic(2, name=topic), 2)
    three = rescaled([first], 3)
    assert await three[2].read(source(kafka, topic), 0) == []
    with pytest.raises(ConnectorError, match="partition 1 was deleted and created again"):
        await three[1].read(source(kafka, topic), 1)
    assert [await each.read(source(kafka, topic, on_data_loss="skip"), 1) for each in three[:2]] == [[0], [1]]
    assert await rescaled(three, 1)[0].read(source(kafka, topic, bounded=True)) == []


async def test_positions_of_format_1_can_be_divided_again_and_again(kafka):
    topic = await kafka.topic(3)
    for number in range(3):
        await kafka.write(topic, range(10 * number, 10 * number + 5), number)
    old = {"origins": {f"{topic}-{number}": (2, 4, 0) for number in range(3)}, f"{topic}-1": 3}
    three = divided(3, old)
    assert await three[0].read(source(kafka, topic, bounded=True)) == [2, 3]
    two = rescaled(three, 2)
    assert [await each.read(source(kafka, topic, bounded=True)) for each in two] == [[22, 23], [13]]
    [last] = rescaled(two, 1)
    assert await last.read(source(kafka, topic, bounded=True)) == []
    assert "origins" not in last.positions


async def test_one_worker_tells_of_a_changed_start(kafka, caplog):
    topic = await kafka.topic()
    for worker in (0, 1):
        await Share(worker, 2, {"start": "latest"}).read(source(kafka, topic, bounded=True))
    assert caplog.text.count("start has changed") == 1


@pytest.mark.parametrize("chosen", [False, True])
async def test_sinks_create_the_marker_topic_together_and_do_not_fence_each_other(kafka, tmp_path, monkeypatch, chosen):
    topic, markers, held = await kafka.topic(), unique("markers"), HeldCommit(monkeypatch)
    options = {"marker_topic": markers, "config": {"transactional_id": topic} if chosen else None}

    def worker(number, source=None):
        sink = in_worker(number, KafkaSink(kafka.address, topic, **options))
        return writing(sink, tmp_path / str(number), source)

    (first, early), (second, late) = worker(0), worker(1)
    async with AsyncExitStack() as running:
        await asyncio.gather(*map(running.enter_async_context, (first, second)))
        early.add(0)
        await held.reached.wait()
        late.add(1)
        await until(lambda: published(second))
        await second.stop()
        async with worker(1, late)[0] as again:  # Its marker lies behind the open transaction.
            late.add(2)
            await until(lambda: published(again))
        held.release.set()
    assert await kafka.values(topic) == [0, 1, 2]
    names = [topic, f"{topic}#1"] if chosen else [f"flowlet/writing/out/{topic}", f"flowlet/writing/out#1/{topic}"]
    assert sorted({message.key().decode() for message in await kafka.messages(markers)}) == sorted(names)


async def test_take_over_lists_a_marker_for_each_worker(kafka, tmp_path):
    topic = await kafka.topic()

    async def write(number, state, take_over):
        sink = in_worker(number, KafkaSink(kafka.address, topic, take_over=take_over))
        await write_all(sink, [number], tmp_path / f"{state}{number}")

    await take_over_from_two_workers(write, "another state directory")
    assert await kafka.values(topic) == [0, 1, 0, 1]
