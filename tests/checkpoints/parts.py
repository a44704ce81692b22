"""What the tests of checkpoints share."""

import asyncio

from flowlet import Checkpoints, EventTime, Flow, Job, TransactionalSink, agg, windows
from flowlet.checkpoint.manifest import read_manifest
from flowlet.store.addresses import Span
from flowlet.store.lmdb_file import FILE_NAME
from flowlet.store.lmdb_store import LmdbStore
from tests.helpers import until, until_still


class Marked(TransactionalSink):
    """A target that takes records and a marker in one transaction. `before` and `after` hold up a commit."""

    def __init__(self):
        self.items = []
        self.marker = None
        self.before, self.after = asyncio.Event(), asyncio.Event()
        self.before.set()
        self.after.set()

    async def open(self, context):
        context.check_marker(self.marker)

    async def commit(self, transaction):
        await self.before.wait()
        if not transaction.is_published(self.marker):
            self.items += [record for batch in transaction.batches() for record in batch]
            self.marker = transaction.marker
        await self.after.wait()


def job_in(directory, flow, *, drop_state=(), batch_size=10, capacity=20, chaining=True, interval=None, **options):
    """Its queues are small, and it takes no checkpoint unasked."""
    checkpoints = Checkpoints(directory, interval=interval, **options)
    sizes = {"batch_size": batch_size, "capacity": capacity}
    return Job(flow, checkpoints=checkpoints, drop_state=drop_state, chaining=chaining, **sizes)


async def finish(job):
    async with job:
        await job.wait()
    return job


def piped(source, sink, **options):
    flow = Flow("test")
    flow.source(source).sink(sink, **options)
    return flow


def counted(source, sink, size=10, **options):
    """Counts (key, second) records in windows, giving (key, start second, count)."""
    flow = Flow("test")
    (
        flow.source(source, time=EventTime(1, unit="s"))
        .key_by(0)
        .window(windows.Tumbling(size))
        .aggregate(agg.Count(), **options)
        .map(lambda r: (r.key, r.start_ms // 1000, r.value))
        .sink(sink)
    )
    return flow


def count_per_key(seen, key):
    seen = (seen or 0) + 1
    return seen, (key, seen)


def numbered(source, sink, fn=count_per_key, **options):
    """Gives (record, how often it has come)."""
    flow = Flow("test")
    flow.source(source).key_by(lambda record: record).stateful_map(fn, **options).sink(sink)
    return flow


async def at_rest(job):
    """Waits until no task can go on."""
    await until_still(lambda: [counters.records_in for counters in job._supervisor.environment.counters.values()])
    await until(lambda: job._supervisor.run.execution.scheduler.quiet)


def stored(directory):
    """The manifest and all the addresses of a store that no job has open."""
    store = LmdbStore(directory / FILE_NAME)
    try:
        return read_manifest(store), [address for address, _ in store.scan(Span(b"\x00", b"\xff"))]
    finally:
        store.close()
