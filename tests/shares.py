"""A connector as one of several workers opens it, without the other workers."""

import asyncio
import pickle
import re
from contextlib import aclosing, asynccontextmanager

import pytest

from flowlet import StepError
from tests.files.parts import Context
from tests.helpers import until


class Share(Context):
    """A source's context. Partition N belongs to worker N modulo their number, and each note to worker 0."""

    checkpointing = True

    def __init__(self, worker, workers, positions=None):
        super().__init__(positions)
        self.worker, self.workers = worker, workers
        self.records, self.splits = [], set()

    def owns(self, split):
        number = re.search(r"-(\d+)$", split)
        return (int(number[1]) if number else 0) % self.workers == self.worker

    def add_split(self, split):
        assert self.owns(split)
        self.splits.add(split)

    def report_backlog(self, backlog):
        assert all(map(self.owns, backlog))
        super().report_backlog(backlog)

    def request_checkpoint(self):
        pass

    @asynccontextmanager
    async def reading(self, source):
        """Gives the task that reads. `records` has only those of this run."""
        self.records, self.splits = [], set()
        try:
            await source.open(self)
            task = asyncio.create_task(self._read(source))
            try:
                yield task
            finally:
                if not task.cancel():
                    task.result()
                await asyncio.wait([task])
            await source.commit(self.positions)
        finally:
            await source.close()

    async def read(self, source, count=None):
        """To the end, or until it has so many records."""
        async with self.reading(source) as task:
            await until(lambda: task.done() or (count is not None and len(self.records) >= count))
        return sorted(self.records)

    async def _read(self, source):
        async with aclosing(source.read(self)) as chunks:
            async for chunk in chunks:
                assert self.owns(chunk.split)
                self.records += chunk.records
                if chunk.position is not None:
                    self.set_position(chunk.split, pickle.loads(pickle.dumps(chunk.position)))


def divided(workers, positions=None):
    return [Share(worker, workers, positions) for worker in range(workers)]


def rescaled(shares, workers):
    """Each position comes from its owner, and goes to every new worker."""
    return divided(workers, {key: at for each in shares for key, at in each.positions.items() if each.owns(key)})


class _InWorker:
    def __init__(self, context, worker):
        self._context, self.worker = context, worker
        self.name = f"{context.name}#{worker}" if worker else context.name

    def __getattr__(self, name):
        return getattr(self._context, name)


def in_worker(worker, sink):
    """Makes a job of its own open the sink as that worker would."""
    assert sink.divisible
    open_sink = sink.open
    sink.open = lambda context: open_sink(_InWorker(context, worker))
    return sink


async def take_over_from_two_workers(write, refusal):
    """`write(worker, state, take_over)` runs a job. Each worker's refusal names the next `take_over`."""
    take_over = False
    for worker in (0, 1):
        await write(worker, "old", take_over)
    for worker in (0, 1):
        with pytest.raises(StepError, match=refusal) as refused:
            await write(worker, "new", take_over)
        take_over = re.search(r"take_over='(.+)'", str(refused.value))[1]
    for worker in (0, 1):
        await write(worker, "new", take_over)
