"""Wrappers that watch the connector under test, and hold it at the points where a crash matters."""

import asyncio
import types
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Mapping
from functools import partial
from typing import Any

from flowlet.core.conditions import Conditions
from flowlet.core.connector import Connector
from flowlet.core.errors import ConnectorError, FlowletError, type_name
from flowlet.core.frame import Frame
from flowlet.core.sink import Sink, SinkContext, Transaction, TransactionalSink
from flowlet.core.source import Chunk, Source, SourceContext
from flowlet.core.status import JobStatus


class Planned(FlowletError):
    """A failure that the checks bring about."""


def records_in(chunk: Chunk[Any]) -> list[Any]:
    """A frame's rows are dicts."""
    return chunk.records if chunk.frame is None else Frame(chunk.frame).rows().values


class Gate:
    def __init__(self) -> None:
        self.arrived = self.passed = 0
        self._open = asyncio.Event()
        self._open.set()

    @property
    def holding(self) -> bool:
        return self.arrived > self.passed

    def open(self) -> None:
        self._open.set()

    def shut(self) -> None:
        self._open.clear()

    async def go_through(self) -> None:
        self.arrived += 1
        await self._open.wait()
        self.passed += 1


@types.coroutine
def _noting_waits(awaitable: Awaitable[Any], note: Callable[[], None]) -> Generator[Any, None, Any]:
    """Awaits, and calls `note` each time that this gives way to the event loop."""
    steps = awaitable.__await__()
    resume: Callable[[], Any] = steps.__next__
    while True:
        try:
            awaited = resume()
        except StopIteration as end:
            return end.value
        note()
        try:
            yield awaited
        except BaseException as error:
            resume = partial(steps.throw, error)
        else:
            resume = steps.__next__


class Probe(Connector):
    """Each `write` or `commit` goes through the gate first."""

    def __init__(self, connector: Connector) -> None:
        self.gate = Gate()
        self.opens = self.calls_returned = 0
        self.waits = 0
        """How often the latest call has waited."""
        self.on_wait: Callable[[], None] = lambda: None
        self.close_error: BaseException | None = None
        self._connector = connector
        self._failing = False

    def fail(self) -> None:
        """Fails the job once: before the next chunk, or when the next `write` or `commit` has done its work."""
        self._failing = True

    def on_status(self, status: JobStatus, failure: BaseException | None) -> None:
        self._connector.on_status(status, failure)

    def _fail_if_asked(self) -> None:
        if self._failing:
            self._failing = False
            raise Planned("the contract checks fail the job once, to restart it")

    def _note_wait(self) -> None:
        self.waits += 1
        self.on_wait()

    async def _gated(self, call: Callable[[Any], Awaitable[Any]], argument: Any) -> Any:
        await self.gate.go_through()
        self.waits = 0
        result = await _noting_waits(call(argument), self._note_wait)
        self.calls_returned += 1
        self._fail_if_asked()
        return result

    async def _close(self, close: Callable[[], Awaitable[None]]) -> None:
        """The job drops an error of `close` that follows another."""
        try:
            await close()
        except BaseException as error:
            self.close_error = error
            raise


class SourceProbe(Probe, Source[Any]):
    """Asks for no further chunk once it has yielded as many records as it was allowed."""

    def __init__(self, source: Source[Any], watch: Callable[[Chunk[Any]], None]) -> None:
        super().__init__(source)
        self.yielded = 0
        self.allowed: float = 0
        self.ended = False
        self.out_of_credit = False
        self.positions: Mapping[str, Any] = {}
        """The job's own, once it has opened."""
        self.handed_over: Mapping[str, Any] | None = None
        """Positions that replace the job's when it next opens."""
        self.rewindable = source.rewindable
        self.divides = source.divisible
        self.uses_frames = source.uses_frames
        self._source = source
        self._watch = watch
        self._changes = Conditions()

    def allow(self, records: float) -> None:
        self.allowed = self.yielded + records
        self._changes.notify()

    def fail(self) -> None:
        super().fail()
        self._changes.notify()

    async def open(self, context: SourceContext) -> None:
        if self.handed_over is not None:
            for split in list(context.positions):
                context.forget_split(split)
            for split, position in self.handed_over.items():
                context.set_position(split, position)
        self.positions, self.handed_over = context.positions, None
        await self._source.open(context)
        self.opens += 1

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[Any]]:
        chunks = self._source.read(context)
        try:
            while True:
                await self._changes.until(lambda: self._failing or self.yielded < self.allowed)
                self._fail_if_asked()
                try:
                    chunk = await anext(chunks)
                except StopAsyncIteration:
                    self.ended = True
                    return
                if not isinstance(chunk, Chunk):
                    raise ConnectorError(f"{type_name(self._source)}.read must yield Chunks, not {type_name(chunk)}")
                self._watch(chunk)
                self.yielded += len(chunk.records if chunk.frame is None else chunk.frame)
                self.out_of_credit = True
                yield chunk
                self.out_of_credit = False
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    async def commit(self, positions: Mapping[str, Any]) -> None:
        await self._gated(self._source.commit, positions)

    async def close(self) -> None:
        await self._close(self._source.close_for_job)


class SinkProbe(Probe, Sink[Any]):
    def __init__(self, sink: Sink[Any]) -> None:
        super().__init__(sink)
        self._sink = sink

    async def open(self) -> None:
        await self._sink.open()
        self.opens += 1

    async def write(self, records: list[Any]) -> None:
        await self._gated(self._sink.write, records)

    async def close(self) -> None:
        await self._close(self._sink.close)


class _InWorker:
    """The context that a sink has in a worker other than the first."""

    def __init__(self, context: SinkContext, worker: int) -> None:
        self.name, self.worker = f"{context.name}#{worker}", worker
        self.checkpointing, self.check_marker = context.checkpointing, context.check_marker
        self.unconfirmed = context.unconfirmed
        self._context = context

    @property
    def position(self) -> Any:
        return self._context.position


class TransactionalProbe(Probe, TransactionalSink[Any]):
    def __init__(self, sink: TransactionalSink[Any], worker: int = 0) -> None:
        super().__init__(sink)
        self.eager, self.uses_frames, self.staging_seconds = sink.eager, sink.uses_frames, sink.staging_seconds
        self.divides = sink.divisible
        self._sink = sink
        self._worker = worker

    async def open(self, context: SinkContext) -> Any:
        position = await self._sink.open(_InWorker(context, self._worker) if self._worker else context)
        self.opens += 1
        return position

    def encode(self, record: Any) -> Any:
        return self._sink.encode(record)

    def encode_batch(self, records: Any) -> Any:
        return self._sink.encode_batch(records)

    async def publish_staged(self) -> None:
        await self._sink.publish_staged()

    async def commit(self, transaction: Transaction) -> Any:
        return await self._gated(self._sink.commit, transaction)

    async def close(self) -> None:
        await self._close(self._sink.close)
