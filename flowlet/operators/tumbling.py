"""Tumbling event-time windows that fire once: one table for each window, and no timer for any key."""

from typing import Any

from flowlet.agg import Aggregator
from flowlet.core.batch import Batch
from flowlet.core.results import WindowResult
from flowlet.windows import Tumbling

from .base import Context, Operator
from .fold import fold
from .late import divert_late


class TumblingWindows(Operator):
    def __init__(self, context: Context, assigner: Tumbling, aggregator: Aggregator[Any, Any, Any]) -> None:
        super().__init__(context)
        self._size = assigner._size_ms
        self._offset = assigner._offset_ms
        self._aggregator = aggregator
        self._by_end = context.state.slices("windows")

    def owes_output(self) -> bool:
        return bool(self._by_end.times)

    def process(self, batch: Batch, port: int) -> None:
        """Firing can wait for the end of the batch: a record for a window that is due is late either way."""
        assert batch.timestamps is not None
        size, offset = self._size, self._offset
        first_end = self._end_of(min(batch.timestamps))
        last_watermark = self.watermark if batch.watermarks is None else batch.watermarks[-1]
        if last_watermark < first_end and max(batch.timestamps) < first_end:
            fold(self._aggregator, self._by_end.at(first_end), batch, self.guard)
            return
        ends = [time - (time - offset) % size + size for time in batch.timestamps]
        watermarks = batch.watermarks or [self.watermark] * len(ends)
        members: dict[int, list[int]] = {end: [] for end in set(ends)}
        late: list[int] = []
        for index, end in enumerate(ends):
            (members[end] if watermarks[index] < end else late).append(index)
        bare = Batch(batch.values, keys=batch.keys)
        for end, indices in members.items():
            if indices:
                fold(self._aggregator, self._by_end.at(end), bare.pick(indices), self.guard)
        divert_late(self.context, batch.pick(late))

    def advance(self, watermark: int, limit: int) -> bool:
        ends = self._by_end.times
        while ends and ends[0] <= watermark:
            if limit <= 0:
                return False
            entries, complete = self._by_end.tables[ends[0]].scan(limit)
            self._emit(entries, ends[0])
            if not complete:
                return False
            self._by_end.drop(ends[0])
            limit -= len(entries) + 1
        return super().advance(watermark, limit)

    def _end_of(self, time: int) -> int:
        return time - (time - self._offset) % self._size + self._size

    def _emit(self, entries: list[tuple[Any, Any]], end: int) -> None:
        result, start = self._aggregator.result, end - self._size
        _, results = self.guard.apply(
            lambda entry: WindowResult(entry[0], result(entry[1]), start, end), Batch(entries)
        )
        # Later steps see the time just before the window's end, whichever watermark happened to close it.
        self.outputs.advance(end - 1)
        self.outputs.emit(Batch(results, [end - 1] * len(results)))
