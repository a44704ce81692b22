"""The child task that pulls chunks from a source, and the context that the source sees."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Mapping
from typing import Any

import anyio

from flowlet.core.batch import Batch, Origin
from flowlet.core.conditions import Conditions
from flowlet.core.errors import StepError, brief, type_name
from flowlet.core.pace import QUANTUM_SECONDS, Pace
from flowlet.core.results import describe_error
from flowlet.core.source import Chunk, Source
from flowlet.core.times import END_OF_TIME, START_OF_TIME
from flowlet.operators.assign_time import StampEventTime
from flowlet.plan.planner import Step

from .channel import Channel, Signal
from .demand import Demand
from .scheduler import Scheduler, Waker
from .task import Task


class Reader:
    """A chunk enters the channel and its position is recorded in one step, so every cut sees both or neither."""

    def __init__(
        self,
        step: Step,
        task: Task,
        scheduler: Scheduler,
        checkpointing: bool,
        conditions: Conditions,
        demand: Demand,
    ) -> None:
        assert isinstance(step.node.connector, Source)
        self.name = step.name
        self.source: Source[Any] = step.node.connector
        self.preload = step.node.preload
        self.checkpointing = checkpointing
        self.positions: dict[str, Any] = {}
        self.moved_splits: set[str] = set()
        self.backlog: dict[str, int] = {}
        self.ended = False
        self.caught_up = False
        self.opened = False
        self.exited = False
        self.request_checkpoint = demand.make
        self.channel: Channel = task.inputs.channels[0]
        self._task = task
        self._context = task.head.context
        self._stamp = task.head if isinstance(task.head, StampEventTime) else None
        self._deals_by_split = step.node.deals_to is not None
        self._conditions = conditions
        self._draining = False
        self._added: set[str] = set()
        self._pauses = 0
        self._waker = Waker(scheduler)
        self._pace = Pace(self._context.batch_size)
        self._scope = anyio.CancelScope()
        self._suspensions = 0
        self.channel.wake_senders.append(self._waker.wake)
        for channel in task.outputs:
            channel.wake_senders.append(self._waker.wake)

    # What the source sees

    @property
    def limit(self) -> int:
        return max(1, min(self._pace.size, self._task.credit()))

    def add_split(self, split: str) -> None:
        self._added.add(split)
        if self._stamp is not None:
            self._stamp.splits.add(split, self._stamp.now())

    def set_position(self, split: str, position: Any) -> None:
        self.positions[split] = position
        self.moved_splits.add(split)

    def forget_split(self, split: str) -> None:
        self.positions.pop(split, None)
        self.moved_splits.add(split)

    def report_backlog(self, backlog: Mapping[str, int]) -> None:
        self.backlog.update(backlog)
        if self._stamp is not None:
            self._stamp.splits.report(backlog, self._stamp.now())
        if self.preload and not self.caught_up and not any(self.backlog.values()):
            self.caught_up = True
            self._conditions.notify()

    def watermark_ms(self, split: str) -> int | None:
        known = None if self._stamp is None else self._stamp.splits.unfinished.get(split)
        return None if known is None or known.watermark == START_OF_TIME else known.watermark

    # What the job does

    async def open(self) -> None:
        await self.source.open(self)
        self.opened = True
        if self._stamp is not None and self._added:
            # A stored split that the source no longer has would hold the watermark back for ever.
            queued = {batch.origin.split for batch in self._task.waiting() if batch.origin}
            for name in self._stamp.splits.unfinished.keys() - self._added - queued:
                del self._stamp.splits.unfinished[name]

    def pause(self) -> None:
        """Asks for no further chunk until `resume`. One that the source is working on still arrives."""
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        self._waker.wake()

    def stop(self, drain: bool) -> None:
        self._draining = drain
        self.pause()
        self._scope.cancel()

    def _end(self) -> None:
        self.ended = self.caught_up = self._task.moved = True
        self.channel.put_watermark(END_OF_TIME)
        self.channel.put_signal(Signal.END)

    async def run(self) -> None:
        if not self.ended:
            await self._read()
        if self.ended or self._draining:
            self._end()
        self.exited = True
        self._conditions.notify()

    async def _read(self) -> None:
        chunks = self.source.read(self)
        if not isinstance(chunks, AsyncIterator):
            if isinstance(chunks, Coroutine):
                chunks.close()
            raise StepError(self.name, f"{type_name(self.source)}.read must be an async generator that yields Chunks")
        try:
            with self._scope:
                await self._pull(chunks)
                # A generator that swallows its cancellation has not reached the end of its input.
                self.ended = not self._scope.cancel_called
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    async def _pull(self, chunks: AsyncIterator[Chunk[Any]]) -> None:
        stopwatch, loop = self._context.clock.stopwatch, asyncio.get_running_loop()
        while True:
            await self._waker.turn(ready=self._has_credit())
            if not self._has_credit():
                continue
            # This callback runs first only if the source waited, and then the stopwatch says nothing of its cost.
            probe, before = loop.call_soon(self._count_suspension), self._suspensions
            turn_started = now = stopwatch()
            while self._has_credit() and now - turn_started < QUANTUM_SECONDS / 2 and self._suspensions == before:
                started = now
                try:
                    chunk = await anext(chunks)
                except StopAsyncIteration:
                    return
                self._admit(chunk)
                now = stopwatch()
                self._pace.record(len(chunk.records), now - started if self._suspensions == before else 0)
                del chunk  # The next records can then reuse memory that is still in the CPU's cache.
            probe.cancel()

    def _count_suspension(self) -> None:
        self._suspensions += 1

    def _has_credit(self) -> bool:
        return not self._pauses and self.channel.credit > 0 and self._task.credit() > 0

    def _check(self, chunk: Chunk[Any]) -> None:
        if not isinstance(chunk, Chunk):
            problem = f"{type_name(self.source)}.read must yield Chunks, not {type_name(chunk)}"
        elif not isinstance(chunk.records, list | tuple):
            problem = f"a Chunk's records must be a list, not {type_name(chunk.records)}"
        elif chunk.timestamps is not None and len(chunk.timestamps) != len(chunk.records):
            problem = f"a Chunk has {len(chunk.records)} records but {len(chunk.timestamps)} timestamps"
        elif chunk.watermark_ms is not None and type(chunk.watermark_ms) is not int:
            problem = f"a Chunk's watermark_ms must be an int of epoch milliseconds, not {brief(chunk.watermark_ms)}"
        else:
            return
        raise StepError(self.name, problem)

    def _admit(self, chunk: Chunk[Any]) -> None:
        self._check(chunk)
        split, records = chunk.split, chunk.records
        if chunk.failures and self._context.guard.on_error == "fail":
            # Before the position moves, so that input which has been repaired is read again.
            self._context.guard.reject(*chunk.failures[0])
        if records:
            timestamps: Any = None if chunk.timestamps is None else list(chunk.timestamps)
            keys = [split] * len(records) if self._deals_by_split else None
            self.channel.put(Batch(list(records), timestamps, keys, None, Origin(split)))
        if chunk.failures or chunk.finished or chunk.watermark_ms is not None:
            failures = [(record, describe_error(error)) for record, error in chunk.failures]
            self.channel.put(Batch([], origin=Origin(split, chunk.watermark_ms, chunk.finished, failures)))
        if chunk.position is not None and (records or chunk.position != self.positions.get(split)):
            self.positions[split] = chunk.position
            self.moved_splits.add(split)
        if chunk.finished:
            self.backlog.pop(split, None)
