"""Checkpoints that fail or are slow, restarts, connectors' problems and a failed job."""

import asyncio
import errno
import threading
from dataclasses import FrozenInstanceError, astuple
from itertools import count

import pytest

from flowlet import CheckpointError, Checkpoints, Chunk, Flow, Job, Restart, StepError
from flowlet.connectors.memory import IterableSource
from flowlet.store.lmdb_store import LmdbStore
from tests.helpers import Gated, Scripted, until

from .parts import Discard, burn, finding, hurried, recovery, skip, skipping


def simple(source=None, fn=str, sink=None):
    flow = Flow("test")
    flow.source(source or Scripted(Chunk([0], 1)), name="in").map(fn, name="parse").sink(sink or Discard(), name="out")
    return flow


async def test_checkpoints_that_fail_are_reported_with_the_reason_until_one_completes(tmp_path, monkeypatch):
    def full(store, changes):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with skipping(simple(), checkpoints=Checkpoints(tmp_path, interval=None)) as job:
        with monkeypatch.context() as patch:
            patch.setattr(LmdbStore, "_write", full)
            for _ in range(2):
                with pytest.raises(CheckpointError):
                    await job.checkpoint()
        [found] = job.diagnose()
        assert (found.step, found.problem) == ("checkpoints", "checkpoints fail")
        assert "2 attempts in a row" in found.evidence and "No space left" in found.evidence
        assert str(tmp_path) in found.advice
        await job.checkpoint()
        assert job.diagnose() == []


async def test_a_slow_disk_is_named_while_it_is_slow(tmp_path, monkeypatch):
    write, disk_is_ready = LmdbStore._write, threading.Event()
    async with skipping(simple(), checkpoints=Checkpoints(tmp_path, interval=None)) as job:
        monkeypatch.setattr(LmdbStore, "_write", lambda *arguments: disk_is_ready.wait(30) and write(*arguments))
        checkpoint = asyncio.create_task(job.checkpoint())
        await until(lambda: (record := job.metrics().checkpoints.under_way) and record.phase == "write")
        findings = await skip(job, 20)
        disk_is_ready.set()
        assert [(found.step, found.problem) for found in findings] == [("checkpoints", "checkpoints are slow")]
        await checkpoint
        assert "took 20 s. The disk took 20 s to write" in job.diagnose()[0].evidence
        await job.checkpoint()
        assert job.diagnose() == []


class SlowToPickle:
    def __reduce__(self):
        burn(0.15)
        return SlowToPickle, ()


async def test_the_step_whose_state_is_slow_to_encode_is_named(tmp_path):
    flow = Flow("test")
    keys = flow.source(Scripted(Chunk([0], 1))).key_by(lambda key: key)
    keys.stateful_map(lambda state, key: (SlowToPickle(), key), name="large").sink(Discard(), name="out")
    async with hurried(flow, checkpoints=Checkpoints(tmp_path, interval=None)) as job:
        await until(lambda: job.metrics().steps["out"].records_out)
        await job.checkpoint()
        found = await finding(job, "checkpoints are slow")
        assert found.step == "large" and "encoding" in found.evidence


@pytest.mark.parametrize(("timeout", "problem"), [(600, "checkpoints are slow"), (0.05, "checkpoints time out")])
async def test_aligned_checkpoints_blame_the_step_that_holds_their_barriers_up(tmp_path, timeout, problem):
    flow = Flow("test")
    keys = flow.source(IterableSource(count())).key_by(lambda n: n % 50)
    keys.stateful_map(lambda state, n: (1, n), name="victim").sink(Gated(), name="stuck")
    options = Checkpoints(tmp_path, interval=0.05, mode="aligned", timeout=timeout)
    async with hurried(flow, checkpoints=options, batch_size=64, capacity=128) as job:
        await finding(job, "backpressure starts here")
        found = await finding(job, problem)
        assert found.step == "stuck" and "barriers waited" in found.evidence and 'mode="unaligned"' in found.advice


def failing(times):
    calls = count()
    return lambda record: 1 / 0 if next(calls) < times else record


async def test_a_restart_loop_names_the_step_and_the_error_until_a_run_lasts(tmp_path):
    options = {"checkpoints": Checkpoints(tmp_path), "restart": Restart(10, backoff=0)}
    async with skipping(simple(fn=failing(4)), **options) as job:
        await until(lambda: job.metrics().steps["out"].records_out)
        [found] = await skip(job)
        assert (found.step, found.problem) == ("parse", "the job is in a restart loop")
        assert "4 times" in found.evidence and "same error" in found.evidence and "division by zero" in found.evidence
        assert 'on_error="dead_letter"' in found.advice
        assert await skip(job, 600) == []


@pytest.mark.parametrize(("backoff", "problems"), [(0, []), (3600, ["the job has failed and waits to restart"])])
async def test_a_single_restart_is_reported_only_while_the_job_is_down(tmp_path, backoff, problems):
    options = {"checkpoints": Checkpoints(tmp_path), "restart": Restart(10, backoff=backoff)}
    async with skipping(simple(fn=failing(1)), **options) as job:
        await until(lambda: job.metrics().restarts and (backoff or job.metrics().steps["out"].records_out))
        assert [found.problem for found in job.diagnose()] == problems


async def test_a_failed_job_says_why_in_frozen_strings_and_a_new_start_clears_that():
    job = Job(simple(IterableSource([1]), failing(1)))
    with pytest.raises(StepError):
        async with job:
            await job.wait()
    [found] = job.diagnose()
    assert (found.step, found.problem) == ("parse", "the job has failed with ZeroDivisionError")
    assert "failed on 1" in found.evidence and {type(part) for part in astuple(found)} == {str}
    with pytest.raises(FrozenInstanceError):
        found.step = "other"
    async with job:
        await job.wait()
    assert job.diagnose() == []


async def test_a_connector_s_problem_is_reported_once_and_without_its_password():
    sink = Gated()
    async with hurried(simple(IterableSource(count()), sink=sink)) as job:
        await finding(job, "backpressure starts here")
        sink.problem = "cannot reach postgresql://app:hunter2@db/shop"
        [found] = job.diagnose()
        assert found.step == "out" and "cannot reach postgresql://app:***@db/shop" in found.evidence
        sink.problem = None
        sink.gate.set()
        await recovery(job)


async def test_the_worst_finding_comes_first():
    source = IterableSource(count())
    async with hurried(simple(source, sink=Gated())) as job:
        await finding(job, "backpressure starts here")
        source.problem = "the broker is down"
        assert [found.step for found in job.diagnose()] == ["in", "out"]
