"""Awaits a function for each record, many at once. A checkpoint stores the calls and never waits for them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Generic

from flowlet.core.batch import Batch
from flowlet.core.errors import StateError
from flowlet.core.results import ErrorInfo, describe_error
from flowlet.core.typevars import T
from flowlet.operators.base import Context, Operator
from flowlet.operators.key_by import keys_of
from flowlet.operators.stats import OperatorStats
from flowlet.state import codec

from .backlog import FAILED, SUCCEEDED, UNFINISHED, Backlog, Call, UnorderedBacklog
from .caller import Caller
from .load import Load
from .workers import Workers

# Room for finished calls to wait behind a slow one, and for records to wait behind their key.
_RECORDS_PER_WORKER = 8


class Lanes(Generic[T]):
    """Lets only so many of one key's calls be under way, in the order in which they came.

    What waits for its key waits here, and so takes no worker from other keys.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._under_way: dict[Any, int] = {}
        self._waiting: dict[Any, deque[T]] = {}

    def enter(self, key: Any, item: T) -> bool:
        """Whether the item may start now. If not, a later `leave` returns it."""
        count = self._under_way.get(key, 0)
        if count < self._width:
            self._under_way[key] = count + 1
            return True
        if key not in self._waiting:
            self._waiting[key] = deque()
        self._waiting[key].append(item)
        return False

    def leave(self, key: Any) -> T | None:
        """Ends one of the key's items, and returns the one that starts in its place."""
        if (waiting := self._waiting.get(key)) is not None:
            if len(waiting) == 1:
                del self._waiting[key]
            return waiting.popleft()
        if (count := self._under_way.pop(key)) > 1:
            self._under_way[key] = count - 1
        return None


@dataclass(frozen=True, slots=True)
class Overlap:
    """Which calls run at once, and whether their results keep their order."""

    concurrency: int
    # None on a stream without keys.
    per_key: int | None
    ordered: bool


