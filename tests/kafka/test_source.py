"""What a source reads, and from where."""

import asyncio
import re
from datetime import UTC, datetime, timedelta, timezone

import msgspec
import pytest

from flowlet import Flow, StepError
from flowlet.connectors.kafka import KafkaRecord, KafkaSource, fetcher
from flowlet.connectors.kafka.partition_data import PartitionData
from flowlet.connectors.memory import ListSink
from tests.helpers import Gated, crash, until, until_still
from tests.kafka.by_hand import RawName, write_batch
from tests.kafka.flows import ON_ONE_BROKER, WATCHFUL, finish, read_all, reading
from tests.kafka.outsider import unique

pytestmark = ON_ONE_BROKER


class Order(msgspec.Struct):
    id: int


async def test_several_topics_are_read_in_full_and_each_partition_in_order(kafka):
    first, second = await kafka.topic(3), await kafka.topic()
    await kafka.write(first, range(5000), partition=0)
    await kafka.write(first, range(5000, 7000), partition=2)
    await kafka.write(second, range(7000, 7010))
    items = await read_all(kafka.address, [first, second], config={"max_partition_fetch_bytes": 2000})
    assert sorted(items) == list(range(7010))
    assert [item for item in items if item < 5000] == list(range(5000))


async def test_records_carry_key_headers_place_and_timestamp(kafka):
    topic = await kafka.topic(2)
    headers = [("trace", b"1"), ("trace", None)]
    await kafka.write(topic, [{"id": 7}], 1, key=lambda _: b"k", timestamp=lambda _: 1234, headers=headers)
    records = await read_all(kafka.address, topic, records=True, decode=msgspec.json.Decoder(Order).decode)
    assert records == [KafkaRecord(Order(7), b"k", headers, topic, 1, 0, 1234, False)]


async def test_a_tombstone_differs_from_empty_bytes_and_json_null(kafka):
    topic = await kafka.topic()
    await kafka.write(topic, [None, b"null", b""])
    assert await read_all(kafka.address, topic, decode=bytes) == [None, b"null", b""]
    job, records = reading(KafkaSource(kafka.address, topic, bounded=True, records=True), on_error="skip")
    await finish(job)
    assert [(record.value, record.tombstone) for record in records] == [(None, True), (None, False)]


async def test_every_compression_is_read(kafka):
    topic, codecs = await kafka.topic(), ["gzip", "snappy", "lz4", "zstd"]
    for codec in codecs:
        await kafka.write(topic, [codec * 20] * 100, producer=kafka.producer(**{"compression.type": codec}))
    assert await read_all(kafka.address, topic) == [codec * 20 for codec in codecs for _ in range(100)]


async def test_only_committed_messages_are_read_and_a_commit_marker_ends_a_bounded_read(kafka):
    topic, producer = await kafka.topic(), await kafka.transactional_producer()
    for values, commit in [([0], False), ([1, 2], True), ([3, 4], False), ([5], False), ([6], True)]:
        await kafka.transact(producer, topic, values, commit)
    assert await read_all(kafka.address, topic) == [1, 2, 6]
    assert await read_all(kafka.address, topic, config={"max_partition_fetch_bytes": 1}) == [1, 2, 6]

    producer.begin_transaction()
    await kafka.write(topic, [7], producer=producer)
    assert await read_all(kafka.address, topic) == [1, 2, 6]
    assert await read_all(kafka.address, topic, config={"isolation_level": "read_uncommitted"}) == list(range(8))


