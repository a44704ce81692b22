"""Kafka to Kafka through restarts, savepoints and checkpoints that fail."""

import asyncio
import re
from itertools import count

import pytest

from flowlet import CheckpointError, Checkpoints, Flow, Job, Restart, StepError
from flowlet.connectors.kafka import KafkaSink, KafkaSource
from flowlet.connectors.kafka.producer import Producer
from flowlet.store.lmdb_store import LmdbStore
from tests.helpers import crash, until
from tests.kafka.flows import ON_ONE_BROKER, finish, published, writing

pytestmark = ON_ONE_BROKER


def copying(kafka, origin, target, checkpoints, bounded=False, take_over=False, **options):
    flow = Flow("copying")
    stream = flow.source(KafkaSource(kafka.address, origin, bounded=bounded), name="in")
    stream.sink(KafkaSink(kafka.address, target, take_over=take_over), name="out")
    return Job(flow, checkpoints=checkpoints, **options)


@pytest.mark.parametrize("mode", ["unaligned", "aligned"])
async def test_restarts_around_a_commit_and_failed_checkpoints_lose_and_double_nothing(
    kafka, tmp_path, monkeypatch, mode
):
    origin, target = await kafka.topic(), await kafka.topic()
    end_transaction, write, commits, writes = Producer.end_transaction, LmdbStore.write, count(1), count(1)

    async def failing_commit(producer, *, commit):
        phase = next(commits) % 3 if commit else 0
        if phase != 1:
            await end_transaction(producer, commit=commit)
        if phase:
            raise RuntimeError("before the commit" if phase == 1 else "after the commit")

    async def failing_write(store, changes):
        if next(writes) % 3 == 0:
            raise CheckpointError("the disk is full")
        await write(store, changes)

    monkeypatch.setattr(Producer, "end_transaction", failing_commit)
    job = copying(kafka, origin, target, Checkpoints(tmp_path, interval=0.01, mode=mode), restart=Restart(10**6, 0))
    producer, sent = kafka.producer(), 0
    async with job:
        with monkeypatch.context() as patch:
            patch.setattr(LmdbStore, "write", failing_write)
            while job.metrics().restarts < 4:
                await kafka.write(origin, range(sent, sent := sent + 50), producer=producer)
            await kafka.messages(target, at_least=sent, settled=False)
        await crash(job)
    monkeypatch.undo()
    await finish(copying(kafka, origin, target, Checkpoints(tmp_path), bounded=True))
    assert await kafka.values(target) == list(range(sent))


@pytest.mark.parametrize("published_before", [False, True])
async def test_a_savepoint_with_unconfirmed_output_moves_a_job_exactly_once(
    kafka, tmp_path, monkeypatch, published_before
):
    origin, target, commit = await kafka.topic(), await kafka.topic(), KafkaSink.commit
    reached = asyncio.Event()

    async def unconfirmed(sink, transaction):
        if published_before:
            await commit(sink, transaction)
        reached.set()
        await asyncio.Event().wait()

    await kafka.write(origin, [1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(KafkaSink, "commit", unconfirmed)
        async with copying(kafka, origin, target, Checkpoints(tmp_path / "old", interval=0.02)) as job:
            await reached.wait()
            await job.savepoint(tmp_path / "saved")
            await crash(job)
    await kafka.write(origin, [3])
    await finish(copying(kafka, origin, target, Checkpoints(tmp_path / "new"), True, from_savepoint=tmp_path / "saved"))
    assert await kafka.values(target) == [1, 2, 3]


async def test_output_that_piles_up_goes_out_in_few_transactions_and_an_older_copy_is_refused(
    kafka, tmp_path, monkeypatch
):
    topic, commit, reachable, commits = await kafka.topic(), KafkaSink.commit, asyncio.Event(), []

    async def held(sink, transaction):
        await reachable.wait()
        commits.append(transaction.marker)
        return await commit(sink, transaction)

    monkeypatch.setattr(KafkaSink, "commit", held)
    job, source = writing(kafka.address, topic, tmp_path / "state", interval=None)
    async with job:
        for number in range(20):
            source.add(number)
            await until(lambda: job.metrics().steps["out"].records_in > number)  # noqa: B023
            await (job.savepoint(tmp_path / "copy") if number == 10 else job.checkpoint())
        reachable.set()
        await until(lambda: published(job) == 20)
    assert len(commits) == 3
    source.end()
    with pytest.raises(StepError, match="ahead of the job's state"):
        await finish(writing(kafka.address, topic, tmp_path / "copy", source)[0])
    assert await kafka.values(topic) == list(range(20))


async def test_new_output_never_joins_recovered_output_that_kafka_already_has(kafka, tmp_path, monkeypatch):
    topic, commit, reachable = await kafka.topic(), KafkaSink.commit, asyncio.Event()

    async def held(sink, transaction):
        await reachable.wait()
        return await commit(sink, transaction)

    async def store(*numbers):
        for number in numbers:
            before = job.metrics().steps["out"].records_in
            source.add(number)
            await until(lambda: job.metrics().steps["out"].records_in > before)  # noqa: B023
            await job.checkpoint()

    monkeypatch.setattr(KafkaSink, "commit", held)
    job, source = writing(kafka.address, topic, tmp_path, interval=None)
    async with job:
        await store(1, 2, 3, 4)
        reachable.set()
        await until(lambda: published(job) == 4)
        await crash(job)
    reachable.clear()
    async with job:
        await store(5, 6)
        reachable.set()
        await until(lambda: published(job) == 6)
    assert await kafka.values(topic) == [1, 2, 3, 4, 5, 6]


async def test_a_savepoint_that_the_job_has_passed_needs_take_over_and_is_not_restarted(kafka, tmp_path):
    origin, target = await kafka.topic(), await kafka.topic()
    async with copying(kafka, origin, target, Checkpoints(tmp_path / "old", interval=0.02)) as job:
        await kafka.write(origin, [1])
        await until(lambda: published(job) == 1)
        await job.savepoint(tmp_path / "saved")
        await kafka.write(origin, [2])
        await until(lambda: published(job) == 2)
    back = {"bounded": True, "from_savepoint": tmp_path / "saved", "restart": Restart(10**6, 0)}
    with pytest.raises(StepError, match="ahead of the job's state") as raised:
        await finish(copying(kafka, origin, target, Checkpoints(tmp_path / "new"), **back))
    assert await kafka.values(target) == [1, 2]
    marker = re.search(r"take_over='(.*?)'", str(raised.value))[1]
    await finish(copying(kafka, origin, target, Checkpoints(tmp_path / "new"), take_over=marker, **back))
    assert await kafka.values(target) == [1, 2, 2]


async def test_a_fenced_job_does_not_restart_to_take_over_again(kafka, tmp_path):
    origin, target = await kafka.topic(), await kafka.topic()
    options = {"take_over": True, "restart": Restart(10**6, 0)}
    async with copying(kafka, origin, target, Checkpoints(tmp_path / "one", interval=None), **options) as job:
        await job.checkpoint()
        await kafka.write(origin, [1])
        await finish(copying(kafka, origin, target, Checkpoints(tmp_path / "two"), bounded=True))
        await until(lambda: job.metrics().steps["out"].records_in)
        await job.checkpoint()
        with pytest.raises(StepError, match="this job is fenced"):
            await job.wait()
    assert await kafka.values(target) == [1]
