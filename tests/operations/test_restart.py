import asyncio

import pytest

from flowlet import Checkpoints, FlowError, Job, MarkerError, Restart, StepError
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.job.restart import Restarts
from tests.checkpoints.parts import Marked, count_per_key, finish, numbered, piped
from tests.helpers import Scripted, until


def restarting(directory, flow, attempts=3, backoff=0):
    checkpoints = Checkpoints(directory, interval=0.002)
    return Job(flow, checkpoints=checkpoints, restart=Restart(attempts, backoff=backoff), batch_size=10, capacity=20)


def failing_at(calls):
    made = iter(range(10**9))

    def count(seen, key):
        if next(made) in calls:
            raise OSError("the network is down")
        return count_per_key(seen, key)

    return count


async def test_a_job_that_restarts_gives_exact_output(tmp_path):
    keys, sink = [number % 5 for number in range(3000)], Marked()
    job = await finish(restarting(tmp_path, numbered(IterableSource(keys), sink, failing_at({5, 1500, 2900}))))
    assert sink.items == [(number % 5, number // 5 + 1) for number in range(3000)]
    assert (job.status, job.metrics().restarts) == ("finished", 3)


async def test_the_failure_after_the_last_attempt_fails_the_job(tmp_path):
    job = restarting(tmp_path, numbered(IterableSource([1]), ListSink(), failing_at(range(100))), attempts=2)
    with pytest.raises(StepError, match="network is down"):
        await finish(job)
    assert (job.status, job.metrics().restarts) == ("failed", 2)


async def test_a_failure_to_start_is_raised_but_a_failure_to_reopen_is_tried_again(tmp_path):
    class Flaky(ListSink):
        opens = 0

        async def open(self):
            self.opens += 1
            if self.opens in (1, 3):
                raise OSError("refused")

    sink = Flaky()
    job = restarting(tmp_path, numbered(IterableSource([7]), sink, failing_at({0})))
    with pytest.raises(StepError, match="refused"):
        await finish(job)
    await finish(job)
    assert (sink.items, sink.opens) == ([(7, 1)], 4)


async def test_a_stop_ends_the_pause_before_a_restart(tmp_path):
    async with restarting(tmp_path, numbered(IterableSource([1]), ListSink(), failing_at({0})), backoff=3600) as job:
        await until(lambda: job.status == "restarting")
        await job.stop()
    assert job.status == "stopped"


async def test_checkpoints_and_savepoints_asked_for_during_a_restart_wait_for_it(tmp_path):
    source = Scripted()
    async with restarting(tmp_path / "state", numbered(source, ListSink(), failing_at({0})), backoff=0.05) as job:
        source.add("a")
        await until(lambda: job.metrics().restarts)
        info, _ = await asyncio.gather(job.checkpoint(), job.savepoint(tmp_path / "saved"))
        assert (job.status, info.id > 0, (tmp_path / "saved" / "state.mdb").exists()) == ("running", True, True)


def test_pauses_double_and_a_long_run_starts_them_afresh():
    restarts, error = Restarts(Restart(3, backoff=1, reset_after=60)), StepError("step", OSError())
    assert [restarts.pause_after(error, seconds) for seconds in (0, 59, 1, 60, 0, 0, 0)] == [1, 2, 4, 1, 2, 4, None]


def test_a_marker_that_does_not_fit_is_not_tried_again():
    assert Restarts(Restart(3)).pause_after(StepError("sink", MarkerError("ahead")), 0) is None


def test_restart_needs_checkpoints():
    with pytest.raises(FlowError, match="restart needs"):
        Job(piped(Scripted(), ListSink()), restart=Restart(1))
