"""Code that holds the event loop."""

import asyncio
import time
from itertools import count

import pytest

from flowlet import Flow, Sink, run_blocking
from flowlet.connectors.memory import IterableSource
from tests.helpers import Scripted

from .parts import Discard, burn, finding, findings_during, hurried, recovery


class BlockingSink(Sink):
    async def write(self, records):
        time.sleep(0.1)


async def blocking_coroutine(record):
    time.sleep(0.1)


@pytest.mark.parametrize(
    ("add", "advice"),
    [
        (lambda s: s.map(lambda n: time.sleep(0.1), name="culprit").map(str).sink(Discard()), "run_blocking"),
        (lambda s: s.map(lambda n: time.sleep(0.002), name="culprit").map(str).sink(Discard()), "time.sleep"),
        (lambda s: s.map(lambda n: burn(0.06), name="culprit").map(str).sink(Discard()), "process pool"),
        (lambda s: s.map_async(blocking_coroutine, concurrency=1, name="culprit").sink(Discard()), "must await"),
        (lambda s: s.sink(BlockingSink(), name="culprit"), "must await"),
    ],
    ids=["long sleeps", "short sleeps", "computing", "async function", "sink"],
)
async def test_the_step_that_blocks_the_loop_is_named(add, advice):
    flow = Flow("test")
    add(flow.source(IterableSource(count())).map(abs))
    async with hurried(flow, beat=0.1) as job:
        found = await finding(job, "blocks the event loop", alone=True)
        assert found.step == "culprit" and advice in found.advice


async def test_a_function_that_blocks_on_rare_records_is_named_until_they_stop():
    flow, source = Flow("test"), Scripted()
    flow.source(source).map(lambda seconds: seconds and time.sleep(seconds), name="culprit").sink(Discard())
    async with hurried(flow) as job:
        source.add(*[*[0] * 5000, 0.2] * 3)
        assert (await finding(job, "blocks the event loop")).step == "culprit"
        await recovery(job)


async def test_blocking_in_the_program_around_the_job_blames_no_step():
    async def handler():
        while True:
            time.sleep(0.25)
            await asyncio.sleep(0.01)

    flow = Flow("test")
    flow.source(Scripted()).map(str).sink(Discard())
    async with hurried(flow, beat=0.2) as job:
        host = asyncio.create_task(handler())
        found = await finding(job, "outside the job's steps", alone=True)
        host.cancel()
        assert found.step == ""


async def test_a_call_moved_to_run_blocking_does_not_block():
    flow = Flow("test")
    numbers = flow.source(IterableSource(count()))
    numbers.map_async(lambda n: run_blocking(time.sleep, 0.1), concurrency=2).sink(Discard())
    async with hurried(flow) as job:
        assert [found for found in await findings_during(job, 8) if "blocks" in found.problem] == []
