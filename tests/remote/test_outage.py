"""While the remote is away nothing is published or confirmed, and afterwards the job goes on by itself."""

import asyncio
import os
from itertools import count

import pytest
from obstore.store import MemoryStore

from flowlet import CheckpointError, Checkpoints, Flow, Job, JobStatus, Restart
from flowlet.connectors.memory import IterableSource
from flowlet.delivery import outbox
from flowlet.job import run
from flowlet.remote import bucket, store
from tests.checkpoints.parts import Marked, piped
from tests.helpers import until, until_still

from .parts import Service, away, served


async def test_a_server_that_does_not_answer_makes_the_job_unhealthy_until_it_does(tmp_path, s3, minio, monkeypatch):
    async with Service(tmp_path / "a", s3) as service:
        with monkeypatch.context() as patch, minio.frozen():
            patch.setattr(bucket, "_PATIENCE_SECONDS", 0.05)
            sending = asyncio.create_task(service.send((1, "one")))
            await until(lambda: service.job.metrics().checkpoints.failed >= 3)
            assert service.job.status is JobStatus.UNHEALTHY
            assert service.job.problems == {"checkpoints": f"cannot write to {s3}: it does not answer"}
            assert not sending.done() and service.target.items == []
        # The server now carries out the writes that were given up.
        await sending
        await until(lambda: service.job.status is JobStatus.RUNNING)
        await service.crash()
    assert (await served(tmp_path / "b", s3, target=service.target)).final == {1: "one"}
    assert service.target.items == [(1, "one")]


async def test_waiting_output_becomes_backpressure(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(outbox, "LIMIT_BYTES", 50_000)
    target = Marked()
    job = Job(piped(IterableSource(count()), target), checkpoints=Checkpoints(tmp_path / "a", remote=folder))
    async with job:
        with away(tmp_path):
            await until(lambda: job.metrics().checkpoints.failed >= 2)
            published = len(target.items)
            read = await until_still(lambda: job.metrics().steps["source-1"].records_out)
            await until(lambda: job.metrics().checkpoints.failed >= 4)
            assert (job.metrics().steps["source-1"].records_out, len(target.items)) == (read, published)
        await until(lambda: len(target.items) > read)
    assert target.items == list(range(len(target.items)))


async def test_state_goes_on_leaving_memory_until_the_backlog_is_full(tmp_path, folder, monkeypatch, prompt_budget):
    backlog, cache, value = 3 << 20, 1 << 19, 10_000
    monkeypatch.setattr(store, "_MOST_BACKLOG_BYTES", backlog)

    def growing(directory, records):
        flow = Flow("test")
        keyed = flow.source(IterableSource(range(records))).key_by(lambda number: number)
        keyed.stateful_map(lambda _, number: (os.urandom(value), None), name="grow").for_each(lambda _: None)
        return Job(flow, checkpoints=Checkpoints(directory, remote=folder, cache_bytes=cache), batch_size=10)

    async with growing(tmp_path / "a", 2000) as job:
        with away(tmp_path):
            await until(lambda: job.metrics().checkpoints.remote.backlog_bytes >= backlog)
            await until(lambda: job.metrics().checkpoints.failed >= 5)
            assert await until_still(lambda: job.metrics().steps["grow"].records_in) * value < 2 * backlog
        await job.wait()
    assert job.metrics().steps["grow"].records_in == 2000


async def test_a_job_whose_input_has_ended_waits_for_the_remote(tmp_path, folder):
    async with Service(tmp_path / "a", folder) as service:
        with away(tmp_path):
            await service.inbox.send((1, "one"), durable=False)
            await service.inbox.close()
            await until(lambda: service.job.metrics().checkpoints.failed >= 2)
            assert service.target.items == []
        await service.job.wait()
    assert service.job.status is JobStatus.FINISHED and service.target.items == [(1, "one")]


async def test_a_stop_that_is_out_of_time_fails_and_loses_nothing_that_was_confirmed(tmp_path, folder):
    async with Service(tmp_path / "a", folder) as service:
        await service.send((1, "one"))
        with away(tmp_path), pytest.raises(CheckpointError, match="cannot write to file://"):
            await service.job.stop(timeout=0.05)
    assert (await served(tmp_path / "b", folder, target=service.target)).final == {1: "one"}


async def test_a_restart_publishes_nothing_that_only_the_directory_has(tmp_path, folder):
    async with Service(tmp_path / "a", folder, job={"restart": Restart(1, backoff=0)}) as service:
        job = service.job
        with away(tmp_path):
            sending = asyncio.create_task(service.send((1, "one")))
            await until(lambda: job.metrics().checkpoints.failed >= 2)
            await service.inbox.send(None, durable=False)  # It has no key.
            await until(lambda: job.status is JobStatus.RESTARTING)
            await asyncio.sleep(0.1)
            assert job.status is JobStatus.RESTARTING and not sending.done() and service.target.items == []
        await sending
        await until(lambda: job.status is JobStatus.RUNNING)
    assert service.target.items == [(1, "one")]


async def test_a_stop_does_not_wait_for_a_server_that_does_not_answer(tmp_path, s3, minio, monkeypatch):
    monkeypatch.setattr(run, "_UPLOAD_GRACE_SECONDS", 0.01)
    monkeypatch.setattr(bucket, "_PATIENCE_SECONDS", 1000)
    async with Service(tmp_path / "a", s3) as service:
        with minio.frozen(), pytest.raises(CheckpointError, match="the stop timed out"):
            await service.job.stop(timeout=0.01)


async def test_nothing_is_confirmed_once_the_log_is_found_deleted(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(store, "_BETWEEN_LOOKS_SECONDS", 0.005)
    async with Service(tmp_path / "a", folder) as service:
        (tmp_path / "remote" / "log").rename(tmp_path / "log")
        await until(lambda: service.job._supervisor.run.execution.store._remote._claim_is_gone)
        sending = asyncio.create_task(service.send((1, "one")))
        await until(lambda: "is gone" in service.job.problems.get("checkpoints", ""))
        assert not sending.done()
        (tmp_path / "log").rename(tmp_path / "remote" / "log")
        await sending


async def test_requests_that_share_a_slow_line_get_time_for_each_other(monkeypatch):
    monkeypatch.setattr(bucket, "_PATIENCE_SECONDS", 0.05)
    shared, large = bucket.Bucket(MemoryStore(), "line"), 1 << 30
    sizes = (0, large, 0)
    assert await asyncio.gather(*(shared._ask("read", asyncio.sleep(0.1, size), size) for size in sizes)) == list(sizes)
