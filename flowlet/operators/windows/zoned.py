"""Calendar windows in each key's own zone."""

from datetime import tzinfo
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.core.batch import Batch
from flowlet.core.results import WindowResult
from flowlet.state.timers import Due, TimerQueue
from flowlet.windows import Calendar

from ..base import Context
from ..fold import fold
from ..key_by import keys_of
from ..key_zones import KeyZones, NoZone
from .base import WindowOperator
from .panes import Panes


class ZonedWindows(WindowOperator):
    """They fire once. Each is a timer, since a table for each end would give a checkpoint dozens for every period."""

    def __init__(self, context: Context, assigner: Calendar, aggregator: Aggregation) -> None:
        super().__init__(context, aggregator)
        self._zones = KeyZones(context, assigner)
        # {(end, key): accumulator}
        self._windows = context.state.table("windows", TimerQueue)

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        self._windows.look()

    def next_due(self) -> int:
        return self._windows.next_ms

    def process(self, batch: Batch, port: int) -> None:
        assert batch.timestamps is not None
        dues: list[Due] = []
        late: list[int] = []
        failed: list[int] = []
        window_of, columns = self._zones.window_of, zip(keys_of(batch), batch.timestamps, self._watermarks_of(batch))
        for index, (key, time, watermark) in enumerate(columns):
            try:
                end = window_of(key, time, watermark)[1]
            except NoZone as failure:
                self.guard.reject(batch.values[index], failure.error)
                failed.append(index)
            else:
                if end > watermark:
                    dues.append((end, key))
                else:
                    late.append(index)
        windows = self._windows
        fold(self._aggregator, windows, batch.without(late + failed).with_keys(dues), self.guard)
        changed = windows.changed
        for due in dict.fromkeys(dues):
            if due in changed:  # A fold writes there directly, which schedules nothing.
                windows.put(due, changed[due])
        self._divert(batch.pick(late))

    def advance(self, watermark: int, limit: int) -> bool:
        windows = self._windows
        entries: list[tuple[Any, Any]] = []
        ends: list[int] = []
        while (due := windows.due_by(watermark)) is not None and len(entries) < limit:
            entries.append((due[1], windows.peek(due)))
            ends.append(due[0])
            windows.delete(due)
        shown, values = self.guard.apply(self._aggregator.result, Batch(entries, ends), [entry[1] for entry in entries])
        results: list[WindowResult[Any, Any]] = []
        for (key, _), end, value in zip(shown.values, shown.timestamps or (), values):
            start, _, tz = self._zones.ending_at(key, end)
            results.append(WindowResult(key, value, start, end, "on_time", False, tz))
        self._emit_on_time(results)
        if due is not None:
            return False
        self._zones.forget(watermark)
        return super().advance(watermark, limit)


class ZonedPanes(Panes):
    def __init__(self, context: Context, assigner: Calendar, **options: Any) -> None:
        super().__init__(context, **options)
        self._zones = KeyZones(context, assigner)

    def advance(self, watermark: int, limit: int) -> bool:
        if done := super().advance(watermark, limit):
            self._zones.forget(watermark - self._lateness)
        return done

    def _take(self, key: Any, record: Any, time: int) -> bool:
        expired = self._now - self._lateness
        try:
            start, end, _ = self._zones.window_of(key, time, expired)
        except NoZone as failure:
            self.guard.reject(record, failure.error)
            return True
        if end > expired:
            self._add(key, start, end, record, time)
        return end > expired

    def _zone_of(self, key: Any, end: int) -> tzinfo:
        return self._zones.ending_at(key, end)[2]
