"""Windows that keep one table for each slice of time, and no timer for any key."""

from collections.abc import Callable
from datetime import tzinfo
from itertools import chain, starmap
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.core.batch import Batch
from flowlet.core.results import on_time_results
from flowlet.state.timers import NEVER
from flowlet.windows import Calendar, Tumbling

from ..base import Context
from .base import WindowOperator
from .slicing import Slicing, TumblingSlices


class SlicedWindows(WindowOperator):
    """Firing can wait for the end of a batch, because each record's own watermark says which windows it missed."""

    def __init__(self, context: Context, aggregator: Aggregation, slicing: Slicing) -> None:
        super().__init__(context, aggregator)
        self._slicing = slicing
        self._slices = context.state.slices("windows")
        # Keys, values and bounds. Many small windows leave as one batch.
        self._fired: list[tuple[list[Any], list[Any], int, int, tzinfo | None]] = []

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
            # Making results starts the collector, which would keep the firing's own tuples for a full pass.
            self._emit_on_time(list(chain.from_iterable(starmap(on_time_results, self._fired))))
            self._fired = []
        return not due and super().advance(watermark, limit)

    def process(self, batch: Batch, port: int) -> None:
        if behind := self._slicing.fold(self._aggregator, self._slices.at, batch, self.watermark, self.guard):
            self._take_behind(behind)

    def _show(
        self, entries: list[tuple[Any, Any]], result: Callable[[Any], Any], start: int, end: int, tz: tzinfo | None
    ) -> None:
        shown, values = self.guard.apply(result, Batch(entries), [entry[1] for entry in entries])
        self._fired.append(([entry[0] for entry in shown.values], values, start, end, tz))


class TumblingWindows(SlicedWindows):
    """They fire once, and each is one slice."""

    def __init__(self, context: Context, assigner: Tumbling | Calendar, aggregator: Aggregation) -> None:
        super().__init__(context, aggregator, TumblingSlices(assigner))
        self._tz = assigner.tz

    def next_due(self) -> int:
        return self._slices.times[0] if self._slices.times else NEVER

    def _fire_some(self, limit: int) -> int:
        end = self.next_due()
        entries, complete = self._slices.tables[end].scan(limit)
        self._show(entries, self._aggregator.result, *self._slicing.slice_of(end - 1), self._tz)
        if not complete:
            return limit
        self._slices.drop(end)
        return len(entries)

    def _take_behind(self, behind: Batch) -> None:
        self._divert(behind)
