"""A log that a new leader has cut back, and that has grown past the job's offset again."""

import asyncio
import os
from contextlib import AsyncExitStack, ExitStack
from types import SimpleNamespace

import pytest

from flowlet import StepError
from flowlet.connectors.kafka import KafkaSource
from flowlet.connectors.kafka.fetcher import Fetcher
from tests.helpers import until
from tests.kafka.broker import HOST, Broker, three_brokers
from tests.kafka.flows import ON_ONE_BROKER, finish, read_all, reading
from tests.kafka.outsider import TIMEOUT, Outsider, unique
from tests.sql.server import Relay

pytestmark = [ON_ONE_BROKER, pytest.mark.usefixtures("patient_commits")]

KEPT, LOST, NEW = list(range(50)), list(range(50, 100)), list(range(1000, 1100))
CUT_BACK = r"partition 0 was cut back to offset 50, though this job is at 100.*on_data_loss=.skip."


@pytest.fixture
def fetching(monkeypatch):
    """While it is clear, no source fetches, as if cut off from the cluster."""
    allowed, fetch_from = asyncio.Event(), Fetcher._fetch_from

    async def held(fetcher, leader):
        await allowed.wait()
        await fetch_from(fetcher, leader)

    allowed.set()
    monkeypatch.setattr(Fetcher, "_fetch_from", held)
    return allowed


async def stop_before_the_end(kafka, topic, state):
    job, _ = reading(KafkaSource(kafka.address, topic, bounded=True), state)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Fetcher, "turns", lambda _: [])
        async with job:
            return job


async def check_readers(kafka, topic, whole, folder, fetching, cut_back):
    """`topic` holds KEPT and LOST, and `cut_back` takes LOST away. `whole` changes its leader, and loses nothing."""
    group = unique("group")
    ways = {
        "running": (topic, {}),
        "running and skipping": (topic, {"on_data_loss": "skip"}),
        "running on the whole log": (whole, {}),
        "stopped": (topic, {}),
        "stopped and skipping": (topic, {"on_data_loss": "skip"}),
        "stopped on the whole log": (whole, {}),
        "stopped at latest": (topic, {"start": "latest"}),
    }
    jobs, items = {}, {}
    for way, (name, options) in ways.items():
        jobs[way], items[way] = reading(KafkaSource(kafka.address, name, **options), folder / way)
    await kafka.write(whole, KEPT + LOST)
    for expected in (KEPT + LOST, []):
        assert await read_all(kafka.address, topic, group=group, start="group") == expected
    early = await stop_before_the_end(kafka, topic, folder / "bounded")

    async with AsyncExitStack() as stack:
        for way, job in jobs.items():
            await stack.enter_async_context(job)
            await until(lambda: "latest" in way or len(items[way]) == 100)  # noqa: B023
            if way.startswith("stopped"):
                await job.stop()
        fetching.clear()
        await cut_back()
        await kafka.write(topic, NEW)
        await kafka.write(whole, NEW)
        fetching.set()

        for way in ("running and skipping", "running on the whole log"):
            await until(lambda: NEW[-1] in items[way], TIMEOUT)  # noqa: B023
            assert items[way] == KEPT + LOST + NEW
        await until(lambda: jobs["running"].status == "failed" or NEW[-1] in items["running"], TIMEOUT)
        assert items["running"] == KEPT + LOST
        with pytest.raises(StepError, match=CUT_BACK):
            await jobs["running"].wait()

    for way in ("stopped and skipping", "stopped on the whole log"):
        async with jobs[way]:
            await until(lambda: NEW[-1] in items[way])  # noqa: B023
        assert items[way] == KEPT + LOST + NEW
    for way in ("running", "stopped", "stopped at latest"):
        with pytest.raises(StepError, match=CUT_BACK):
            await finish(reading(KafkaSource(kafka.address, topic, bounded=True), folder / way)[0])
    with pytest.raises(StepError, match=CUT_BACK):
        await read_all(kafka.address, topic, group=group, start="group")
    with pytest.raises(StepError, match="cut back to offset 50, though this read ends at 100"):
        await finish(early)
    # The loss has been accepted, and is not reported again.
    await finish(reading(KafkaSource(kafka.address, topic, bounded=True), folder / "stopped and skipping")[0])


