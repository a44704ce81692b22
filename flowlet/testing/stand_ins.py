"""The sources and sinks that a Harness puts in the place of a flow's own."""

import asyncio
from collections.abc import AsyncIterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

from flowlet.core.sink import Sink, SinkContext, Transaction, TransactionalSink
from flowlet.core.source import Chunk, Source, SourceContext


class ScriptedSource(Source[Any]):
    """Keeps all that it was sent, as a broker would. None in place of a chunk ends it."""

    def __init__(self, own_watermarks: bool) -> None:
        self.own_watermarks = own_watermarks
        self._chunks: list[Chunk[Any] | None] = []
        self._released = self._read = 0
        self._more = asyncio.Event()

    @property
    def drained(self) -> bool:
        return self._read >= self._released

    @property
    def ended(self) -> bool:
        return None in self._chunks

    def append(self, chunk: Chunk[Any] | None) -> int:
        """Returns the count to `release` for it to be read."""
        self._chunks.append(deepcopy(chunk))
        return len(self._chunks)

    def release(self, chunks: int) -> None:
        self._released = chunks
        self._more.set()

    async def open(self, context: SourceContext) -> None:
        self._released = self._read = max(context.positions.values(), default=0)

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[Any]]:
        while True:
            while self.drained:
                self._more.clear()
                await self._more.wait()
            # A copy, because steps may change their records and a replay must see them as they came.
            chunk = deepcopy(self._chunks[self._read])
            self._read += 1
            if chunk is None:
                return
            yield replace(chunk, position=self._read)


class Received:
    def __init__(self) -> None:
        self.records: list[Any] = []
        # How many of them the last restart made safe.
        self.checkpointed = 0
        self._taken = 0

    def take(self) -> list[Any]:
        taken, self._taken = self._taken, max(self._taken, len(self.records))
        return self.records[taken:]


class AtLeastOnceSink(Received, Sink[Any]):
    async def write(self, records: list[Any]) -> None:
        self.records += records


class ExactlyOnceSink(Received, TransactionalSink[Any]):
    """Shows its output at once. A crash takes back what no checkpoint had, and the replay makes it anew."""

    eager = True

    async def open(self, context: SinkContext) -> int:
        del self.records[self.checkpointed if context.position is None else context.position :]
        return len(self.records)

    async def commit(self, transaction: Transaction) -> int:
        self.records[transaction.position :] = [record for batch in transaction.batches() for record in batch]
        return len(self.records)
