"""Reading, resuming, and what the broker keeps meanwhile."""

import asyncio
import shutil
from datetime import timedelta

import pytest

from flowlet import Checkpoints, EventTime, Flow, Job, StepError, agg, windows
from flowlet.connectors.memory import ListSink
from flowlet.connectors.pulsar import PulsarRecord
from flowlet.connectors.pulsar.link import Link
from flowlet.connectors.pulsar.options import Config
from flowlet.connectors.pulsar.partition import Partition
from flowlet.connectors.pulsar.scan import SideLink
from flowlet.connectors.pulsar.subscription import Subscription
from tests.helpers import Gated, crash, until, until_still
from tests.kafka.flows import counting, finish, reading
from tests.pulsar.flows import NO_CHUNKS, ON_ONE_BROKER, WATCHFUL, dead_letters, read_all, source_of

pytestmark = ON_ONE_BROKER


async def read_some(server, topic, state, count, **options):
    job, items = reading(source_of(server, topic, **options), state)
    async with job:
        await until(lambda: len(items) >= count or job.status == "failed")
    return items


async def test_records_carry_key_properties_time_and_tombstones(server):
    plain, parted = server.topic(), server.topic(2)
    await server.send(plain, [{"a": 1}, None], batch=2, partition_key="é", properties={"p": "q"}, event_timestamp=5)
    await server.send(f"{parted}-partition-1", [None])
    records = await read_all(server, [plain, parted], records=True)
    first, second, third = sorted(records, key=lambda record: record.partition)
    ledger = first.message_id[0]
    assert first == PulsarRecord({"a": 1}, "é", {"p": "q"}, plain, -1, (ledger, 0, 0), 5, False)
    assert second == PulsarRecord(None, "é", {"p": "q"}, plain, -1, (ledger, 0, 1), 5, True)
    assert (third.key, third.topic, third.partition, third.tombstone) == (None, parted, 1, True)
    assert third.timestamp_ms == (await server.messages(parted))[0].publish_timestamp()


async def test_a_bounded_read_resumes_inside_a_batch_and_ends_where_it_first_would(server, tmp_path):
    topic = server.topic()
    await server.send(topic, range(100), batch=100)

    def job_into(sink):
        flow = Flow("reading")
        flow.source(source_of(server, topic, bounded=True), name="in").sink(sink)
        return Job(flow, checkpoints=Checkpoints(tmp_path), batch_size=3, capacity=6)

    first, second = Gated(), ListSink()
    async with job_into(first) as job:
        await until(lambda: first.calls)
        stopping = asyncio.create_task(job.stop())
        await until(lambda: job.status == "stopping")
        first.gate.set()
        await stopping
    await server.send(topic, [100])
    await finish(job_into(second))
    assert 0 < len(first.items) < 100
    assert first.items + second.items == list(range(100))


async def test_a_stop_before_the_first_record_loses_nothing_that_follows_latest(server, tmp_path):
    filled, empty = server.topic(), server.topic()
    await server.send(filled, ["old"] * 3, batch=2)
    assert await read_some(server, [filled, empty], tmp_path, 0, start="latest") == []
    await server.send(filled, [1])
    await server.send(empty, [2])
    assert sorted(await read_some(server, [filled, empty], tmp_path, 2, start="latest")) == [1, 2]


async def test_new_partitions_are_read_in_full_whatever_start_is(server, tmp_path):
    topic = server.topic(1)
    job, items = reading(source_of(server, topic, start="latest", config=WATCHFUL), tmp_path)
    async with job:
        server.manage("POST", topic, "partitions", 2)
        await server.send(f"{topic}-partition-1", ["while running"])
        await until(lambda: items)
    server.manage("POST", topic, "partitions", 3)
    await server.send(f"{topic}-partition-2", ["while stopped"])
    assert items + await read_some(server, topic, tmp_path, 1, start="latest") == ["while running", "while stopped"]