@pytest.mark.timeout(300)
@pytest.mark.soak
async def test_a_broker_that_lost_the_end_of_its_log(broker, kafka, tmp_path, fetching):
    topic, whole = await kafka.topic(), await kafka.topic()
    await kafka.write(topic, KEPT)
    [segment] = (broker.directory / "data" / f"{topic}-0").glob("*.log")
    size = segment.stat().st_size
    await kafka.write(topic, LOST)

    async def cut_back():
        broker.kill()
        os.truncate(segment, size)
        await asyncio.to_thread(broker.start)

    await check_readers(kafka, topic, whole, tmp_path, fetching, cut_back)


@pytest.fixture
def three(tools, tmp_path):
    with three_brokers(tmp_path, unclean_leader_election_interval_ms=500) as nodes:
        yield nodes


async def leave_behind(kafka, follower):
    """A topic whose follower, node 3, is dead and lacks LOST."""
    topic = await kafka.topic(replicas=[2, 3], unclean_leader_election_enable="true")
    await kafka.write(topic, KEPT)
    follower.kill()
    await kafka.await_partition(topic, lambda partition: partition.isrs == [2])
    await kafka.write(topic, LOST)
    return topic


async def elect(kafka, topic, dying, rising, node):
    dying.kill()
    await asyncio.to_thread(rising.start)
    await kafka.await_partition(topic, lambda partition: partition.leader == node)


@pytest.mark.soak
async def test_an_unclean_election(three, tmp_path, fetching):
    kafka = Outsider(three[0].address)
    whole, topic = await kafka.topic(replicas=[2, 1]), await leave_behind(kafka, three[2])
    await check_readers(kafka, topic, whole, tmp_path, fetching, lambda: elect(kafka, topic, three[1], three[2], 3))


@pytest.mark.soak
async def test_two_unclean_elections_that_bring_an_older_log_back(three, tmp_path):
    kafka = Outsider(three[0].address)
    topic = await leave_behind(kafka, three[2])
    await elect(kafka, topic, three[1], three[2], 3)
    await kafka.write(topic, NEW[:20])
    job, items = reading(KafkaSource(kafka.address, topic), tmp_path / "state")
    async with job:
        await until(lambda: items == KEPT + NEW[:20])
    await elect(kafka, topic, three[2], three[1], 2)
    with pytest.raises(StepError, match="has other messages before offset 70 than this job has read"):
        await finish(reading(KafkaSource(kafka.address, topic, bounded=True), tmp_path / "state")[0])


@pytest.mark.soak
@pytest.mark.parametrize("on_data_loss", ["fail", "skip"])
async def test_a_deposed_leader_that_still_answers_is_not_taken_for_a_cut(tools, tmp_path, on_data_loss):
    with Broker(tmp_path / "1") as first:
        async with Relay(int(first.address_for("CONTROLLER").rpartition(":")[2])).running() as relay:
            controller = SimpleNamespace(address_for=lambda _: f"{HOST}:{relay.port}")
            with ExitStack() as stack:
                deposed = await asyncio.to_thread(stack.enter_context, Broker(tmp_path / "2", joins=controller, node=2))
                kafka = Outsider(first.address)
                topic = await kafka.topic(replicas=[2, 1])
                await kafka.write(topic, KEPT)
                relay.flowing.clear()
                await kafka.await_partition(topic, lambda partition: partition.leader == 1)
                for address, values in [(first.address, LOST), (deposed.address, NEW)]:
                    await kafka.write(topic, values)
                    job, items = reading(KafkaSource(address, topic, on_data_loss=on_data_loss), tmp_path / "state")
                    async with job:
                        await until(lambda: values[-1] in items)  # noqa: B023
    assert items == NEW
