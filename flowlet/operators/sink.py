"""Hands batches to an at-least-once sink, one call at a time."""

from collections.abc import Callable
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.conditions import Conditions
from flowlet.core.frame import Frame
from flowlet.core.retry import Retry, call_with_retry
from flowlet.core.sink import Sink

from .base import Context, Operator


class WriteToSink(Operator):
    def __init__(self, context: Context, sink: Sink[Any], retry: Retry | None) -> None:
        super().__init__(context)
        # Most sinks cost per call, so a slow one gets larger batches, not smaller.
        self.gathers = context.batch_size
        self._sink = sink
        self._retry = retry
        self._unwritten: Batch | None = None
        self._error: Exception | None = None
        self._changes = Conditions()

    def process(self, batch: Batch, port: int) -> None:
        self._set_unwritten(type(batch)(batch.values))

    def unfinished(self) -> list[Batch]:
        return [] if self._unwritten is None else [self._unwritten]

    def passing(self) -> Callable[[], bool]:
        held = self._unwritten
        return lambda: held is None or self._unwritten is not held

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        if unfinished:
            self._set_unwritten(unfinished[0] if self.context.takes_frames else unfinished[0].rows())

    async def run(self) -> None:
        counters, stopwatch = self.context.counters, self.context.clock.stopwatch
        while True:
            await self._changes.until(lambda: self._unwritten is not None and self._error is None)
            counters.begin_call(stopwatch)
            try:
                await call_with_retry(self._write, self._retry, self.context.clock)
            except Exception as error:
                self._error, self.has_work = error, True
            else:
                counters.records_out += len(self.unfinished()[0])
                self._set_unwritten(None)
            finally:
                counters.end_call(stopwatch)
            self.context.host.note_change()
            self.context.host.wake()

    def work(self, limit: int) -> None:
        assert self._error is not None
        self.guard.reject_all(self.unfinished()[0].rows().values, self._error)
        self._error, self.has_work = None, False
        self._set_unwritten(None)

    async def _write(self) -> None:
        if isinstance(batch := self.unfinished()[0], Frame):
            await self._sink.write_frame(batch.values.clone())
        else:
            await self._sink.write(batch.values.copy())

    def _set_unwritten(self, batch: Batch | None) -> None:
        self._unwritten = batch
        self.busy = batch is not None
        self.accepting = batch is None
        self._changes.notify()
