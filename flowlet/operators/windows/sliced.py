"""Windows that keep one table for each slice of time, and no timer for any key."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import tzinfo
from operator import gt, not_
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.core.batch import Batch
from flowlet.core.results import WindowResult
from flowlet.state.timers import NEVER
from flowlet.windows import Tumbling, window_finder

from ..base import Context
from ..fold import fold, fold_inputs, inputs_of
from .base import WindowOperator

# Up to this many slices, a pass over the batch for each is quicker than sorting its records out one by one.
_FEW_SLICES = 4


class SlicedWindows(WindowOperator):
    """Firing can wait for the end of a batch, because each record's own watermark says which windows it missed."""

    def __init__(self, context: Context, aggregator: Aggregation) -> None:
        super().__init__(context, aggregator)
        self._slices = context.state.slices("windows")
        # Many small windows leave as one batch.
        self._fired: list[WindowResult[Any, Any]] = []

    def _slice_of(self, time: int) -> tuple[int, int]:
        raise NotImplementedError

    def _first_end(self, time: int) -> int:
        """The end of the first window that holds this time."""
        raise NotImplementedError

    def _take_behind(self, behind: Batch) -> None:
        """Is given the records whose first window has closed."""
        raise NotImplementedError

    def _fire_some(self, limit: int) -> int:
        """Works on the window that is due next, and returns how much of `limit` that took."""
        raise NotImplementedError

    def advance(self, watermark: int, limit: int) -> bool:
        while (due := self.next_due() <= watermark) and limit > 0:
            limit -= self._fire_some(limit) + 1
        if self._fired:
            self._emit_on_time(self._fired)
            self._fired = []
        return not due and super().advance(watermark, limit)

    def process(self, batch: Batch, port: int) -> None:
        assert batch.timestamps is not None
        earliest, latest = batch.bounds or (min(batch.timestamps), max(batch.timestamps))
        if self._first_end(earliest) <= (batch.watermarks[-1] if batch.watermarks else self.watermark):
            behind = [
                index
                for index, (time, watermark) in enumerate(zip(batch.timestamps, self._watermarks_of(batch)))
                if time < watermark and self._first_end(time) <= watermark
            ]
            self._take_behind(batch.pick(behind))
            batch = batch.without(behind)
        self._add(batch, earliest, latest)

    def _add(self, batch: Batch, earliest: int, latest: int) -> None:
        if not (times := batch.timestamps):
            return
        aggregator, guard = self._aggregator, self.guard
        start, first_end = self._slice_of(earliest)
        if latest - start >= _FEW_SLICES * (first_end - start):
            for end, indices in self._indices_by_slice(times).items():
                fold(aggregator, self._slices.at(end), batch.pick(indices), guard)
            return
        batch, inputs = inputs_of(aggregator, batch, guard)
        for end, mask in self._masks(batch.timestamps or [], first_end, latest):
            if any(mask) if mask is not None else inputs:
                fold_inputs(aggregator, self._slices.at(end), batch, inputs, guard, mask)

    def _masks(self, times: list[int], end: int, latest: int) -> Iterator[tuple[int, list[bool] | None]]:
        """Which records belong to each slice, from the one with this end on. None stands for all."""
        not_yet: list[bool] | None = None
        while end <= latest:
            later = [time >= end for time in times]
            yield end, list(map(not_, later) if not_yet is None else map(gt, not_yet, later))
            not_yet, end = later, self._slice_of(end)[1]
        yield end, not_yet

    def _indices_by_slice(self, times: list[int]) -> dict[int, list[int]]:
        by_end: dict[int, list[int]] = defaultdict(list)
        start = end = 0
        for index, time in enumerate(times):
            if not start <= time < end:
                start, end = self._slice_of(time)
            by_end[end].append(index)
        return by_end

    def _show(
        self, entries: list[tuple[Any, Any]], result: Callable[[Any], Any], start: int, end: int, tz: tzinfo | None
    ) -> None:
        _, results = self.guard.apply(
            lambda entry: WindowResult(entry[0], result(entry[1]), start, end, "on_time", False, tz), Batch(entries)
        )
        self._fired += results


class TumblingWindows(SlicedWindows):
    """They fire once, and each is one slice."""

    def __init__(self, context: Context, assigner: Tumbling, aggregator: Aggregation) -> None:
        super().__init__(context, aggregator)
        self._windows_of, self._tz = window_finder(assigner), assigner.tz

    def next_due(self) -> int:
        return self._slices.times[0] if self._slices.times else NEVER

    def _fire_some(self, limit: int) -> int:
        end = self.next_due()
        entries, complete = self._slices.tables[end].scan(limit)
        self._show(entries, self._aggregator.result, *self._slice_of(end - 1), self._tz)
        if not complete:
            return limit
        self._slices.drop(end)
        return len(entries)

    def _slice_of(self, time: int) -> tuple[int, int]:
        return self._windows_of(time)[0]

    def _first_end(self, time: int) -> int:
        return self._slice_of(time)[1]

    def _take_behind(self, behind: Batch) -> None:
        self._divert(behind)
