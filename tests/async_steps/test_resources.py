"""When a resource is entered and left."""

import asyncio
from contextlib import asynccontextmanager, nullcontext

import pytest

from flowlet import Checkpoints, Flow, FlowError, Job, JobError, Restart, StepError
from flowlet.connectors.memory import IterableSource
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