async def test_gaps_and_emptied_markers_after_compaction_do_not_stall(kafka, monkeypatch):
    eager = {"segment_ms": 1, "min_cleanable_dirty_ratio": 0, "delete_retention_ms": 0}
    topic, name = await kafka.topic(cleanup_policy="compact", **eager), unique("outsider")
    producer = await kafka.transactional_producer(name)
    await kafka.transact(producer, topic, ["a"], key=str)
    producer.begin_transaction()
    await kafka.write(topic, ["gone"], key=str, producer=producer)
    # Kafka empties the abort marker of a fenced producer, but keeps its batch for the sake of the epoch.
    await kafka.transactional_producer(name)
    await kafka.write(topic, ["b", "c", "a", "b", "d"], key=str)
    emptied, visible_batches = [], PartitionData._visible

    def watched(fetched, batches, check_crcs):
        yield from visible_batches(fetched, batches, check_crcs)
        emptied.extend(batch for batch in fetched.batches if batch.is_control_batch and not list(batch))

    monkeypatch.setattr(PartitionData, "_visible", watched)
    records = []
    while not emptied or records[0].offset < 5:
        await kafka.write(topic, ["last"], key=str)  # It closes a segment, which starts another cleaning.
        await asyncio.sleep(0.1)
        records = await read_all(kafka.address, topic, records=True)
    assert [(record.offset, record.value) for record in records[:4]] == [(5, "c"), (6, "a"), (7, "b"), (8, "d")]


async def test_a_start_at_a_time_begins_inside_a_batch_and_at_the_end_of_an_older_partition(kafka):
    topic = await kafka.topic(2)
    await kafka.write(topic, [1000, 2000, 3000, 4000], timestamp=int)
    await kafka.write(topic, [1500], partition=1, timestamp=int)
    assert await read_all(kafka.address, topic, start=datetime.fromtimestamp(3, UTC)) == [3000, 4000]


@pytest.mark.usefixtures("patient_commits")
async def test_a_start_at_the_group_falls_back_to_earliest_and_gives_way_to_a_checkpoint(kafka, tmp_path):
    topic, group = await kafka.topic(2), unique("group")
    await kafka.write(topic, range(5))
    await kafka.write(topic, [10], partition=1)
    await kafka.commit(group, topic, 3)
    job, items = reading(KafkaSource(kafka.address, topic, group=group, start="group"), tmp_path)
    async with job:
        await until(lambda: len(items) == 3)
    assert await kafka.committed(group, topic, 2) == [5, 1]

    await kafka.commit(group, topic, 0)
    await kafka.write(topic, [5])
    async with job:
        await until(lambda: 5 in items)
    assert sorted(items) == [3, 4, 5, 10]


@pytest.mark.usefixtures("patient_commits")
async def test_without_checkpoints_the_group_gets_what_has_been_read(kafka):
    topic, group = await kafka.topic(), unique("group")
    for values in ([1, 2], [3]):
        await kafka.write(topic, values)
        assert await read_all(kafka.address, topic, group=group, start="group") == values


async def test_a_group_with_other_members_costs_only_a_warning(kafka, tmp_path, caplog):
    topic, group = await kafka.topic(), unique("group")
    await kafka.write(topic, [1])
    member = kafka.consumer(group)
    member.subscribe([topic])
    while not member.assignment():
        await asyncio.to_thread(member.poll, 0.05)
    job, items = reading(KafkaSource(kafka.address, topic, group=group), tmp_path)
    async with job:
        await until(lambda: items and "while it has other members" in caplog.text)
    member.close()
    assert job.status == "stopped"


@pytest.mark.parametrize("ending", ["stop at once", "stop", "crash"])
async def test_a_start_at_latest_is_kept_for_a_partition_that_got_nothing(kafka, tmp_path, ending):
    topic = await kafka.topic(2)
    await kafka.write(topic, ["old"], partition=1)
    job, items = reading(KafkaSource(kafka.address, topic, start="latest"), tmp_path)
    async with job:
        if ending != "stop at once":
            await until(lambda: job.metrics().checkpoints.completed)
        if ending == "crash":
            await crash(job)
    await kafka.write(topic, ["new"], partition=1)
    async with job:
        await until(lambda: items, timeout=20)
    assert items == ["new"]


async def test_a_bounded_read_keeps_its_end_over_a_restart(kafka, tmp_path):
    topic, sink = await kafka.topic(), Gated()
    await kafka.write(topic, range(40_000))
    source = KafkaSource(kafka.address, topic, bounded=True)
    job, items = reading(source, tmp_path, sink)
    async with job:
        await until(lambda: sink.calls)
        await job.stop(timeout=0)
    assert source.lag[topic, 0] > 0
    await kafka.grow(topic, 2)
    await kafka.write(topic, ["later"], partition=0)
    await kafka.write(topic, ["later"], partition=1)
    sink.gate.set()
    await finish(job)
    assert items == list(range(40_000))


