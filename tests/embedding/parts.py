"""Flows and checks that the embedding tests share."""

import asyncio
import os
import threading
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path

from flowlet import Checkpoints, Flow, Job, agg
from flowlet.connectors.app import Feed, Inbox, InboxFull
from flowlet.store.lmdb_store import LmdbStore
from tests.checkpoints.parts import at_rest


class Service:
    """An inbox whose records pass `step`, and are counted and fed."""

    def __init__(
        self, directory, step=lambda x: x, *, sink=None, inbox=None, resource=nullcontext, mode="unaligned", **options
    ):
        self.flow, self.inbox, self.feed = Flow("service"), inbox or Inbox(), Feed()
        self.flow.resource(resource)
        records = self.flow.source(self.inbox, name="inbox").map(step, name="step")
        records.sink(sink or self.feed, name="out")
        table = records.key_by(lambda record: record).aggregate(agg.Count(), name="counts")
        checkpoints = directory and Checkpoints(directory, interval=None, mode=mode)
        self.job = Job(self.flow, checkpoints=checkpoints, **options)
        self.view = self.job.table(table)

    def send(self, record, **options):
        return asyncio.create_task(self.inbox.send(record, **options))

    async def counts(self):
        return {key: count async for key, count in self.view.items()}

    async def fill(self):
        return await fill(self.job, self.inbox, count())


async def fill(job, inbox, records):
    """Sends until a stuck sink has used up the credit, and returns what was accepted."""
    accepted, before, record = [], None, next(records)
    # A job that is merely slow refuses too, so only a refusal at rest counts.
    while len(accepted) != before:
        before = len(accepted)
        await at_rest(job)
        with suppress(InboxFull):
            while True:
                await inbox.send(record, timeout=0.01, durable=False)
                accepted.append(record)
                record = next(records)
    return accepted


async def recovered_counts(directory):
    service = Service(directory)
    async with service.job:
        pass
    return await service.counts()


def failing_on(*records, times=1):
    left = dict.fromkeys(records, times)

    def step(record):
        if left.get(record):
            left[record] -= 1
            raise OSError("the network is down")
        return record

    return step


@contextmanager
def around_writes(monkeypatch, wrapper):
    """Makes `wrapper(write)` stand in for each write of the real store."""
    real = LmdbStore.write
    with monkeypatch.context() as patch:
        patch.setattr(LmdbStore, "write", lambda *arguments: wrapper(lambda: real(*arguments)))
        yield


def _open_files(directory):
    targets = (Path("/proc/self/fd", name).resolve() for name in os.listdir("/proc/self/fd"))
    return [target for target in targets if target.is_relative_to(directory.resolve())]


@asynccontextmanager
async def leaving_nothing(directory):
    """A lock and a store each need an open file."""
    tasks, threads = asyncio.all_tasks(), set(threading.enumerate())
    yield
    assert asyncio.all_tasks() <= tasks
    assert set(threading.enumerate()) <= threads
    assert _open_files(directory) == []
