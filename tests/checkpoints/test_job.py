"""Starting, stopping, failing and being cancelled."""

import asyncio
import threading
from contextlib import asynccontextmanager

import anyio
import pytest

from flowlet import FlowletError, Job, JobError, StateError, StepError
from flowlet.connectors.memory import IterableSource, ListSink
from tests.checkpoints.parts import Marked, at_rest, count_per_key, counted, finish, job_in, numbered, piped
from tests.helpers import Gated, Scripted, crash, least_when_full, until


@pytest.fixture(autouse=True)
async def nothing_is_left_behind():
    yield
    assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("flowlet")]
    assert not [thread for thread in threading.enumerate() if thread.name == "flowlet"]


class Tracked(Scripted):
    def __init__(self, on_open=None):
        super().__init__()
        self.calls = []
        self.on_open = on_open

    async def open(self, context):
        self.calls.append("open")
        if self.on_open is not None:
            await self.on_open()

    async def close(self):
        await asyncio.sleep(0)
        self.calls.append("close")


def test_a_job_is_built_without_a_loop_or_a_file_and_runs_on_any_loop(tmp_path):
    async def serve():
        async with job.lifespan(app=None):
            await job.wait()

    sink = ListSink()
    job = job_in(tmp_path / "state", piped(IterableSource([1, 2]), sink))
    assert job.status == "created" and not (tmp_path / "state").exists()
    for _ in range(2):
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(serve())
    assert (job.status, sink.items) == ("finished", [1, 2])


@pytest.mark.parametrize("mode", ["unaligned", "aligned", "at_least_once"])
async def test_a_stop_commits_and_leaves_windows_open_and_a_drain_fires_them(tmp_path, mode):
    source, sink = Scripted(), Marked()
    source.add(("a", 1), ("a", 11))
    async with job_in(tmp_path, counted(source, sink), mode=mode) as job:
        await at_rest(job)
    assert (job.status, sink.items) == ("stopped", [("a", 0, 1)])
    source.add(("a", 12))
    async with job:
        await at_rest(job)
        await job.stop(drain=True)
    assert (job.status, sink.items[1:]) == ("finished", [("a", 10, 2)])
    source.add(("a", 30))
    assert (await finish(job)).status == "finished" and len(sink.items) == 2


async def test_a_stop_empties_the_channels(tmp_path):
    sink = Gated()
    async with job_in(tmp_path, piped(IterableSource(range(10**9)), sink)) as job:
        await at_rest(job)
        asyncio.get_running_loop().call_soon(sink.gate.set)
        await job.stop(timeout=100)
    assert job._supervisor.observer.checkpoints.last.in_flight_records == 0
    assert len(sink.items) >= least_when_full(20, 10) and sink.items == list(range(len(sink.items)))


@pytest.mark.parametrize("drain", [False, True])
@pytest.mark.parametrize("mode", ["unaligned", "aligned"])
async def test_a_stop_that_times_out_on_a_stuck_sink_loses_nothing(tmp_path, mode, drain, caplog):
    source, sink = Scripted(), Gated()
    source.add(*range(100))
    async with job_in(tmp_path, piped(source, sink), mode=mode, interval=0.01) as job:
        await at_rest(job)
        await job.stop(drain, timeout=0.01)
    assert job.status == "stopped" and "the checkpoint keeps them" in caplog.text
    sink.gate.set()
    source.end()
    await finish(job)
    assert sink.items == list(range(100))


async def test_a_second_stop_brings_the_deadline_forward_and_the_next_start_publishes(tmp_path):
    sink = Marked()
    sink.before.clear()
    async with job_in(tmp_path, piped(IterableSource([1]), sink)) as job:
        await until(lambda: job._supervisor.observer.checkpoints.completed)
        await asyncio.gather(job.stop(timeout=1000), job.stop(timeout=0))
    assert job.status == "stopped"
    sink.before.set()
    assert (await finish(job)).status == "finished" and sink.items == [1]


async def test_a_stop_while_starting_closes_what_was_opening(tmp_path):
    source = Tracked(asyncio.Event().wait)
    job = job_in(tmp_path, piped(source, ListSink()))
    running = asyncio.create_task(finish(job))
    await until(lambda: source.calls)
    assert job.status == "starting"
    await job.stop()
    await running
    assert (job.status, source.calls) == ("stopped", ["open", "close"])