async def test_a_new_partition_is_read_from_its_beginning_whether_the_job_ran_or_not(kafka, tmp_path):
    topic = await kafka.topic()
    source = KafkaSource(kafka.address, topic, start="latest", config={"metadata_max_age_ms": 400})
    job, items = reading(source, tmp_path)
    async with job:
        await kafka.grow(topic, 2)
        await kafka.write(topic, range(10), partition=1)
        await until(lambda: len(items) == 10)
    await kafka.grow(topic, 3)
    await kafka.write(topic, range(10, 20), partition=2)
    async with job:
        await until(lambda: len(items) == 20)
    assert items == list(range(20))


async def test_a_pattern_follows_topics_as_they_come_and_go(kafka):
    prefix = unique("day")
    source = KafkaSource(kafka.address, re.compile(rf"{prefix}-\d"), start="latest", config=WATCHFUL)
    job, items = reading(source)
    async with job:
        for suffix in ("1", "1-other", "2"):
            await kafka.write(await kafka.topic(name=f"{prefix}-{suffix}"), [suffix])
        await until(lambda: len(items) == 2)
        await kafka.delete(f"{prefix}-1")
        await until(lambda: source.lag == {(f"{prefix}-2", 0): 0} and job.status == "running")
    assert sorted(items) == ["1", "2"]


async def test_a_patterns_first_topic_is_read_in_full_though_it_came_while_the_job_was_stopped(kafka, tmp_path):
    topic = unique("first")
    job, items = reading(KafkaSource(kafka.address, re.compile(topic), start="latest"), tmp_path)
    async with job:
        pass
    await kafka.write(await kafka.topic(name=topic), [1, 2])
    async with job:
        await until(lambda: len(items) == 2)
    assert items == [1, 2]


async def test_a_batch_larger_than_its_share_is_read_beside_a_topic_that_always_has_news(kafka, monkeypatch):
    prefix, producer = unique("pair"), kafka.producer(**{"linger.ms": 0})
    busy, large = await kafka.topic(2, name=f"{prefix}-a"), await kafka.topic(name=f"{prefix}-b")
    await kafka.write(large, [b"x" * 5000])
    fetch = fetcher.fetch

    async def after_a_write(*arguments):
        await kafka.write(busy, [b"y"], partition=1, producer=producer)
        return await fetch(*arguments)

    monkeypatch.setattr(fetcher, "fetch", after_a_write)
    job, items = reading(
        KafkaSource(kafka.address, [busy, large], decode=len, config={"max_partition_fetch_bytes": 999})
    )
    async with job:
        await until(lambda: len(items) >= 5)
    assert 5000 in items[:5]


async def test_backpressure_stops_fetching_while_lag_stays_true(kafka):
    topic, sink = await kafka.topic(2), Gated()
    await kafka.write(topic, [b"x" * 200] * 60_000)
    source = KafkaSource(kafka.address, topic, decode=len)
    job, items = reading(source, sink=sink)
    async with job:
        await until(lambda: sink.calls and not job._supervisor.run.execution.readers["in"].task.credit())
        await kafka.write(topic, [b"y"] * 3, partition=1)
        await until(lambda: source.lag[topic, 1] == 3)
        fetched = await until_still(lambda: source._assignment.partitions[topic, 0].fetch_offset)
        assert fetched < 35_000
        assert source.lag[topic, 0] >= 60_000 - fetched
        sink.gate.set()
        await until(lambda: len(items) == 60_003)
        assert source.lag == {(topic, 0): 0, (topic, 1): 0}


async def test_an_undecodable_message_fails_the_job_by_its_place(kafka):
    topic = await kafka.topic()
    await kafka.write(topic, [1, b"\xff{", 3])
    with pytest.raises(StepError, match=f"topic '{topic}', partition 0, offset 1 cannot be decoded") as raised:
        await read_all(kafka.address, topic)
    assert raised.value.record == b"\xff{"


