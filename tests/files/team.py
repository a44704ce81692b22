"""Drives the workers of one source as a cluster does, but each only when it is told to."""

import asyncio
import pickle
import re
from functools import partial
from typing import ClassVar
from zlib import crc32

from tests.files.parts import Context, problems_of


def owner(name, count, dealt):
    if name in dealt:
        return dealt[name] % count
    parts = re.fullmatch(r"(.*?)(\d*)(\D*)", name, re.DOTALL)
    return (crc32((parts[1] + parts[3]).encode()) + int(parts[2] or 0)) % count


class Worker(Context):
    """Its `records` are those that a checkpoint has kept."""

    def __init__(self, team, owns, stored):
        super().__init__(limit=team.limit)
        self._team, self.owns, self.stored = team, owns, stored
        self.records, self.splits = [], set()
        self._task, self._unsaved = None, []

    def add_split(self, split):
        assert self.owns(split)
        self.splits.add(split)

    def report_backlog(self, backlog):
        assert all(map(self.owns, backlog))
        self.reports += 1

    async def advance(self, chunks=10**6, checkpoint=True):
        """Starts if need be, and reads so many chunks, or until a whole look has found nothing."""
        if self._task is None:
            self.positions, self.splits = pickle.loads(pickle.dumps(self.stored)), set()
            await (source := self._team.make()).open(self)
            self._go, self._parked = asyncio.Event(), asyncio.Event()
            self._task = asyncio.create_task(self._read(source))
            self._task.add_done_callback(lambda _, parked=self._parked: parked.set())
        if chunks and not self._task.done():
            self._left, self._quiet = chunks, 0
            self._parked.clear()
            self._go.set()
            await self._parked.wait()
        if self._task.done():
            self._task.result()
        if checkpoint:
            self.stored = pickle.loads(pickle.dumps(self.positions))
            records = [record for chunk in self._unsaved for record in chunk.records]
            self.records += records
            self._team.records += records
            self._team.problems += problems_of(self._unsaved)
            self._unsaved = []

    async def stop(self):
        """With no checkpoint, as a crash does."""
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._task, self._unsaved = None, []

    async def _park(self):
        self._go.clear()
        self._parked.set()
        await self._go.wait()

    async def _read(self, source):
        async def look_in_turn(*arguments):
            """No thread looks at the files while the test changes them, so a seed repeats."""
            self._quiet += 1
            if self._quiet > 2:
                await self._park()
            await look(*arguments)

        look, source._look = source._look, look_in_turn
        await self._go.wait()
        async for chunk in source.read(self):
            assert self.owns(chunk.split)
            self._unsaved.append(chunk)
            if chunk.position is not None:
                self.positions[chunk.split] = chunk.position
            if chunk.finished:
                self.splits.discard(chunk.split)
            self._left, self._quiet = self._left - 1, 0
            if not self._left:
                await self._park()


class Team:
    _all: ClassVar[list["Team"]] = []

    def __init__(self, make, limit=1000):
        self.make, self.limit = make, limit
        self.workers, self.records, self.problems = [], [], []
        self._all.append(self)

    @classmethod
    async def stop_all(cls):
        while cls._all:
            for worker in cls._all.pop().workers:
                await worker.stop()

    async def begin(self, count):
        """As a job's first start: one worker opens the source and reads nothing."""
        await self.rescale(1)
        await self.workers[0].advance(0)
        await self.rescale(count)

    async def rescale(self, count):
        for worker in self.workers:
            await worker.stop()
        union = {key: value for each in self.workers for key, value in each.stored.items() if each.owns(key)}
        added = sorted({split for each in self.workers for split in each.splits})
        owner_of = partial(owner, count=count, dealt={split: place for place, split in enumerate(added)})
        self.workers = [Worker(self, lambda name, n=n: owner_of(name) == n, union) for n in range(count)]

    async def finish(self):
        """Every worker starts again and reads all that there is."""
        for worker in self.workers:
            await worker.stop()
            await worker.advance()
        return self.records
