"""Calendar windows in each key's own zone."""

from collections import defaultdict
from datetime import tzinfo
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.core.batch import Batch
from flowlet.core.results import WindowResult
from flowlet.state.timers import NEVER
from flowlet.windows import Calendar

from ..base import Context
from ..fold import fold_scattered, inputs_of
from ..key_by import keys_of
from ..key_zones import KeyZones, NoZone
from .base import WindowOperator
from .panes import Panes


class ZonedWindows(WindowOperator):
    """They fire once. The keys whose windows end together share a table, and none has a timer."""

    def __init__(self, context: Context, assigner: Calendar, aggregator: Aggregation) -> None:
        super().__init__(context, aggregator)
        self._zones = KeyZones(context, assigner)
        self._slices = context.state.slices("windows")

    def next_due(self) -> int:
        return self._slices.times[0] if self._slices.times else NEVER

    def process(self, batch: Batch, port: int) -> None:
        by_end, late, failed = self._sort_out(batch)
        kept, inputs = inputs_of(self._aggregator, batch.without(late + failed), self.guard)
        if len(kept) < len(batch):  # The others have moved up.
            by_end, _, _ = self._sort_out(kept)
        fold_scattered(self._aggregator, self._slices.at, kept, inputs, self.guard, by_end)
        self._divert(batch.pick(late))

    def _sort_out(self, batch: Batch) -> tuple[dict[int, list[int]], list[int], list[int]]:
        """The indices of the records by their window's end, of the late ones, and of those that were given up."""
        assert batch.timestamps is not None
        by_end: dict[int, list[int]] = defaultdict(list)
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
                (by_end[end] if end > watermark else late).append(index)
        return by_end, late, failed

    def advance(self, watermark: int, limit: int) -> bool:
        results: list[WindowResult[Any, Any]] = []
        while (end := self.next_due()) <= watermark and limit > 0:
            entries, complete = self._slices.tables[end].scan(limit)
            shown, values = self.guard.apply(self._aggregator.result, Batch(entries), [entry[1] for entry in entries])
            for (key, _), value in zip(shown.values, values):
                start, _, tz = self._zones.ending_at(key, end)
                results.append(WindowResult(key, value, start, end, "on_time", False, tz))
            if complete:
                self._slices.drop(end)
            limit -= len(entries) + 1 if complete else limit
        self._emit_on_time(results)
        if end <= watermark:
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
