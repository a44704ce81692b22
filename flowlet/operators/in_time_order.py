"""Holds records until the watermark reaches them, and so sorts them by event time."""

from typing import Any

from flowlet.core.batch import Batch
from flowlet.state.timelines import Timelines
from flowlet.state.timers import TimerQueue

from .base import Context, Operator
from .key_by import keys_of
from .late import divert_late

# A timer is stored and released whole. Stored state depends on this number.
_MOST_IN_A_TIMER = 8


class InTimeOrder(Operator):
    """A key has a timer for each distinct time, which holds its first few records. More wait in the key's timeline.

    A full timer whose records have left stays, empty, until the timeline has no more of that time.

    All keys together leave in time order. So each record can have its own time for a watermark, which makes none late
    and does not depend on the watermarks that happened to release it.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # Of `(time, record)`.
        self._waiting = Timelines(context.state.table, "waiting")
        # {(time, key): a tuple of records}
        self._due = context.state.table("agenda", TimerQueue)

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        self.has_work = self._due.look() <= self.watermark

    def next_due(self) -> int:
        return self._due.next_ms

    def process(self, batch: Batch, port: int) -> None:
        assert batch.timestamps is not None
        watermarks = batch.watermarks or [self.watermark] * len(batch)
        peek, put, late = self._due.peek, self._due.put, []
        for index, (record, key, time) in enumerate(zip(batch.values, keys_of(batch), batch.timestamps)):
            if time < watermarks[index]:
                late.append(index)
            elif (ties := peek(due := (time, key))) is None:
                put(due, (record,))
            elif 0 < len(ties) < _MOST_IN_A_TIMER:
                put(due, (*ties, record))
            else:
                self._waiting.add(key, (time, record))
        if late:
            divert_late(self.context, batch.pick(late), [watermarks[index] for index in late])
        self.has_work = self._due.next_ms <= self.watermark

    def advance(self, watermark: int, limit: int) -> bool:
        queue, take = self._due, self._waiting.take_before
        records: list[Any] = []
        times: list[int] = []
        keys: list[Any] = []
        while (due := queue.due_by(watermark)) is not None and len(records) < limit:
            time, key = due
            if not (ties := queue.peek(due)):
                entries, more = take(key, time + 1, limit - len(records))
                ties = [entry[1] for entry in entries]
            elif more := len(ties) == _MOST_IN_A_TIMER:
                queue.put(due, ())
            for record in ties:
                records.append(record)
                times.append(time)
                keys.append(key)
            if not more:
                queue.delete(due)
        self.outputs.emit(Batch(records, times, keys, times if self.context.watermarks_wanted else None))
        if due is None:
            super().advance(watermark, limit)
        self.has_work = queue.next_ms <= self.watermark
        return due is None

    def work(self, limit: int) -> None:
        """A record that comes exactly at the watermark is due at once."""
        self.advance(self.watermark, limit)
