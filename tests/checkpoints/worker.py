"""The job that test_kill.py kills: python -m tests.checkpoints.worker FOLDER MODE FATE [NTH].

FATE is "free", "throttled", "full_disk", or a phase, at whose NTH occurrence the worker kills itself.
"""

import asyncio
import os
import resource
import sys
from itertools import count
from pathlib import Path

from flowlet import CheckpointError, Checkpoints, EventTime, Flow, Job, Sink, agg, windows
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.delivery.delivery import Delivery
from flowlet.state.journal import Journal
from flowlet.store import lmdb_store
from tests.checkpoints.killing import READY, die, say
from tests.helpers import until

WINDOW_MS = 2000

# Each dies on entering the function.
PHASES = {
    "encoding": (Journal, "_write"),
    "writing": (lmdb_store, "sealed"),
    "durable": (Delivery, "release"),
    "publishing": (JsonLinesSink, "commit"),
    "published": (JsonLinesSink, "returned"),
    "recovering": (Journal, "replay"),
    "reopening": (JsonLinesSink, "open"),
}


class Throttle(Sink):
    """Keeps every queue before it full."""

    def __init__(self, seconds):
        self.seconds = seconds

    async def write(self, records):
        await asyncio.sleep(self.seconds)


def number(seen, record):
    seen = (seen or 0) + 1
    return seen, {**record, "nth": seen}


def build(folder, pause):
    flow = Flow("killed")
    read = flow.source(JsonLinesSource(folder / "in.jsonl"), time=EventTime("ts", unit="ms", delay=1))
    evens = read.filter(lambda r: r["id"] % 2 == 0).rebalance().map(dict, parallelism=2)
    odds = read.filter(lambda r: r["id"] % 2 == 1).shuffle().map(dict, parallelism=3)
    numbered = evens.union(odds).key_by("key").stateful_map(number, parallelism=3)
    numbered.sink(JsonLinesSink(folder / "records.jsonl"), parallelism=2)
    numbered.sink(Throttle(pause))
    (
        numbered.key_by("key")
        .window(windows.Tumbling(WINDOW_MS / 1000))
        .aggregate(agg.Sum("id"), parallelism=2)
        .map(lambda r: [r.key, r.start_ms, r.value])
        .sink(JsonLinesSink(folder / "windows.jsonl"))
    )
    return flow


def doom(phase, nth):
    commit = JsonLinesSink.commit

    async def commit_and_tell(sink, transaction):
        position = await commit(sink, transaction)
        sink.returned()
        return position

    JsonLinesSink.commit, JsonLinesSink.returned = commit_and_tell, lambda sink: None
    owner, name = PHASES[phase]
    original, calls = getattr(owner, name), count(1)

    def doomed(*arguments, **options):
        if next(calls) == nth:
            die(phase)
        return original(*arguments, **options)

    setattr(owner, name, doomed)


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


async def fill_the_disk(job):
    """The system refuses LMDB's own writes. As on a full disk, a hole in a file costs nothing."""
    unlimited, truncate = resource.getrlimit(resource.RLIMIT_FSIZE)[0], os.truncate

    def make_hole(path, size):
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        limit_files(unlimited)
        truncate(path, size)
        limit_files(limit)

    await job.checkpoint()
    await until(lambda: not any(each.outbox.transactions for each in job._supervisor.run.delivery.committers.values()))
    os.truncate = make_hole
    limit_files(1)
    for _ in range(3):
        await asyncio.sleep(0.02)
        try:
            await job.checkpoint()
        except CheckpointError:
            say(job.status)
    limit_files(unlimited)
    await job.checkpoint()
    say(job.status)
    die("recovered")


async def main(folder, mode, fate, nth=None):
    folder, free = Path(folder), fate == "free"
    if nth is not None:
        doom(fate, int(nth))
    checkpoints = Checkpoints(folder / "state", mode=mode, interval=None if fate == "full_disk" else 0.02)
    sizes = {} if free else {"batch_size": 16, "capacity": 32}
    job = Job(build(folder, 0 if free else 0.005), checkpoints=checkpoints, **sizes)
    say(READY)
    async with job:
        if job._supervisor.observer.checkpoints.restored_records:
            say("restored")
        if fate == "full_disk":
            await fill_the_disk(job)
        await job.wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
