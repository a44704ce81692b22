"""Short ways to build and drive the flows of these tests."""

import asyncio
from contextlib import asynccontextmanager

from flowlet import EventTime, Flow, Job, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.testing.clock import VirtualClock


def start(items=(), **options):
    flow = Flow("test")
    return flow, flow.source(IterableSource(items), **options)


def collect(stream, **options):
    sink = ListSink()
    stream.sink(sink, **options)
    return sink.items


async def through(items, build, time=None, **job_options):
    flow, stream = start(items, time=time)
    out = collect(build(stream))
    await flow.run(**job_options)
    return out


def own_time(**options):
    """For records that are their own timestamp."""
    return EventTime(lambda ms: ms, unit="ms", **options)


def counted(stream, size_ms=10):
    """The `(start_ms, count)` of each window, and the late records."""
    windowed = stream.window(windows.Tumbling(size_ms / 1000))
    return collect(windowed.aggregate(agg.Count()).map(lambda r: (r.start_ms, r.value))), collect(windowed.late)


class Driver:
    def __init__(self, job, clock):
        self.job = job
        self.clock = clock

    async def settle(self):
        """Until no task has wanted a turn for many rounds, which also holds under backpressure."""
        quiet = 0
        while quiet < 12:
            await asyncio.sleep(0)
            quiet = quiet + 1 if self.job._supervisor.run.execution.scheduler.quiet else 0

    async def send(self, source, *records, **fields):
        source.add(*records, **fields)
        await self.settle()

    async def advance(self, ms):
        await self.clock.advance(ms, self.settle)

    def watermark(self, step="source-1"):
        return self.job.metrics().steps[step].watermark_ms


@asynccontextmanager
async def driven(flow, now_ms=0, **options):
    job = Job(flow, **options)
    job._supervisor.environment.clock = clock = VirtualClock(now_ms)
    async with job:
        driver = Driver(job, clock)
        await driver.settle()
        yield driver
