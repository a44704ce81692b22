"""Exactly once: what the marker decides after crashes, timeouts, wipes and copies."""

import asyncio
import re
import shutil

import pytest

from flowlet import Checkpoints, Flow, Job, StepError
from flowlet.connectors.kafka import KafkaSink
from flowlet.connectors.kafka.producer import Producer
from tests.helpers import Scripted, crash, until
from tests.kafka.flows import ON_ONE_BROKER, finish, published, writing
from tests.kafka.outsider import unique

pytestmark = ON_ONE_BROKER


class HeldCommit:
    """Holds the next transaction open, with all of its messages in the log."""

    def __init__(self, monkeypatch):
        self.reached, self.release = asyncio.Event(), asyncio.Event()
        end_transaction = Producer.end_transaction

        async def held(producer, *, commit):
            if commit and not self.reached.is_set():
                self.reached.set()
                await self.release.wait()
            if commit:  # A killed process would not abort.
                await end_transaction(producer, commit=True)

        monkeypatch.setattr(Producer, "end_transaction", held)


async def publish(kafka, topic, state, source, *records, **options):
    job, _ = writing(kafka.address, topic, state, source, **options)
    async with job:
        source.add(*records)
        await until(lambda: published(job) or job.status == "failed")


@pytest.mark.parametrize(("guarantee", "early"), [("exactly_once", []), ("at_least_once", [1])])
async def test_only_at_least_once_publishes_before_the_checkpoint(kafka, tmp_path, guarantee, early):
    topic, flow, source = await kafka.topic(), Flow("early"), Scripted()
    flow.source(source).sink(KafkaSink(kafka.address, topic, guarantee=guarantee), name="out")
    async with Job(flow, checkpoints=Checkpoints(tmp_path, interval=3600)) as job:
        source.add(1)
        await until(lambda: job.metrics().steps["out"].records_in)
        assert await kafka.values(topic, at_least=len(early)) == early
        await job.checkpoint()
        assert await kafka.values(topic, at_least=1) == [1]


@pytest.mark.parametrize("crashes", [True, False], ids=["down", "stalled"])
async def test_a_job_that_outlasts_the_transaction_timeout_loses_nothing(kafka, tmp_path, monkeypatch, crashes):
    topic, held = await kafka.topic(), HeldCommit(monkeypatch)
    job, source = writing(kafka.address, topic, tmp_path, config={"transaction_timeout_ms": 1000})
    async with job:
        source.add(1, 2, 3)
        await held.reached.wait()
        if crashes:
            await crash(job)
        assert await kafka.values(topic) == []  # It waits until the broker has aborted the transaction.
        held.release.set()
    async with job:
        assert await kafka.values(topic, at_least=3) == [1, 2, 3]
    assert await kafka.values(topic) == [1, 2, 3]


async def test_another_jobs_open_transaction_does_not_hold_up_a_start(kafka, tmp_path, monkeypatch):
    ours, theirs, source = await kafka.topic(), await kafka.topic(), Scripted()
    held = HeldCommit(monkeypatch)
    other, other_source = writing(kafka.address, theirs, tmp_path / "other")
    async with other:
        other_source.add("other")
        await held.reached.wait()
        await publish(kafka, ours, tmp_path / "ours", source, 1)
        await publish(kafka, ours, tmp_path / "ours", source, 2)
        assert await kafka.values(ours) == [1, 2]
        assert await kafka.values(theirs, settled=False) == []
        held.release.set()


async def test_a_stop_that_runs_out_of_time_aborts_its_transaction_and_the_next_start_publishes(
    kafka, tmp_path, monkeypatch
):
    topic, send, sent = await kafka.topic(), Producer.send, asyncio.Event()

    async def send_and_hang(producer, lanes):
        await send(producer, lanes)
        sent.set()
        await asyncio.Event().wait()

    job, source = writing(kafka.address, topic, tmp_path, config={"transaction_timeout_ms": 600_000})
    with monkeypatch.context() as patch:
        patch.setattr(Producer, "send", send_and_hang)
        async with job:
            source.add(1)
            await sent.wait()
            await job.stop(timeout=0)
    assert await kafka.values(topic) == []
    async with job:
        assert await kafka.values(topic, at_least=1) == [1]


