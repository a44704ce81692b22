"""Drives the file connectors as a job does, but a step at a time."""

import asyncio
import os
import pickle
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

from flowlet import Flow
from flowlet.connectors.files import LinesSource
from flowlet.connectors.memory import IterableSource, ListSink
from tests.helpers import until


class Context:
    def __init__(self, positions=None, limit=1000):
        self.positions = pickle.loads(pickle.dumps(positions or {}))
        self.limit = limit
        self.reports = 0

    def add_split(self, split):
        pass

    def watermark_ms(self, split):
        return None

    def set_position(self, split, position):
        self.positions[split] = position

    def forget_split(self, split):
        del self.positions[split]

    def report_backlog(self, backlog):
        self.reports += 1


async def chunks_from(source, positions=None, limit=1000):
    context = Context(positions, limit)
    await source.open(context)
    return [chunk async for chunk in source.read(context)]


def records_of(chunks):
    return [record for chunk in chunks for record in chunk.records]


def problems_of(chunks):
    return [str(error) for chunk in chunks for _, error in chunk.failures]


async def read(source):
    """All records, or the first error, as under on_error="fail"."""
    chunks = await chunks_from(source)
    for chunk in chunks:
        for _, error in chunk.failures:
            raise error
    return records_of(chunks)


async def assert_resumes_after_each_chunk(make, expected, limit=1):
    chunks = await chunks_from(make(), limit=limit)
    assert records_of(chunks) == expected
    assert chunks[-1].finished
    for done, chunk in enumerate(chunks, 1):
        both = chunks[:done] + await chunks_from(make(), {chunk.split: chunk.position})
        assert (records_of(both), problems_of(both)) == (expected, problems_of(chunks))


async def run_source(source, **options):
    flow, records = Flow("read"), ListSink()
    flow.source(source, **options).sink(records)
    await flow.run()
    return records.items


async def run_sink(sink, records, **options):
    flow = Flow("write")
    flow.source(IterableSource(records)).sink(sink, **options)
    await flow.run()


async def start_and_commit(sink, position, *transactions):
    """What a job does after a start. A transaction is a list of batches. Returns the last position."""
    try:
        opened = await sink.open(SimpleNamespace(position=position, checkpointing=False))
        position = position or opened
        for batches in transactions:
            encoded = [[sink.encode(record) for record in batch] for batch in batches]
            position = await sink.commit(SimpleNamespace(position=position, batches=encoded.__iter__))
        return position
    finally:
        await sink.close()


class Tail:
    """Follows files over several runs of a source, and keeps what they yield."""

    def __init__(self, make):
        self._make = make
        self.context = Context()
        self.records = []
        self.problems = []
        self._task = None

    @asynccontextmanager
    async def running(self):
        self.context = Context(self.context.positions)
        await (source := self._make()).open(self.context)
        self._task = asyncio.create_task(self._read(source))
        try:
            await self.settle()
            yield
            await self.settle()
        finally:
            self._task.cancel()
            await asyncio.wait([self._task])
            self._task = None

    async def run(self):
        async with self.running():
            pass

    async def settle(self):
        """Waits until the source has had whole looks at the files as they now are, and has read what it found."""
        while self._task is not None:
            before, enough = len(self.records), self.context.reports + 8
            await until(lambda enough=enough: self._task.done() or self.context.reports > enough)
            if self._task.done():
                self._task.result()
            if len(self.records) == before:
                return

    async def _read(self, source):
        async for chunk in source.read(self.context):
            self.records += chunk.records
            self.problems += problems_of([chunk])
            if chunk.position is not None:
                self.context.positions[chunk.split] = chunk.position


def append(path, text):
    with path.open("ab") as file:
        file.write(text if isinstance(text, bytes) else text.encode())


def tail_of(path, kind=LinesSource, **options):
    return Tail(lambda: kind(path, follow=True, poll_interval=0.001, **options))


def write(path, text):
    """With a time that is surely after the source's start, which the file system's coarse clock need not give."""
    append(path, text)
    os.utime(path, ns=(time.time_ns(),) * 2)
