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
            await job._abort_and_join()


def hurried(flow, beat=BEAT, **options):
    job = Job(flow, **options)
    job._observer.sample_seconds = beat
    return running(job)


async def finding(job, about):
    """Waits for a finding whose problem has these words."""
    async with asyncio.timeout(30):
        while not (found := [each for each in job.diagnose() if about in each.problem]):
            await asyncio.sleep(0.01)
    return found[0]


async def recovery(job):
    await until(lambda: not job.diagnose())


async def findings_during(job, samples):
    """All that is reported at any look, until so many more samples have been taken or the job has ended."""
    found, end = [], len(job._observer.samples) + samples
    while len(job._observer.samples) < end and job.status == "running":
        await asyncio.sleep(0.02)
        found += job.diagnose()
    return found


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
    job._environment.clock = SkippingClock()
    return running(job)


async def skip(job, seconds=1):
    """Lets the job do what it can, and then takes a sample for each second. Returns the diagnosis."""
    quiet_rounds = 0
    while quiet_rounds < 5:
        await asyncio.sleep(0)
        quiet_rounds = quiet_rounds + 1 if job._observer.network.scheduler.quiet else 0
    for _ in range(seconds):
        job._environment.clock.skipped += 1
        job._observer.sample()
    return job.diagnose()
