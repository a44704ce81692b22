"""Jobs whose diagnosis takes no real seconds: they are sampled often, or their clock skips ahead."""

import asyncio
import time
from contextlib import asynccontextmanager

from flowlet import Job, Sink
from flowlet.core.clock import Clock
from tests.helpers import until

BEAT = 0.05


class Discard(Sink):
    def __init__(self, seconds_per_write=0):
        self.seconds_per_write = seconds_per_write

    async def write(self, records):
        if self.seconds_per_write:
            await asyncio.sleep(self.seconds_per_write)


def burn(seconds):
    """By CPU time, so that the cost is the same on a loaded machine."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@asynccontextmanager
async def running(job):
    async with job:
        try:
            yield job
        finally:
            await job._supervisor.abort_and_join()


def hurried(flow, beat=BEAT, **options):
    job = Job(flow, **options)
    job._supervisor.observer.sample_seconds = beat
    return running(job)


async def look(job):
    """The diagnosis after the next sample. Asking more often would take the loop from the job on a loaded machine."""
    last = job._supervisor.observer.samples[-1]
    await until(
        lambda: (
            job._supervisor.observer._latest.metrics.uptime_seconds > last.uptime_seconds or job.status == "finished"
        )
    )
    return job.diagnose()


async def finding(job, about, alone=False):
    """Waits for a finding whose problem has these words. If `alone`, no other step is blamed beside it."""
    async with asyncio.timeout(60):
        while True:
            findings = await look(job)
            for found in findings:
                if about in found.problem:
                    assert not alone or {each.step for each in findings} == {found.step}
                    return found


async def recovery(job):
    async with asyncio.timeout(60):
        while await look(job):
            pass


async def findings_during(job, samples):
    """All that is reported after any of the next samples."""
    return [found for _ in range(samples) for found in await look(job)]


class SkippingClock(Clock):
    def __init__(self):
        self.skipped = 0

    def now_ms(self):
        return super().now_ms() + self.skipped * 1000

    def stopwatch(self):
        """Only skips move it, so real time, which a loaded machine stretches, counts for nothing."""
        return self.skipped

    def call_at(self, at_ms, callback):
        return super().call_at(at_ms - self.skipped * 1000, callback)


def skipping(flow, **options):
    job = Job(flow, **options)
    job._supervisor.environment.clock = SkippingClock()
    return running(job)


async def skip(job, seconds=1):
    """Lets the job do what it can, and then takes a sample for each second. Returns the diagnosis."""
    quiet_rounds = 0
    while quiet_rounds < 5:
        await asyncio.sleep(0)
        quiet_rounds = quiet_rounds + 1 if job._supervisor.observer.execution.scheduler.quiet else 0
    for _ in range(seconds):
        job._supervisor.environment.clock.skipped += 1
        job._supervisor.observer.sample()
    return job.diagnose()