@pytest.mark.parametrize("how", ["asyncio", "asyncio twice", "anyio"])
async def test_cancellation_at_any_point_releases_everything_and_loses_nothing(tmp_path, how):
    async def host(scope):
        with scope:
            await finish(job)

    source, sink = Tracked(), Marked()
    job = job_in(tmp_path, numbered(source, sink, parallelism=2), interval=0.001)
    for rounds in range(40):
        source.add(*range(10))
        scope = anyio.CancelScope()
        task = asyncio.create_task(host(scope))
        for _ in range(rounds):
            await asyncio.sleep(0)
        scope.cancel() if how == "anyio" else task.cancel()
        while how == "asyncio twice" and not task.done():
            await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.exception() is None
        assert job.status in ("created", "stopped")
        assert source.calls.count("open") == source.calls.count("close")
    source.end()
    await finish(job)
    assert sorted(sink.items) == [(key, nth + 1) for key in range(10) for nth in range(40)]


async def test_a_cancelled_job_lets_its_resources_close(tmp_path):
    @asynccontextmanager
    async def pool():
        try:
            yield
        finally:
            await asyncio.sleep(0.001)
            closed.append(True)

    closed, flow = [], piped(Scripted(), ListSink())
    flow._graph.resources.append(pool)
    async with job_in(tmp_path, flow) as job:
        await crash(job)
    assert closed


@pytest.mark.parametrize("error", [ConnectionError, asyncio.CancelledError])
async def test_a_source_that_fails_to_open_fails_the_start_and_frees_the_directory(tmp_path, error):
    async def refuse():
        raise error

    source = Tracked(refuse)
    job = job_in(tmp_path, piped(source, ListSink()))
    with pytest.raises(StepError, match=f"'source-1'.*{error.__name__}"):
        await job.__aenter__()
    assert (job.status, source.calls) == ("failed", ["open", "close"])
    source.on_open = None
    async with job:
        assert job.status == "running"


class Abort(BaseException):
    pass


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError, Abort])
async def test_a_failing_job_never_cancels_its_host_or_stores_half_a_batch(tmp_path, error, caplog):
    def count(seen, key):
        if key == 50 and not failed:
            failed.append(key)
            source.context.request_checkpoint()
            raise error
        return count_per_key(seen, key)

    source, sink, failed, survived = Scripted(), Marked(), [], False
    source.add(*range(100))
    source.end()
    with pytest.raises(StepError, match=error.__name__) as raised:
        async with job_in(tmp_path, numbered(source, sink, count)) as job:
            await until(lambda: job.status not in ("running", "starting"))
            survived = True
    assert survived and job.status == "failed" and isinstance(raised.value.__cause__, error)
    assert error.__name__ in caplog.text
    await finish(job)
    assert sink.items == [(key, 1) for key in range(100)]


async def test_a_failure_that_wait_has_raised_is_not_raised_again(tmp_path):
    async with job_in(tmp_path, numbered(IterableSource([1]), ListSink(), lambda *_: 1 / 0)) as job:
        with pytest.raises(StepError):
            await job.wait()
        with pytest.raises(JobError, match="failed"):
            await job.checkpoint()


async def test_a_job_whose_task_is_cancelled_from_outside_says_so(tmp_path):
    async with job_in(tmp_path, piped(Scripted(), ListSink())) as job:
        job._supervisor.task.cancel()
        with pytest.raises(FlowletError, match="cancelled"):
            await job.wait()


async def test_a_checkpoint_asked_of_a_job_that_is_finishing_is_its_last(tmp_path):
    class SlowToClose(Gated):
        closing = False

        async def write(self, records):
            pass

        async def close(self):
            self.closing = True
            await self.gate.wait()

    sink = SlowToClose()
    async with job_in(tmp_path, piped(IterableSource([1]), sink)) as job:
        await until(lambda: sink.closing)
        asyncio.get_running_loop().call_soon(sink.gate.set)
        assert (await job.checkpoint()).id == 1


async def test_calls_that_do_not_fit_the_status_are_refused(tmp_path):
    job = job_in(tmp_path, piped(Scripted(), ListSink()))
    for call in (job.wait, job.checkpoint):
        with pytest.raises(JobError):
            await call()
    async with job:
        with pytest.raises(JobError, match="already running"):
            await job.__aenter__()
        with pytest.raises(StateError, match="another job in this process"):
            await finish(job_in(tmp_path, piped(Scripted(), ListSink())))
    async with Job(piped(Scripted(), ListSink())) as job:
        with pytest.raises(JobError, match="has no checkpoints"):
            await job.checkpoint()
