"""What the tests of async steps share."""

import asyncio
from collections import defaultdict

from flowlet import Flow
from flowlet.connectors.memory import IterableSource, ListSink
from tests.helpers import rounds, until


class Service:
    """A call ends when the test lets it, and returns its record."""

    def __init__(self):
        self.started = []
        self.running = []
        self._gates = defaultdict(asyncio.Event)
        self._open = False

    async def __call__(self, record):
        self.started.append(record)
        self.running.append(record)
        try:
            if not self._open:
                await self._gates[record].wait()
            return record
        finally:
            self.running.remove(record)

    async def has_running(self, *records):
        """Exactly these, even after the job has had its chance to start more."""
        await until(lambda: sorted(self.running) == sorted(records))
        await rounds()
        assert sorted(self.running) == sorted(records)

    async def answer(self, *records):
        for record in records:
            await until(lambda: record in self.running)  # noqa: B023 (awaited at once)
            self._gates[record].set()
            await rounds()

    def answer_all(self):
        self._open = True
        for gate in self._gates.values():
            gate.set()


def mapped(records, fn, *, key=None, **options):
    """The flow, and the lists that its results and its dead letters go to."""
    flow, results, letters = Flow("test"), ListSink(), ListSink()
    stream = flow.source(IterableSource(records))
    (stream if key is None else stream.key_by(key)).map_async(fn, name="call", **options).sink(results, name="out")
    flow.dead_letters.sink(letters, name="letters")
    return flow, results.items, letters.items


def visited(records, fn, *, key=None, **options):
    flow = Flow("test")
    stream = flow.source(IterableSource(records))
    (stream if key is None else stream.key_by(key)).for_each(fn, name="call", **options)
    return flow
