"""When a resource is entered and left."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from itertools import count

import anyio
import pytest

from flowlet import Checkpoints, Flow, FlowError, Job, JobError, Restart, StepError
from flowlet.connectors.memory import IterableSource
from tests.checkpoints.parts import finish
from tests.helpers import crash, until


def using(factory, fn):
    """`fn` gets the resource's value."""
    flow = Flow("test")
    resource = flow.resource(factory)

    async def visit(_):
        await fn(resource.value)

    flow.source(IterableSource([1])).for_each(visit)
    return flow, resource


def logged(events):
    @asynccontextmanager
    async def pool():
        events.append("enter")
        try:
            yield events
        finally:
            await asyncio.sleep(0)
            events.append("leave")

    return pool


async def hang(events):
    events.append("call")
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0)
        events.append("call ended")


async def fail(_):
    raise ValueError("the step's own fault")


@pytest.mark.parametrize("end", [crash, lambda job: job.stop(timeout=0)], ids=["cancelled", "stopped"])
async def test_a_resource_outlasts_the_last_call_and_has_no_value_outside_its_job(end):
    events = []
    flow, resource = using(logged(events), hang)
    async with Job(flow) as job:
        await until(lambda: "call" in events)
        await end(job)
    assert events == ["enter", "call", "call ended", "leave"]
    with pytest.raises(JobError, match="open only while its job runs"):
        _ = resource.value


async def test_a_restart_gets_a_new_resource(tmp_path):
    async def fail_once(events):
        if events == ["enter"]:
            raise ConnectionError

    events = []
    await using(logged(events), fail_once)[0].run(checkpoints=Checkpoints(tmp_path), restart=Restart(1, backoff=0))
    assert events == ["enter", "leave", "enter", "leave"]


async def test_a_resource_that_cannot_be_entered_fails_the_start_and_the_earlier_ones_are_left():
    @asynccontextmanager
    async def database():
        raise ConnectionError("refused")
        yield

    events = []
    flow, _ = using(logged(events), hang)
    flow.resource(database)
    with pytest.raises(JobError, match=r"database> could not be entered: ConnectionError: refused") as failure:
        await Job(flow).__aenter__()
    assert (events, type(failure.value.__cause__)) == (["enter", "leave"], ConnectionError)


async def test_a_resource_that_fails_to_close_is_reported_but_does_not_hide_a_steps_failure():
    @asynccontextmanager
    async def pool():
        yield 0
        raise OSError("cannot close")

    with pytest.raises(JobError, match="cannot close"):
        await using(pool, asyncio.sleep)[0].run()
    with pytest.raises(StepError, match="the step's own fault"):
        await using(pool, fail)[0].run()


async def test_a_resource_serves_one_job_at_a_time():
    events = []
    flow, resource = using(logged(events), hang)
    async with Job(flow) as job:
        with pytest.raises(JobError, match="in use by another job"):
            await flow.run()
        assert resource.value is events
        await crash(job)


async def test_a_wrong_factory_is_told_the_right_form():
    with pytest.raises(FlowError, match=r"write flow.resource\(lambda"):
        Flow("test").resource(nullcontext())
    with pytest.raises(FlowError, match="made a coroutine, not an async context manager"):
        await using(lambda: asyncio.sleep(0), hang)[0].run()


def restarting(directory, factory, fn):
    return Job(using(factory, fn)[0], checkpoints=Checkpoints(directory), restart=Restart(3, backoff=0))


async def test_a_resource_that_cannot_be_entered_again_is_tried_as_often_as_the_restart_allows(tmp_path):
    lives = count(1)

    @asynccontextmanager
    async def database():
        if (life := next(lives)) == 2:
            raise ConnectionError("still down")
        yield life

    async def query(life):
        if life == 1:
            raise ConnectionError("down")

    job = await finish(restarting(tmp_path, database, query))
    assert (job.status, job.metrics().restarts) == ("finished", 2)


@pytest.mark.parametrize("group", [asyncio.TaskGroup, anyio.create_task_group])
async def test_a_resource_whose_own_task_fails_is_restarted(tmp_path, group):
    lives, called = count(1), asyncio.Event()

    async def heartbeat():
        await called.wait()
        raise ConnectionError("down")

    @asynccontextmanager
    async def database():
        async with group() as tasks:
            if (life := next(lives)) == 1:
                tasks.create_task(heartbeat()) if group is asyncio.TaskGroup else tasks.start_soon(heartbeat)
            yield life

    async def query(life):
        if life == 1:
            called.set()
            await hang([])

    job = await finish(restarting(tmp_path, database, query))
    assert (job.status, job.metrics().restarts) == ("finished", 1)


async def test_a_resource_that_awaits_a_task_it_has_cancelled_is_not_taken_for_a_cancelled_job(tmp_path):
    @asynccontextmanager
    async def database():
        heartbeat = asyncio.create_task(hang([]))
        yield
        heartbeat.cancel()
        await heartbeat

    with pytest.raises(JobError, match="a resource awaited something that was cancelled"):
        await using(database, lambda _: asyncio.sleep(0))[0].run()
    job = restarting(tmp_path, database, fail)
    with pytest.raises(StepError, match="the step's own fault"):
        await finish(job)
    assert job.metrics().restarts == 3


@pytest.mark.parametrize("step_fails", [False, True])
def test_a_job_ends_with_its_loop_although_a_resource_turns_the_cancellation_into_an_error(tmp_path, step_fails):
    lives, events = count(1), []

    @asynccontextmanager
    async def database():
        life = next(lives)
        try:
            yield life
            if life == 1:
                await hang(events)
        except asyncio.CancelledError:
            raise ConnectionError("interrupted") from None

    async def query(life):
        if life == 1:
            await (fail if step_fails else hang)(events)

    job = restarting(tmp_path, database, query)

    async def main():
        await job.__aenter__()
        await until(lambda: events)

    asyncio.run(main())
    assert (job.status, job.metrics().restarts) == ("failed", 0)
