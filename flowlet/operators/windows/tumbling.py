"""Tumbling windows that fire once. Each is one slice."""

from flowlet.agg.aggregation import Aggregation
from flowlet.core.batch import Batch
from flowlet.state.timers import NEVER
from flowlet.windows import Tumbling, window_finder

from ..base import Context
from .sliced import SlicedWindows


class TumblingWindows(SlicedWindows):
    def __init__(self, context: Context, assigner: Tumbling, aggregator: Aggregation) -> None:
        super().__init__(context, aggregator)
        self._windows_of, self._tz = window_finder(assigner), assigner.tz

    def next_due(self) -> int:
        return self._slices.times[0] if self._slices.times else NEVER

    def _fire_some(self, limit: int) -> int:
        end = self.next_due()
        entries, complete = self._slices.tables[end].scan(limit)
        self._show(entries, self._aggregator.result, *self._slice_of(end - 1), self._tz)
        if complete:
            self._slices.drop(end)
        return len(entries)

    def _slice_of(self, time: int) -> tuple[int, int]:
        return self._windows_of(time)[0]

    def _first_end(self, time: int) -> int:
        return self._slice_of(time)[1]

    def _take_behind(self, behind: Batch) -> None:
        self._divert(behind)
