"""A broker that dies or falls silent under a running job."""

import asyncio

import pytest

from flowlet import EventTime
from flowlet.connectors.kafka import KafkaSource, connections
from tests.helpers import until
from tests.kafka.broker import three_brokers
from tests.kafka.flows import ON_ONE_BROKER, published, reading, writing
from tests.kafka.outsider import Outsider, unique

pytestmark = ON_ONE_BROKER


def leftovers(before):
    return [task for task in asyncio.all_tasks() - before if not task.cancelling()]


@pytest.mark.soak
async def test_a_dead_broker_makes_jobs_unhealthy_and_they_stop_in_time_or_ride_it_out(broker, kafka, tmp_path):
    riding, stopping, eager, group = await kafka.topic(), await kafka.topic(), await kafka.topic(), unique("group")
    rider, rider_source = writing(kafka.address, riding, tmp_path / "rider")
    stopper, stopper_source = writing(kafka.address, stopping, tmp_path / "stopper")
    sender, sender_source = writing(kafka.address, eager, guarantee="at_least_once")
    source = KafkaSource(kafka.address, riding, group=group)
    reader, items = reading(source, tmp_path / "reader", time=EventTime(idle_after=0.1))
    quitter, _ = reading(KafkaSource(kafka.address, riding, group=unique("group")), tmp_path / "quitter")
    before = asyncio.all_tasks()
    async with rider, stopper, sender, reader, quitter:
        rider_source.add(1)
        await until(lambda: items)
        broker.kill()
        try:
            for each in (rider_source, stopper_source, sender_source):
                each.add(2)
            await until(lambda: all(job.status == "unhealthy" for job in (rider, stopper, sender, reader, quitter)))
            assert kafka.address in rider.problems["out"] and kafka.address in reader.problems["in"]
            watermark = reader.metrics().steps["in"].watermark_ms
            await asyncio.gather(stopper.stop(timeout=0.5), quitter.stop(timeout=3600))
            assert stopper.status == quitter.status == "stopped"
            assert reader.metrics().steps["in"].watermark_ms == watermark
        finally:
            await asyncio.to_thread(broker.start)
        await until(lambda: items == [1, 2] and rider.status == reader.status == sender.status == "running", 120)
        while (await kafka.committed(group, riding))[0] < 3:
            await asyncio.sleep(0.05)
    assert leftovers(before) == []
    async with stopper:
        await until(lambda: published(stopper))
    assert [await kafka.values(topic) for topic in (riding, stopping, eager)] == [[1, 2], [2], [2]]


async def test_a_silent_broker_shows_within_seconds_and_holds_up_no_stop(broker, kafka, tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "_SILENCE_SECONDS", 0.2)
    topic, before = await kafka.topic(), asyncio.all_tasks()
    # No request times out, so only the silence itself can make the jobs unhealthy.
    config = {"request_timeout_ms": 3_600_000}
    writer, source = writing(kafka.address, topic, tmp_path / "writer", config=config)
    reader, items = reading(
        KafkaSource(kafka.address, topic, group=unique("group"), config=config), tmp_path / "reader"
    )
    async with writer, reader:
        with broker.frozen():
            source.add(1)
            await until(lambda: writer.status == reader.status == "unhealthy")
            assert "does not answer" in writer.problems["out"]
            await asyncio.gather(writer.stop(timeout=0), reader.stop(timeout=0))
    assert leftovers(before) == []
    async with writer, reader:
        await until(lambda: items, 120)
    assert await kafka.values(topic) == [1]


@pytest.mark.soak
async def test_leaders_and_coordinators_move_between_three_brokers(tools, tmp_path):
    with three_brokers(tmp_path, replicas=3) as nodes:
        kafka = Outsider(nodes[0].address)
        topics = [await kafka.topic(6, replicas=3) for _ in range(3)]
        guarantees = ["exactly_once", "exactly_once", "at_least_once"]
        writers = [
            writing(nodes[1].address, topic, tmp_path / topic, interval=2, key=lambda n: n, guarantee=guarantee)
            for topic, guarantee in zip(topics, guarantees)
        ]
        reader, items = reading(KafkaSource(nodes[2].address, topics, group="failover"), tmp_path / "reader")
        sent = 0

        async def feed():
            nonlocal sent
            while True:
                for _, source in writers:
                    source.add(*range(sent, sent + 20))
                sent += 20
                await asyncio.sleep(0.02)

        async def catch_up():
            goal = 3 * (sent + 500)
            await until(lambda: len(items) >= goal, 120)

        async with writers[0][0], writers[1][0], writers[2][0], reader:
            feeder = asyncio.create_task(feed())
            for node in nodes[1:]:
                await catch_up()
                node.kill()
                await catch_up()
                await asyncio.to_thread(node.start)
            feeder.cancel()
            await until(lambda: len(items) >= 3 * sent, 120)
        assert sorted(items) == sorted([*range(sent)] * 3)
        for topic in topics:
            assert sorted(await kafka.values(topic)) == list(range(sent))
