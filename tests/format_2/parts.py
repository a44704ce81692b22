"""What the programs share: the means to bring a job to a halt in a chosen place, and to spell its results."""

import asyncio
import json
import os
import signal
from datetime import timedelta
from math import inf

from flowlet import Checkpoints, Chunk, Flow, Job, Source
from flowlet.connectors.files import JsonLinesSink
from tests.helpers import rounds, until

from .records import spelt

# No date on which a test runs is past a deadline that was stored.
AGES = timedelta(days=365_000)
# So that a few records fill the channels.
NARROW = {"batch_size": 2, "capacity": 4}


class Script(Source):
    """Yields as many records as it is allowed, and ends when it is allowed more than it has."""

    rewindable = True

    def __init__(self, records):
        self.records = list(records)
        self.allowed = inf

    async def read(self, context):
        done = context.positions.get("", 0)
        while True:
            await until(lambda done=done: done < self.allowed, timeout=None)
            if done == len(self.records):
                return
            records = self.records[done : min(done + context.limit, self.allowed)]
            done += len(records)
            yield Chunk(records, done)


class Gate:
    """For `map_async`. When it has no passes left, records queue up before it."""

    passes = inf

    async def let_through(self, record):
        await until(lambda: self.passes, timeout=None)
        self.passes -= 1
        return record


def stall(sink):
    """The sink publishes one more transaction, and never says so. A subclass would be stored under another name."""
    commit = sink.commit

    async def stalling(transaction):
        await commit(transaction)
        await asyncio.Event().wait()

    sink.commit = stalling


async def settle(job, looks=20):
    """Returns when the job has done all that it can. Only the writing uses it, and tests check what that has left."""
    before, same = None, 0
    while same < looks:
        await rounds()
        await asyncio.sleep(0.02)
        if job.status == "failed":
            await job.wait()
        now = [(step.records_in, step.records_out) for step in job.metrics().steps.values()]
        before, same = now, same + 1 if now == before else 0


async def reach(job, condition):
    """As `until`, but raises the job's failure."""
    await until(lambda: job.status == "failed" or condition())
    if job.status == "failed":
        await job.wait()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lines_in(path):
    """Those that are whole."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


class Base:
    """A program in one process, whose results pass one gate on their way to one file."""

    def __init__(self, folder):
        self.folder = folder
        self.flow = Flow("format 2")
        self.gate, self.sink = Gate(), JsonLinesSink(folder / "out.jsonl")

    def publish(self, results):
        first, *others = (
            stream.map(lambda record, name=name: (name, record), name=f"from {name}")
            for name, stream in results.items()
        )
        everything = first.union(*others, name="all") if others else first
        passed = everything.map_async(self.gate.let_through, concurrency=1, name="gate")
        lines = passed.map(lambda pair: f"{pair[0]} | {spelt(pair[1])}", name="lines")
        lines.sink(self.sink, name="out")
        return lines

    def job(self, sizes=NARROW, **options):
        return Job(self.flow, checkpoints=Checkpoints(self.folder / "state", interval=None, **options), **sizes)

    async def leave_in_stages(self, source, spilled, published, unpublished, sizes=NARROW):
        """Each number is that of the records which the source has read by the end of a stage."""
        source.allowed = spilled
        async with self.job(sizes, cache_bytes=1) as job:
            await settle(job)
        async with self.job(sizes) as job:
            await settle(job)
            stall(self.sink)
            for source.allowed in (published, unpublished):
                await settle(job)
                await job.checkpoint()
            self.gate.passes, source.allowed = 0, len(source.records)
            await settle(job)
            await job.checkpoint()
            die()

    async def leave(self):
        """Leaves the folder that is stored, by a SIGKILL."""
        raise NotImplementedError

    async def finish(self, **options):
        await self.flow.run(**options)

    async def resume(self, **options):
        await self.finish(checkpoints=Checkpoints(self.folder / "state", must_exist=True), **options)
        return self.result()

    async def never_stop(self):
        await self.finish(checkpoints=Checkpoints(self.folder / "state"))
        return self.result()

    def result(self):
        return sorted(lines_in(self.folder / "out.jsonl"))
