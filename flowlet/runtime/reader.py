"""The child task that pulls a source's chunks."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Coroutine
from typing import Any, NamedTuple

import anyio

from flowlet.core.batch import Batch, Origin
from flowlet.core.conditions import Conditions
from flowlet.core.errors import StepError, brief, type_name
from flowlet.core.frame import Frame
from flowlet.core.pace import QUANTUM_SECONDS
from flowlet.core.results import describe_error
from flowlet.core.source import Chunk, IdentifiedChunk, Source
from flowlet.core.times import END_OF_TIME
from flowlet.operators.assign_time import StampIngestionTime, all_at
from flowlet.plan.planner import Step

from .channel import Channel, Signal
from .outgoing import Outgoing
from .scheduler import Scheduler, Waker
from .source_progress import SourceProgress
from .task import Task


class SourceSnapshot(NamedTuple):
    positions: dict[str, Any]
    ended: bool
    # The splits whose position has changed or gone since the last snapshot.
    moved: Collection[str] = ()


class Reader:
    """Pulls a source's chunks into the channel before its task, for as long as there is credit.

    A chunk enters the channel and its position is recorded in one step, so every cut sees both or neither.
    """

    def __init__(
        self, step: Step, task: Task, scheduler: Scheduler, progress: SourceProgress, conditions: Conditions
    ) -> None:
        assert isinstance(step.node.connector, Source)
        self.name = step.name
        self.source: Source[Any] = step.node.connector
        self.preload = step.node.preload
        self.progress = progress
        self.input_log = progress.input_log
        self.opened = self.ended = self.exited = False
        # Whether the source has given a record in this run.
        self.heard = False
        self.channel: Channel = task.inputs.channels[0]
        self.task = task
        self._context = task.head.context
        self._deals_by_split = step.node.deals_to is not None
        self._conditions = conditions
        self._draining = False
        self._pauses = 0
        self._waker = Waker(scheduler)
        self._scope = anyio.CancelScope()
        self._suspensions = 0
        self._stamps = isinstance(task.head, StampIngestionTime)
        self._made_ms = self._context.clock.now_ms()
        task.set_listening(False)
        for channel in (self.channel, *task.outputs):
            # A watermark takes an exchange's credit, so a task that ticks and is woken first could take it all.
            senders = channel.wake_senders
            senders.insert(0 if isinstance(channel, Outgoing) else len(senders), self._waker.wake)

    @property
    def listened_ms(self) -> int:
        return self._context.clock.now_ms() - self._made_ms - self.task.stalled_ms

    def snapshot(self) -> SourceSnapshot:
        moved, self.progress.moved_splits = self.progress.moved_splits, set()
        return SourceSnapshot(dict(self.progress.positions), self.ended, moved)

    def restore(self, snapshot: SourceSnapshot) -> None:
        self.progress.positions, self.ended = snapshot.positions, snapshot.ended
        self.progress.moved_splits.update(snapshot.moved)

    async def open(self) -> None:
        await self.source.open(self.progress)
        self.opened = True
        self.progress.on_opened()

    def pause(self) -> None:
        """Asks for no further chunk until `resume`. One that the source is working on still arrives."""
        self._pauses += 1
        self.task.set_listening(False)

    def resume(self) -> None:
        self._pauses -= 1
        self.task.set_listening(not self._pauses)
        self._waker.wake()

    def stop(self, drain: bool) -> None:
        self._draining = drain
        self.pause()
        self._scope.cancel()

    def _end(self) -> None:
        self.ended = self.progress.caught_up = True
        self.task.note_change()
        self.channel.put_watermark(END_OF_TIME)
        self.channel.put_signal(Signal.END)

    async def run(self) -> None:
        self.task.set_listening(not self._pauses)
        if self.opened and not self.ended:
            await self._read()
        if self.ended or self._draining:
            self._end()
        self.exited = True
        self._conditions.notify()

    async def _read(self) -> None:
        chunks = self.source.read(self.progress)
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
                weight = self._admit(chunk)
                now = stopwatch()
                self.progress.pace.record(weight, now - started if self._suspensions == before else 0)
                del chunk  # The next records can then reuse memory that is still in the CPU's cache.
            probe.cancel()

    def _count_suspension(self) -> None:
        self._suspensions += 1

    def _has_credit(self) -> bool:
        return not self._pauses and self.channel.credit > 0 and self.task.credit() > 0

    def _check(self, chunk: Chunk[Any]) -> None:
        if not isinstance(chunk, Chunk):
            problem = f"{type_name(self.source)}.read must yield Chunks, not {type_name(chunk)}"
        elif not isinstance(chunk.records, list | tuple):
            problem = f"a Chunk's records must be a list, not {type_name(chunk.records)}"
        elif chunk.frame is not None and (chunk.records or chunk.timestamps or not self.source.uses_frames):
            problem = "a Chunk with a frame needs a source with `uses_frames`, and has no records or timestamps"
        elif chunk.timestamps is not None and len(chunk.timestamps) != len(chunk.records):
            problem = f"a Chunk has {len(chunk.records)} records but {len(chunk.timestamps)} timestamps"
        elif chunk.watermark_ms is not None and type(chunk.watermark_ms) is not int:
            problem = f"a Chunk's watermark_ms must be an int of epoch milliseconds, not {brief(chunk.watermark_ms)}"
        else:
            return
        raise StepError(self.name, problem)

    def _require_owned(self, split: str) -> None:
        if not self.progress.owns(split):
            raise StepError(
                self.name,
                f"{type_name(self.source)} is divisible, but has read the split {split!r} of another worker: "
                "read only those for which context.owns(split) is true",
            )

    def _admit(self, chunk: Chunk[Any]) -> int:
        """Returns the credit that its records take."""
        self._check(chunk)
        split, records = chunk.split, self._batch_of(chunk)
        if chunk.failures and self._context.guard.on_error == "fail":
            # Before the position moves, so that input which has been repaired is read again.
            self._context.guard.reject(*chunk.failures[0])
        is_plain = not (chunk.failures or chunk.finished or chunk.watermark_ms is not None)
        self.input_log.add(records if is_plain else None)
        if records:
            if split not in self.progress.unfinished:
                self._require_owned(split)
                self.progress.hear(split)
            self.heard = True
            self.channel.put(records)
        if not is_plain:
            failures = [(record, describe_error(error)) for record, error in chunk.failures]
            self.channel.put(Batch([], origin=Origin(split, chunk.watermark_ms, chunk.finished, failures)))
        if chunk.position is not None and (records or chunk.position != self.progress.positions.get(split)):
            self.progress.set_position(split, chunk.position)
        if chunk.finished:
            self.progress.finish_split(split)
        return records.weight if records else 0

    def _batch_of(self, chunk: Chunk[Any]) -> Batch:
        values: Any = list(chunk.records) if chunk.frame is None else chunk.frame
        timestamps: Any = None if chunk.timestamps is None else list(chunk.timestamps)
        keys = [chunk.split] * len(values) if self._deals_by_split else None
        origin = Origin(chunk.split)
        if isinstance(chunk, IdentifiedChunk):
            now_ms = self._context.clock.now_ms()
            values = list(zip(chunk.ids, values))
            origin = Origin(chunk.split, ids_ms=(now_ms, now_ms + chunk.remember_ms))
        batch = (Batch if chunk.frame is None else Frame)(values, timestamps, keys, None, origin)
        return all_at(batch, self._context.clock.now_ms()) if self._stamps else batch
