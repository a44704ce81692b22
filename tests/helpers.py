"""Sources, sinks and waits that many tests share."""

import asyncio
from itertools import count

import orjson

from flowlet import Chunk, Sink, Source, agg


async def until(condition, timeout=30):
    """Waits for a condition. The timeout only keeps a broken test from hanging."""
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.002)


async def rounds(count=100):
    """Without checkpoints a job waits for nothing but rounds of the loop."""
    for _ in range(count):
        await asyncio.sleep(0)


async def until_still(measure):
    """Waits until a figure has stopped changing although the loop has had many rounds, and returns it."""
    while True:
        before = measure()
        for _ in range(200):
            await asyncio.sleep(0)
        await asyncio.sleep(0.02)
        if measure() == before:
            return before


def least_when_full(capacity, batch_size):
    """Room for less than a batch is no credit. How much is left over depends on timing, which sets chunk sizes."""
    return capacity - batch_size + 1


def read_json_lines(path):
    return [orjson.loads(line) for line in path.read_bytes().splitlines()]


def write_json_lines(path, records):
    path.write_bytes(b"".join(orjson.dumps(record) + b"\n" for record in records))
    return path


class Scripted(Source):
    """Yields the chunks it is given, as they are given, and resumes after the last that was checkpointed."""

    def __init__(self, *chunks, splits=()):
        self.chunks = list(chunks)
        self.splits = splits
        self.ended = False
        self.context = None
        self._more = asyncio.Event()

    def add(self, *records, **fields):
        self.chunks.append(Chunk(list(records), **fields))
        self._more.set()

    def end(self):
        self.ended = True
        self._more.set()

    async def open(self, context):
        self.context = context
        for split in self.splits:
            context.add_split(split)

    async def read(self, context):
        for index in count(max(context.positions.values(), default=0)):
            while index >= len(self.chunks):
                if self.ended:
                    return
                self._more.clear()
                await self._more.wait()
            self.chunks[index].position = index + 1
            yield self.chunks[index]


class Gated(Sink):
    """A sink whose `write` does not return until `gate` is set."""

    def __init__(self):
        self.items = []
        self.calls = 0
        self.gate = asyncio.Event()

    async def write(self, records):
        self.calls += 1
        await self.gate.wait()
        self.items += records


async def crash(job):
    """Ends a running job with no stop and no checkpoint."""
    await job._supervisor.abort_and_join()


class Result(agg.Aggregator):
    """Its result is whatever `make` gives."""

    def __init__(self, make):
        self.make = make

    def create(self):
        return 0

    def add(self, accumulator, record):
        return 1

    def result(self, accumulator):
        return self.make()