@pytest.mark.parametrize("mishap", ["another state directory", "ahead of the job's state", "has no marker"])
async def test_a_marker_that_does_not_fit_fails_the_start_and_take_over_accepts_just_that_one(kafka, tmp_path, mishap):
    topic, state, source = await kafka.topic(), tmp_path / "state", Scripted()
    options = {"marker_topic": unique("markers")}
    await publish(kafka, topic, state, source, 1, **options)
    shutil.copytree(state, tmp_path / "older")
    await publish(kafka, topic, state, source, 2, **options)
    if mishap == "has no marker":
        await kafka.delete(options["marker_topic"])
    else:
        shutil.rmtree(state)
        if mishap == "ahead of the job's state":
            shutil.copytree(tmp_path / "older", state)
        del source.chunks[0 if mishap == "another state directory" else 1 :]

    with pytest.raises(StepError, match=mishap) as raised:
        await finish(writing(kafka.address, topic, state, source, **options)[0])
    options["take_over"] = re.search(r"take_over='(.*?)'", str(raised.value))[1]
    await publish(kafka, topic, state, source, 3, **options)
    await publish(kafka, topic, state, source, 4, **options)
    assert await kafka.values(topic) == [1, 2, 3, 4]

    with pytest.raises(StepError, match="another state directory"):
        await finish(writing(kafka.address, topic, tmp_path / "stranger", **options)[0])
    await publish(kafka, topic, tmp_path / "stranger", Scripted(), 5, **options | {"take_over": True})
    assert await kafka.values(topic) == [1, 2, 3, 4, 5]


async def test_of_two_copies_of_a_job_one_is_fenced_and_stops(kafka, tmp_path):
    topic, source = await kafka.topic(), Scripted()
    await publish(kafka, topic, tmp_path / "one", source, 0)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    sources = [source, Scripted(*source.chunks)]
    jobs = [writing(kafka.address, topic, tmp_path / name, each)[0] for name, each in zip(("one", "two"), sources)]
    async with jobs[0], jobs[1]:
        for each in sources:
            each.add(*range(1, 100))
        await until(lambda: any(job.status == "failed" for job in jobs))
        loser, winner = sorted(range(2), key=lambda index: jobs[index].status != "failed")
        with pytest.raises(StepError, match="this job is fenced"):
            await jobs[loser].wait()
        sources[winner].add(100)
        await until(lambda: published(jobs[winner]) == 100)
    assert await kafka.values(topic) == list(range(101))


async def test_a_job_can_change_its_guarantee_between_runs(kafka, tmp_path):
    topic, source = await kafka.topic(), Scripted()
    for number, guarantee in enumerate(["at_least_once", "exactly_once"] * 2):
        await publish(kafka, topic, tmp_path, source, number, guarantee=guarantee)
    assert await kafka.values(topic) == [0, 1, 2, 3]


async def test_a_copy_made_while_the_guarantee_was_at_least_once_is_refused_too(kafka, tmp_path):
    topic, source = await kafka.topic(), Scripted()
    await publish(kafka, topic, tmp_path / "one", source, 0, guarantee="at_least_once")
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    await publish(kafka, topic, tmp_path / "one", source, 1)
    source.end()
    with pytest.raises(StepError, match="ahead of the job's state"):
        await finish(writing(kafka.address, topic, tmp_path / "two", source)[0])
    assert await kafka.values(topic) == [0, 1]


async def test_a_marker_topic_that_would_let_markers_expire_is_refused(kafka, tmp_path):
    topic, markers = await kafka.topic(), await kafka.topic(cleanup_policy="compact,delete")
    with pytest.raises(StepError, match=f"'{markers}' has cleanup.policy=compact,delete"):
        await finish(writing(kafka.address, topic, tmp_path, marker_topic=markers)[0])