class MapAsync(Operator):
    def __init__(self, context: Context, caller: Caller, overlap: Overlap) -> None:
        super().__init__(context)
        self._caller = caller
        self._overlap = overlap
        self._lanes: Lanes[Call] | None = None if overlap.per_key is None else Lanes(overlap.per_key)
        self._backlog = Backlog() if overlap.ordered else UnorderedBacklog(by_key=self._lanes is not None)
        self._workers = Workers(self._serve, overlap.concurrency, context.clock, f"flowlet {context.step} worker")
        self._room = max(context.batch_size, _RECORDS_PER_WORKER * overlap.concurrency)
        self._inputs, self._results = Load(context, overlap.concurrency), Load(context, overlap.concurrency)
        self._checkpointing = context.state.scope.store is not None
        # What the last checkpoint was given, while nothing has changed.
        self._unfinished: list[Batch] | None = None

    def process(self, batch: Batch, port: int) -> None:
        self._take(batch, self._encode(batch.values))

    def _encode(self, records: list[Any]) -> list[Any]:
        """Before the call, because the function may change its record, even between a cut and its encoding."""
        if not self._checkpointing:
            return [None] * len(records)
        step = self.context.step
        return [codec.encode(record, step, "input") for record in records]

    def _take(self, batch: Batch, encoded: list[Any]) -> None:
        timestamps, watermarks = batch.timestamps or repeat(None), batch.watermarks or repeat(self.watermark)
        for call in map(Call, batch.values, encoded, timestamps, keys_of(batch), watermarks):
            self._admit(call)
        self._inputs.add_all(list(zip(batch.values, encoded)))
        self._update()

    def advance(self, watermark: int, limit: int) -> bool:
        self.watermark = watermark
        self._pass_watermark()
        return True

    def work(self, limit: int) -> None:
        calls, watermarks = self._backlog.take(limit, self.outputs.watermark)
        self._inputs.remove(len(calls))
        self._results.remove(len(calls))
        failed = [index for index, call in enumerate(calls) if call.status == FAILED]
        for index in failed:
            record, error = calls[index].stored
            self.guard.set_aside(record, ErrorInfo(*error))
        if calls:
            moved = watermarks[-1] > self.outputs.watermark
            results = self._batch(calls, [call.stored for call in calls], watermarks if moved else None)
            self.outputs.emit(results.without(failed))
        self._pass_watermark()
        self._update()
        self.context.host.note_change()

    async def run(self) -> None:
        await self._workers.run()

    def stats(self) -> OperatorStats:
        return super().stats()._replace(concurrency=self._overlap.concurrency, per_key=self._overlap.per_key)

    def unfinished(self) -> list[Batch]:
        if self._unfinished is None:
            calls = list(self._backlog)
            rows = [(call.status, call.stored) for call in calls]
            whole, size = self._batch(calls, rows, [call.watermark for call in calls]), self.context.batch_size
            self._unfinished = [whole.part(start, start + size) for start in range(0, len(calls), size)]
        return self._unfinished

    def passing(self) -> Callable[[], bool]:
        held = set(self._backlog)
        return lambda: self._backlog.oldest not in held

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        for batch in unfinished:
            assert batch.watermarks is not None
            if batch.keys is None and self._lanes is not None:
                step = self.context.step
                raise StateError(
                    f"the checkpoint holds records without keys for step {step!r}, whose stream is now keyed. "
                    f"Let the old program stop cleanly first, or give them up with drop_state=[{step!r}]"
                )
            columns = zip(batch.values, batch.timestamps or repeat(None), keys_of(batch), batch.watermarks)
            for (status, stored), timestamp, key, watermark in columns:
                self._restore(Call(None, stored, timestamp, key, watermark), status)
            self._inputs.add_all(batch.values)
        self._update()

    def _restore(self, call: Call, status: int) -> None:
        if status == FAILED and self.guard.on_error == "fail":  # The step no longer gives records up.
            status, call.stored = UNFINISHED, codec.encode(call.stored[0], self.context.step, "input")
        if status == UNFINISHED:
            call.record = codec.decode(call.stored, self.context.step)
            self._admit(call)
        else:
            call.status = status
            self._results.add(call.stored)
            self._backlog.add(call)
            self._backlog.note_finished(call)

    def _admit(self, call: Call) -> None:
        self._backlog.add(call)
        if self._lanes is None or self._lanes.enter(call.key, call):
            self._workers.submit(call)

    async def _serve(self, call: Call) -> None:
        try:
            result = await self._caller.call(call.record, self.context.clock, self._workers.at_work)
        except Exception as error:
            # At once and not in its turn, so that no later record of its key is started.
            if self.guard.on_error == "fail" or isinstance(error, StateError):
                self.guard.reject(call.record, error)
            described = describe_error(error)
            self._finish(call, FAILED, (call.record, (described.type, described.message, described.traceback)))
        else:
            self._finish(call, SUCCEEDED, result)

    def _finish(self, call: Call, status: int, outcome: Any) -> None:
        call.status, call.stored, call.record = status, outcome, None
        self._backlog.note_finished(call)
        if self._lanes is not None and (successor := self._lanes.leave(call.key)) is not None:
            self._workers.submit(successor)
        if self._unfinished is not None:
            self._unfinished = None
            self.context.host.note_change()
        if not self.has_work and self._backlog.ready:
            self.has_work = True
            self.context.host.wake()
        self._results.add(outcome)
        if self._results.full:
            self._hold_calls()

    def _hold_calls(self) -> None:
        """Results fill the room. The only call worth making is one that they wait for."""
        oldest = self._backlog.oldest
        if self._backlog.ready or oldest is None:
            self._workers.allow(0)
        else:
            self._workers.hurry(oldest)
            self._workers.allow(1)

    def _batch(self, calls: list[Call], values: list[Any], watermarks: list[int] | None) -> Batch:
        timestamps: list[Any] = [call.timestamp for call in calls]
        keys = None if self._lanes is None else [call.key for call in calls]
        return Batch(values, None if None in timestamps else timestamps, keys, watermarks)

    def _pass_watermark(self) -> None:
        """A watermark waits for every record that came before it."""
        oldest = self._backlog.oldest
        self.outputs.advance(self.watermark if oldest is None else oldest.watermark)

    def _update(self) -> None:
        self._unfinished = None
        self.busy = len(self._backlog) > 0
        self.accepting = len(self._backlog) < self._room and not (self._inputs.full or self._results.full)
        self.has_work = self._backlog.ready
        if self._results.full:
            self._hold_calls()
        else:
            self._workers.allow(self._overlap.concurrency)