async def test_the_broker_keeps_what_no_checkpoint_covers_and_an_older_state_is_told_of_the_rest(server, tmp_path):
    topic, state, older = server.topic(namespace="public/trimmed"), tmp_path / "state", tmp_path / "older"
    await read_some(server, topic, state, 0)
    await server.send(topic, [0])
    await read_some(server, topic, state, 1, config=NO_CHUNKS)
    shutil.copytree(state, older)
    await server.send(topic, range(1, 120))

    flow, sink = Flow("reading"), ListSink()
    flow.source(source_of(server, topic), name="in").sink(sink)
    async with Job(flow, checkpoints=Checkpoints(state, interval=3600)) as job:
        await until(lambda: len(sink.items) == 119)
        await crash(job)
    assert server.ledgers(topic) == 3
    assert await read_some(server, topic, state, 119, config=NO_CHUNKS) == list(range(1, 120))
    await until(lambda: server.ledgers(topic) == 1)

    with pytest.raises(StepError, match=rf"{topic} no longer has the message \d+:0:-1.*on_data_loss"):
        await read_some(server, topic, older, 1)
    assert await read_some(server, topic, older, 20, on_data_loss="skip") == list(range(100, 120))


async def test_a_recreated_topic_is_an_error_unless_skipped(server, tmp_path):
    topic = server.topic()
    await server.send(topic, ["old"])
    await read_some(server, topic, tmp_path, 1)
    server.manage("DELETE", topic)
    server.manage("PUT", topic)
    with pytest.raises(StepError, match=f"{topic} no longer has the message"):
        await read_some(server, topic, tmp_path, 1)
    await server.send(topic, ["new"])
    assert await read_some(server, topic, tmp_path, 1, on_data_loss="skip") == ["new"]


async def test_what_the_broker_delivers_again_after_a_reconnection_is_read_once(server):
    topic = server.topic()
    await server.send(topic, range(10), batch=4)
    job, items = reading(source_of(server, topic, config=NO_CHUNKS))
    async with job:
        await until(lambda: len(items) == 10)
        server.manage("PUT", topic, "unload")
        await server.send(topic, range(10, 20), batch=4)
        await until(lambda: len(items) >= 20)
        # A stop can come while the source is connecting anew, and would then acknowledge nothing.
        await until(lambda: server.subscription(topic)["msgBacklog"] == 1)
    assert items == list(range(20))


async def test_without_checkpoints_the_end_of_a_job_acknowledges_what_it_read(server):
    topic = server.topic()
    await server.send(topic, range(10), batch=4)
    assert await read_all(server, topic, config=NO_CHUNKS) == list(range(10))
    await until(lambda: server.subscription(topic)["msgBacklog"] == 1)


async def test_a_position_that_becomes_durable_while_the_source_connects_is_acknowledged(server, monkeypatch):
    topic = server.topic()
    await server.send(topic, range(10), batch=4)
    subscription = Subscription("job", [topic], from_latest=False, bounded=False, skip_lost=False, expect_chunks=False)
    side = SideLink(Config(server.url, None, None))
    partition, read = Partition(topic, topic, subscription, None, side), []
    link = Link(side.config, forget=partition.forget_consumer)
    call = link.call

    async def commit_after_the_seek(action, *args):
        if action.startswith("leave the subscription"):
            partition.release(partition.position)
        return await call(action, *args)

    try:
        await link.start(lambda: partition.attach(link))
        await until(lambda: read.extend(partition.take(10) or []) or len(read) == 10)
        await link.close()
        monkeypatch.setattr(link, "call", commit_after_the_seek)
        await link.start(lambda: partition.attach(link))
        await until(lambda: server.subscription(topic)["msgBacklog"] == 1)
    finally:
        await link.close()
        await side.close()


async def test_an_undecodable_message_is_named_and_follows_on_error(server):
    topic = server.topic()
    await server.send(topic, [1, b"{", 3], batch=3)
    with pytest.raises(StepError, match=rf"the message \d+:0:1 of {topic} cannot be decoded: JSONDecodeError"):
        await read_all(server, topic)
    flow, sink = Flow("reading"), ListSink()
    flow.source(source_of(server, topic, bounded=True), on_error="dead_letter").sink(sink)
    failures = dead_letters(flow)
    await flow.run()
    assert (sink.items, [failure.record for failure in failures]) == ([1, 3], [b"{"])