async def test_undecodable_messages_keep_their_bytes_as_dead_letters_and_each_is_decoded_once(kafka):
    topic, calls = await kafka.topic(), []
    await kafka.write(topic, [b"x", 1, None, b"", b"\xff", 2])
    flow, good, dead = Flow("dead"), ListSink(), ListSink()
    source = KafkaSource(kafka.address, topic, bounded=True, decode=lambda data: calls.append(data) or int(data))
    flow.source(source, on_error="dead_letter").sink(good)
    flow.dead_letters.sink(dead)
    await flow.run()
    assert good.items == [1, None, 2]
    assert calls == [b"x", b"1", b"", b"\xff", b"2"]
    offsets = [re.search(r"offset (\d+)", failure.error.message)[1] for failure in dead.items]
    assert list(zip(offsets, (failure.record for failure in dead.items))) == [("0", b"x"), ("3", b""), ("4", b"\xff")]


@pytest.mark.parametrize("codec", [None, "gzip", "snappy", "lz4", "zstd"])
async def test_a_header_whose_name_is_not_utf8_follows_on_error_and_spares_its_batch(kafka, codec):
    topic, bad, good = await kafka.topic(), [("é", None), (RawName("é"), b"v")], [("é", b"\xff"), ("", b"")]
    values = [b'"%d%b"' % (n, b"x" * 100) if n != 3 else None for n in range(6)]
    messages = [(1000 - n, b"k" * n or None, values[n], bad if n in (1, 4) else good) for n in range(6)]
    await kafka.write(topic, [0])
    await write_batch(kafka.address, topic, messages, codec)
    await kafka.transact(await kafka.transactional_producer(), topic, ["aborted"], commit=False)
    await kafka.write(topic, [7])
    with pytest.raises(StepError, match=r"offset 2 cannot be decoded.*a header's name is not UTF-8: \\xe9"):
        await read_all(kafka.address, topic)

    flow, kept, dead = Flow("headers"), ListSink(), ListSink()
    source = KafkaSource(kafka.address, topic, bounded=True, decode=bytes, records=True)
    flow.source(source, on_error="dead_letter").sink(kept)
    flow.dead_letters.map("record").sink(dead)
    await flow.run()
    assert [record.offset for record in kept.items] == [0, 1, 3, 4, 6, 9]
    seen = [(each.timestamp_ms, each.key, each.value, each.headers) for each in kept.items[1:-1] + dead.items]
    escaped = [("é", None), ("\\xe9", b"v")]
    assert seen == [messages[n] for n in (0, 2, 3, 5)] + [(*messages[n][:3], escaped) for n in (1, 4)]


async def test_a_changed_start_is_logged_once_and_the_job_goes_on_from_its_positions(kafka, tmp_path, caplog):
    topic, moment = await kafka.topic(), datetime(2024, 1, 1, tzinfo=UTC)
    same_moment = moment.astimezone(timezone(timedelta(hours=2)))
    for number, start in enumerate(["earliest", "earliest", "latest", "latest", moment, same_moment]):
        await kafka.write(topic, [number])
        job, items = reading(KafkaSource(kafka.address, topic, start=start), tmp_path)
        async with job:
            await until(lambda: items)  # noqa: B023
        assert items == [number]
    lines = [line for line in caplog.messages if "--rewind-to" in line]
    assert [re.search("from (.*) to (.*?),", line).groups() for line in lines] == [
        ("earliest", "latest"),
        ("latest", "2024-01-01T00:00:00+00:00"),
    ]


@pytest.mark.usefixtures("patient_commits")
async def test_collect_commits_nothing_to_the_group(kafka):
    topic, group = await kafka.topic(), unique("group")
    await kafka.write(topic, range(10))
    await kafka.commit(group, topic, 3)
    for bounded, limit, expected in [(True, None, range(3, 10)), (False, 2, (3, 4))]:
        stream = Flow("look").source(KafkaSource(kafka.address, topic, group=group, start="group", bounded=bounded))
        assert await stream.collect(limit) == list(expected)
        assert await kafka.committed(group, topic) == [3]
