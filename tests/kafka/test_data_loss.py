"""Messages that Kafka deleted before the job read them."""

import re

import pytest

from flowlet import StepError
from flowlet.connectors.kafka import KafkaSource
from tests.helpers import Gated, until
from tests.kafka.flows import ON_ONE_BROKER, WATCHFUL, finish, read_all, reading
from tests.kafka.outsider import unique

pytestmark = ON_ONE_BROKER


async def read_up_to(last, kafka, topic, state, **options):
    job, items = reading(KafkaSource(kafka.address, topic, **options), state)
    async with job:
        await until(lambda: last in items)
    return items


async def test_a_range_lost_to_retention_fails_the_start_unless_it_is_skipped(kafka, tmp_path, caplog):
    topic = await kafka.topic()
    await kafka.write(topic, range(100))
    await read_up_to(99, kafka, topic, tmp_path)
    await kafka.write(topic, range(100, 600))
    await kafka.trim(topic, 500)
    with pytest.raises(StepError, match=r'partition 0 no longer has offsets 100 to 499.*on_data_loss="skip"'):
        await read_up_to(599, kafka, topic, tmp_path)
    assert await read_up_to(599, kafka, topic, tmp_path, on_data_loss="skip") == list(range(500, 600))
    assert "offsets 100 to 499" in caplog.text
    assert await read_all(kafka.address, topic) == list(range(500, 600))


@pytest.mark.parametrize("on_data_loss", ["fail", "skip"])
async def test_retention_that_overtakes_a_running_job_is_noticed(kafka, on_data_loss):
    topic, sink = await kafka.topic(), Gated()
    await kafka.write(topic, range(60_000))
    config = {"max_partition_fetch_bytes": 1000}
    job, items = reading(
        KafkaSource(kafka.address, topic, bounded=True, on_data_loss=on_data_loss, config=config), None, sink
    )
    async with job:
        await until(lambda: sink.calls)
        await kafka.trim(topic, 59_990)
        sink.gate.set()
        if on_data_loss == "fail":
            with pytest.raises(StepError, match=r"no longer has offsets \d+ to 59989"):
                await job.wait()
        else:
            await job.wait()
            assert items == [*range(len(items) - 10), *range(59_990, 60_000)]
            assert len(items) < 60_000


async def test_a_topic_recreated_between_runs_is_noticed_though_it_has_grown_past_the_offset(kafka, tmp_path):
    topic = await kafka.topic()
    await kafka.write(topic, ["old"])
    await read_up_to("old", kafka, topic, tmp_path)
    await kafka.delete(topic)
    await kafka.write(await kafka.topic(name=topic), ["a", "b"])
    with pytest.raises(StepError, match="deleted and created again"):
        await finish(reading(KafkaSource(kafka.address, topic), tmp_path)[0])
    assert await read_up_to("b", kafka, topic, tmp_path, on_data_loss="skip") == ["a", "b"]
    await kafka.write(topic, ["c"])
    assert await read_up_to("c", kafka, topic, tmp_path) == ["c"]


async def test_a_topic_deleted_under_a_job_makes_it_unhealthy_and_its_successor_is_read_in_full(kafka):
    topic = await kafka.topic()
    await kafka.write(topic, ["old"])
    job, items = reading(KafkaSource(kafka.address, topic, on_data_loss="skip", config=WATCHFUL))
    async with job:
        await until(lambda: items)
        await kafka.delete(topic)
        await until(lambda: f"no topic '{topic}'" in job.problems.get("in", ""))
        await kafka.write(await kafka.topic(name=topic), ["a", "b"])
        await until(lambda: "b" in items and job.status == "running")
    assert items == ["old", "a", "b"]


async def test_a_partition_that_came_and_lost_messages_while_the_job_was_down_is_noticed(kafka, tmp_path):
    topic = await kafka.topic()
    await kafka.write(topic, ["old"])
    await read_up_to("old", kafka, topic, tmp_path)
    await kafka.grow(topic, 2)
    await kafka.write(topic, range(10), partition=1)
    await kafka.trim(topic, 8, partition=1)
    with pytest.raises(StepError, match="partition 1 no longer has offsets 0 to 7"):
        await read_up_to(9, kafka, topic, tmp_path)
    assert await read_up_to(9, kafka, topic, tmp_path, on_data_loss="skip") == [8, 9]


async def test_a_bounded_read_notices_a_matching_topic_that_was_deleted_while_it_was_down(kafka, tmp_path):
    topic, sink = await kafka.topic(), Gated()
    await kafka.write(topic, range(40_000))
    job, _ = reading(KafkaSource(kafka.address, re.compile(topic), bounded=True), tmp_path, sink)
    async with job:
        await until(lambda: sink.calls)
        await job.stop(timeout=0)
    await kafka.delete(topic)
    sink.gate.set()
    with pytest.raises(StepError, match=r"was deleted with offsets from \d+ unread"):
        await finish(job)
    await finish(reading(KafkaSource(kafka.address, re.compile(topic), bounded=True, on_data_loss="skip"), tmp_path)[0])


@pytest.mark.usefixtures("patient_commits")
async def test_a_job_that_skips_goes_on_with_a_successor_that_has_fewer_partitions(kafka, tmp_path):
    topic, group = await kafka.topic(2), unique("group")
    await kafka.write(topic, ["old"], partition=1)
    source = KafkaSource(kafka.address, topic, group=group, on_data_loss="skip", config=WATCHFUL)
    job, items = reading(source, tmp_path)
    async with job:
        await until(lambda: items)
        await kafka.delete(topic)
        await until(lambda: f"no topic '{topic}'" in job.problems.get("in", ""))
        await kafka.write(await kafka.topic(name=topic), ["a", "b"])
        await until(lambda: "b" in items and job.status == "running" and source.lag == {(topic, 0): 0})
    assert items == ["old", "a", "b"]
    assert await kafka.committed(group, topic) == [2]