async def test_backpressure_leaves_the_messages_with_the_broker(server):
    topic, flow, sink = server.topic(), Flow("reading"), Gated()
    await server.send(topic, range(2000), batch=10)
    flow.source(source_of(server, topic, bounded=True, config={"receiver_queue_size": 50})).sink(sink)
    async with Job(flow, batch_size=10, capacity=20) as job:
        await until(lambda: sink.calls)
        assert await until_still(lambda: server.subscription(topic)["msgOutCounter"]) < 1000
        sink.gate.set()
        await job.wait()
    assert sink.items == list(range(2000))


async def test_an_empty_partition_goes_idle_and_one_with_a_backlog_does_not(server):
    topic, flow, sink = server.topic(3), Flow("counting"), ListSink()
    for partition in (0, 1):
        await server.send(f"{topic}-partition-{partition}", range(201), batch=5)
    # The broker is asked for one batch at a time, which leaves longer silences than idle_after.
    source = source_of(server, topic, config={"receiver_queue_size": 1})
    seconds = flow.source(source, time=EventTime(lambda second: second, unit="s", idle_after=timedelta(milliseconds=1)))
    seconds.window(windows.Tumbling(10)).aggregate(agg.Count()).map("value").sink(sink)
    async with Job(flow):
        await until(lambda: len(sink.items) >= 20)
    assert sink.items[:20] == [20] * 20


async def test_preload_reads_to_the_present_end(server):
    rules, events, flow, sink = server.topic(), server.topic(), Flow("preloading"), ListSink()
    await server.send(rules, ["rule"] * 30, batch=4)
    await server.send(events, ["event"])
    preloaded = flow.source(source_of(server, rules, config={"receiver_queue_size": 1}), preload=True)
    preloaded.union(flow.source(source_of(server, events))).sink(sink)
    async with Job(flow):
        await until(lambda: len(sink.items) == 31)
    assert sink.items[-1] == "event"


async def test_nothing_is_late_from_a_partition_that_is_added_under_the_job(server):
    topic, sink = server.topic(1), ListSink()
    first, added = f"{topic}-partition-0", f"{topic}-partition-1"
    source = source_of(server, topic, config={"metadata_max_age_ms": 3_600_000})
    async with counting(source, sink, fn=int, unit="ms") as job:
        await server.send(first, [1, 100])
        await until(lambda: sink.items)
        server.manage("POST", topic, "partitions", 2)
        for partition, times in [(added, [150]), (first, [160, 300]), (added, [300])]:
            await server.send(partition, times)
        await until(lambda: len(sink.items) == 2)
    assert [result.value for result in sink.items] == [1, 3]
    assert job.metrics().steps["count"].late == 0


async def test_a_new_message_has_only_the_topics_with_partitions_listed_again(server, monkeypatch):
    plain, parted, listed, partitions = server.topic(), server.topic(1), [], Link.partitions
    monkeypatch.setattr(Link, "partitions", lambda link, topic: listed.append(topic) or partitions(link, topic))
    source = source_of(server, [plain, parted], config={"metadata_max_age_ms": 3_600_000})
    job, items = reading(source, time=EventTime())
    async with job:
        listed.clear()
        await server.send(plain, [1])
        await until(lambda: items)
    assert set(listed) == {parted}


async def test_a_changed_start_is_logged_once_and_the_job_goes_on_from_its_positions(server, tmp_path, caplog):
    topic = server.topic()
    for number, start in enumerate(["earliest", "latest", "latest"]):
        await server.send(topic, [number])
        assert await read_some(server, topic, tmp_path, 1, start=start) == [number]
    [line] = [line for line in caplog.messages if "--rewind-to" in line]
    assert "PulsarSource's start has changed from earliest to latest" in line


async def test_collect_leaves_the_subscriptions_as_they_were(server, tmp_path):
    topic = server.topic()
    await server.send(topic, range(5))
    source = source_of(server, topic, config=NO_CHUNKS)
    job, items = reading(source, tmp_path)
    async with job:
        await until(lambda: len(items) == 5)
    await server.send(topic, range(5, 10))
    before = server.manage("GET", topic, "internalStats")["cursors"]["job"]["markDeletePosition"]
    assert await Flow("look").source(source).collect(8) == list(range(8))
    cursors = server.manage("GET", topic, "internalStats")["cursors"]
    assert {name: each["markDeletePosition"] for name, each in cursors.items() if "job" in name} == {"job": before}
    async with job:
        await until(lambda: len(items) == 10)
        assert server.subscription(topic)["consumers"]
