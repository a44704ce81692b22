"""Sources and targets. They outlive the job's crashes, and hold it to the contracts of connectors.

What they remember is replaced and never changed in place, so that `World.backup` need not copy it.
"""

from collections import Counter

import anyio

from flowlet import Chunk, Sink, Source, TransactionalSink

from .world import Promises


class Partitions(Source):
    """Only if it `reports` does it tell its backlog."""

    def __init__(self, world, splits, *, divisible=False, reports=False):
        self.divisible = divisible
        self._world = world
        self._splits = splits
        # It does not add these splits when it opens.
        self.unannounced = ()
        self._reports = reports
        self._pause = world.random.choice([0, 0.0005, 0.004])
        self._largest_chunk = world.random.choice([2, 4, 12])
        self._acknowledged = Promises(world, "a source's position")
        # By process.
        self._unfinished, self._owned = {}, {}
        self.opened_at = -1.0

    @property
    def all_acknowledged(self):
        return all(self._acknowledged.reached(split) == len(records) for split, records in self._splits.items())

    async def open(self, context):
        self.opened_at = self._world.loop.now
        own = self._unfinished[self._world.process] = list(filter(context.owns, self._splits))
        self._owned[self._world.process] = set(own)
        self._acknowledged.resume({split: context.positions.get(split, 0) for split in own})
        if not own:
            self._world.note("no splits")
        for split in own:
            if split not in self.unannounced:
                context.add_split(split)

    async def read(self, context):
        world = self._world
        unfinished, ration = self._unfinished[world.process], world.process.ration
        while self._report(context, unfinished):
            if ration <= 0:
                await anyio.sleep_forever()
            await world.linger(self._pause)
            split = world.random.choice(unfinished)
            start = context.positions.get(split, 0)
            size = world.random.randint(1, min(context.limit, self._largest_chunk))
            records = self._splits[split][start : start + size]
            world.reach("reading", split, start, len(records))
            world.process.just_read.set()
            ration -= len(records)
            if not records:
                unfinished.remove(split)
            yield Chunk(records, start + len(records), split=split, finished=not (records or world.process.endless))
        if world.process.endless:
            await anyio.sleep_forever()

    def _report(self, context, unfinished):
        """Also with no splits, or a preload would never have caught up. Says whether any is left."""
        if self._reports:
            splits, positions = self._splits, context.positions
            context.report_backlog({split: len(splits[split]) - positions.get(split, 0) for split in unfinished})
        return bool(unfinished)

    async def commit(self, positions):
        own = self._owned[self._world.process]
        self._acknowledged.make({split: position for split, position in positions.items() if split in own})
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
        await self._world.stall()

    async def _begin(self, transaction):
        """Output that leaves before its upload does harm only if the directory is lost just then, which is rare."""
        world, checkpoint = self._world, int(transaction.marker.split(":")[1])
        if world.remote is not None:
            uploaded = world.prefixes[world.process.remote or world.remote].checkpoint
            world.require(checkpoint <= uploaded, f"checkpoint {checkpoint} is published, and {uploaded} uploaded")
        await self._hazard("publishing")


class Database(Target, TransactionalSink):
    """Takes records and their marker in one transaction."""

    def __init__(self, world):
        super().__init__(world)
        # By worker.
        self.markers = {}

    async def open(self, context):
        self._world.reach("opening")
        context.check_marker(self.markers.get(context.worker))

    async def commit(self, transaction):
        await self._begin(transaction)
        records, worker = [], self._world.process.worker
        if not transaction.is_published(self.markers.get(worker)):
            records = [record for batch in transaction.batches() for record in batch]
            self.records = self.records + records
            self.markers = self.markers | {worker: transaction.marker}
        await self._hazard("published", records)


class File(Target, TransactionalSink):
    """Only grows, and a crash can leave part of a transaction in it. If it is divisible, each worker has its own."""

    def __init__(self, world):
        super().__init__(world)
        self._files = {}

    async def open(self, context):
        self._world.reach("opening")
        return len(self._files.get(context.worker, []))

    async def commit(self, transaction):
        await self._begin(transaction)
        records, start = [record for batch in transaction.batches() for record in batch], transaction.position
        half = self._world.random.randint(0, len(records))
        await self._hazard("half published", self._write(start, records, half))
        await self._hazard("published", self._write(start, records, len(records)))
        return start + len(records)

    def _write(self, start, records, count):
        """It looks at the file each time, since a zombie and its successor may be at the same transaction."""
        file = self._files.get(worker := self._world.process.worker, [])
        present = file[start : start + len(records)]
        self._world.require(start <= len(file), "a transaction starts past the end of its file")
        self._world.require(present == records[: len(present)], "a transaction came again with other records")
        missing = records[len(present) : count]
        self.records, self._files = self.records + missing, self._files | {worker: file + missing}
        return missing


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
