"""Sources and targets. They outlive the job's crashes, and hold it to the contracts of connectors.

What they remember is replaced and never changed in place, so that `World.backup` need not copy it.
"""

from collections import Counter

import anyio

from flowlet import Chunk, Sink, Source, TransactionalSink


class Partitions(Source):
    def __init__(self, world, splits):
        self._world = world
        self._splits = splits
        self._pause = world.random.choice([0, 0.0005, 0.004])
        self._largest_chunk = world.random.choice([2, 4, 12])
        self._acknowledged = {}
        world.outside.append(self)

    async def open(self, context):
        for split, position in self._acknowledged.items():
            resumed = context.positions.get(split, 0)
            self._world.require(
                resumed >= position, f"a source was told {position} is durable, and resumes at {resumed}"
            )
        self._unfinished = list(self._splits)
        for split in self._unfinished:
            context.add_split(split)

    async def read(self, context):
        world, unfinished = self._world, self._unfinished
        ration = world.ration
        while unfinished:
            if ration <= 0:
                await anyio.sleep_forever()
            await world.linger(self._pause)
            split = world.random.choice(unfinished)
            start = context.positions.get(split, 0)
            size = world.random.randint(1, min(context.limit, self._largest_chunk))
            records = self._splits[split][start : start + size]
            world.reach("reading", split, start, len(records))
            world.just_read.set()
            ration -= len(records)
            if not records:
                unfinished.remove(split)
            yield Chunk(records, start + len(records), split=split, finished=not records)

    async def commit(self, positions):
        if not self._world.dead:
            self._acknowledged = dict(positions)
        await self._world.linger(0.001)


class Target:
    exactly_once = True

    def __init__(self, world):
        self.records = []
        self._world = world
        self._pause = world.random.choice([0, 0.001, 0.005])
        world.outside.append(self)

    async def _hazard(self, stage, *details):
        await self._world.linger(self._pause)
        self._world.hazard("sink", stage, *details)


class Database(Target, TransactionalSink):
    """Takes records and their marker in one transaction."""

    def __init__(self, world):
        super().__init__(world)
        self.marker = None

    async def open(self, context):
        self._world.reach("opening")
        context.check_marker(self.marker)

    async def commit(self, transaction):
        await self._hazard("publishing")
        records = []
        if not transaction.is_published(self.marker):
            records = [record for batch in transaction.batches() for record in batch]
            self.records = self.records + records
            self.marker = transaction.marker
        await self._hazard("published", records)


class File(Target, TransactionalSink):
    """Only grows, and a crash can leave part of a transaction in it."""

    async def open(self, context):
        self._world.reach("opening")
        return len(self.records)

    async def commit(self, transaction):
        await self._hazard("publishing")
        records, start = [record for batch in transaction.batches() for record in batch], transaction.position
        present = self.records[start : start + len(records)]
        self._world.require(start <= len(self.records), "a transaction starts past the end of its file")
        self._world.require(present == records[: len(present)], "a transaction came again with other records")
        missing = records[len(present) :]
        half = self._world.random.randint(0, len(missing))
        self.records = self.records + missing[:half]
        await self._hazard("half published", missing[:half])
        self.records = self.records + missing[half:]
        await self._hazard("published", missing[half:])
        return start + len(records)


class Endpoint(Target, Sink):
    exactly_once = False

    async def write(self, records):
        await self._hazard("delivering")
        self.records = self.records + records
        await self._hazard("delivered", records)


def difference(target, expected, *, exact, ordered):
    """What is wrong with the target's records, or None."""
    found, wanted = Counter(target.records), Counter(expected)
    lost = wanted - found
    surplus = found - wanted if exact else found.keys() - wanted.keys()
    if lost or surplus:
        return f"lost {sorted(lost)[:5]}, and has too many of {sorted(surplus)[:5]}"
    if exact and ordered and _by_key(target.records) != _by_key(expected):
        return "has one key's records out of order"
    return None


def _by_key(records):
    return sorted(records, key=lambda record: record[0])
