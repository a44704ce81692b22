import asyncio
import gc
import signal
import sys
import threading
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
import uvloop

from flowlet import Restart, Sink, StateError, StepError
from flowlet.connectors.app import InboxClosed
from tests.embedding.parts import Service, failing_on, leaving_nothing, recovered_counts
from tests.helpers import Gated, rounds, until

LOOPS = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


def test_a_job_built_without_a_loop_runs_on_one_loop_after_another(tmp_path):
    service = Service(tmp_path / "state")
    assert not (tmp_path / "state").exists()

    async def life():
        async with leaving_nothing(tmp_path), service.job.lifespan(), service.feed.subscribe() as fed:
            await service.inbox.send("a")
            assert await anext(fed) == "a"
        return await service.counts()

    assert [run(life()) for run in (asyncio.run, uvloop.run, asyncio.run)] == [{"a": 1}, {"a": 2}, {"a": 3}]


@LOOPS
def test_a_job_changes_nothing_that_belongs_to_the_process(tmp_path, run):
    def settings():
        loop = asyncio.get_running_loop()
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        hooks = loop.get_exception_handler(), loop.get_task_factory()
        return handlers, hooks, gc.get_threshold(), gc.get_freeze_count(), gc.isenabled(), sys.getswitchinterval()

    async def main():
        service, before = Service(tmp_path), settings()
        async with service.job:
            await service.inbox.send("a")
            assert settings() == before

    run(main())


@LOOPS
def test_one_job_of_several_fails_or_is_stuck_alone(tmp_path, run):
    async def main():
        failing, stuck = Service(tmp_path / "1", failing_on("a")), Service(tmp_path / "2", sink=Gated(), capacity=4)
        healthy = Service(tmp_path / "3")
        async with leaving_nothing(tmp_path), failing.job, stuck.job, healthy.job:
            await failing.inbox.send("a", durable=False)
            with pytest.raises(StepError):
                await failing.job.wait()
            await stuck.fill()
            await healthy.inbox.send("b")
            assert [each.job.status for each in (failing, stuck, healthy)] == ["failed", "running", "running"]
            await stuck.job.stop(timeout=0)
        assert await healthy.counts() == {"b": 1}

    run(main())


def test_jobs_run_on_the_loops_of_several_threads(tmp_path):
    together, counted = threading.Barrier(2), []

    async def life(service):
        async with service.job:
            together.wait(30)
            await asyncio.gather(*(service.send("a") for _ in range(20)))
        counted.append(await service.counts())

    threads = [threading.Thread(target=asyncio.run, args=[life(Service(tmp_path / name))]) for name in "12"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counted == [{"a": 20}] * 2


async def test_two_jobs_on_one_directory_get_an_error_that_says_what_to_do(tmp_path):
    first = Service(tmp_path)
    async with first.job:
        with pytest.raises(StateError, match=r"another job in this process.*a directory of its own"):
            await Service(tmp_path).job.__aenter__()
        await first.inbox.send("a")


@pytest.fixture
async def running(tmp_path):
    """pytest-asyncio enters and leaves this in different tasks, which a task group around the yield would not bear."""
    service = Service(tmp_path, failing_on("bad"))
    async with service.job:
        yield service
    assert service.job.status in ("stopped", "failed")


async def test_a_job_runs_in_a_fixture(running):
    await running.inbox.send("a")
    assert await anext(count async for count in running.view.watch("a") if count) == 1


async def test_a_failure_in_a_fixtures_job_cancels_neither_the_test_nor_the_teardown(running):
    await running.inbox.send("bad", durable=False)
    with pytest.raises(StepError):
        await running.job.wait()
    await rounds(5)
    assert running.job.status == "failed"


async def cancel_once(host):
    host.cancel()


async def cancel_again_and_again(host):
    while not host.done():
        host.cancel()
        await asyncio.sleep(0)


async def cancel_every_task(host):
    """As asyncio.run does when its coroutine has returned."""
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()


async def cancel_the_scope(host):
    host.scope.cancel()


class Host(asyncio.Task):
    """Takes a job through a start, sends, a restart and a stop."""

    def __init__(self, directory):
        self.service = Service(directory, failing_on("b"), resource=self.resource, restart=Restart(1, backoff=0))
        self.scope, self.acknowledged, self.resources = anyio.CancelScope(), [], 0
        super().__init__(self.live())

    @asynccontextmanager
    async def resource(self):
        self.resources += 1
        try:
            yield
        finally:
            self.resources -= 1

    async def live(self):
        with self.scope:
            async with self.service.job:
                for record in "ab":
                    await self.service.inbox.send(record)
                    self.acknowledged.append(record)


@LOOPS
@pytest.mark.parametrize("cancel", [cancel_once, cancel_again_and_again, cancel_every_task, cancel_the_scope])
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.soak)])
def test_a_cancellation_at_any_point_leaves_nothing_behind(tmp_path, run, cancel, stride, caplog):
    async def cancelled_after(count, directory):
        async with leaving_nothing(directory):
            host = Host(directory)
            subscription = host.service.feed.subscribe()
            for _ in range(count):
                # A round that is spent waiting for the disk is no new point.
                await asyncio.sleep(0.001 if any(each.name == "flowlet" for each in threading.enumerate()) else 0)
            was_running = not host.done()
            await cancel(host)
            await asyncio.wait([host])
        # A job that fails while it stops is not restarted.
        with suppress(asyncio.CancelledError, InboxClosed, StepError):
            host.result()
        assert host.resources == 0
        if count:
            assert host.service.job.status in ("stopped", "failed")
            assert {record async for record in subscription} <= {"a", "b"}
        counts = await recovered_counts(directory)
        assert set(counts.values()) <= {1} and counts.keys() >= set(host.acknowledged)
        return was_running

    async def main():
        count = 0
        while await cancelled_after(count, tmp_path / f"{count}"):
            count += 1 if count < 3 else stride
        return count

    assert run(main()) > 10
    assert [record.getMessage() for record in caplog.records if record.name == "asyncio"] == []


@LOOPS
@pytest.mark.parametrize("during", ["open", "write", "close"])
def test_a_job_that_nobody_stops_ends_with_its_loop_and_does_not_restart(tmp_path, run, during):
    class Stalling(Sink):
        """Fails on its first write, and stalls once after that."""

        failed = stalled = False

        async def stall(self, call):
            if self.failed and call == during and not self.stalled:
                self.stalled = True
                await asyncio.Event().wait()

        async def open(self):
            await self.stall("open")

        async def write(self, records):
            if not self.failed:
                await acknowledged.wait()
                self.failed = True
                raise OSError("the network is down")
            await self.stall("write")

        async def close(self):
            await self.stall("close")

    sink, acknowledged = Stalling(), asyncio.Event()
    service = Service(tmp_path, sink=sink, restart=Restart(9, backoff=0))

    async def main():
        await service.job.__aenter__()
        await service.inbox.send("a")
        acknowledged.set()
        await until(lambda: sink.stalled)

    run(main())
    assert run(recovered_counts(tmp_path)) == {"a": 1}


async def test_a_cancelled_call_of_stop_leaves_the_job_stopping(tmp_path):
    sink = Gated()
    service = Service(tmp_path, sink=sink)
    async with leaving_nothing(tmp_path), service.job:
        await service.inbox.send("a")
        stop = asyncio.create_task(service.job.stop())
        await until(lambda: service.job.status == "stopping")
        stop.cancel()
        sink.gate.set()
        await service.job.wait()
    assert (service.job.status, sink.items) == ("stopped", ["a"])
