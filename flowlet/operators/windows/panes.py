"""Windows with any trigger, lateness and accumulation: one pane for each key and window, and timers for it."""

from datetime import tzinfo
from heapq import heappop, heappush
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.agg.reduce import private_copy
from flowlet.core.batch import Batch
from flowlet.core.results import Timing, WindowResult
from flowlet.core.times import EARLIEST_MS, LATEST_MS
from flowlet.state.timers import NEVER, TimerTable
from flowlet.triggers import Count, Every, Repeating
from flowlet.windows import ALL_TIME

from ..base import Context
from ..key_by import keys_of
from .base import Firing, WindowOperator, repeatable_result

# Its start; its accumulator; how many of its records it has not shown; when its Every trigger is due, or None;
# and the `(value, start, end, timing)` of each result that its next one retracts.
Pane = tuple[int, Any, int, int | None, tuple[Any, ...]]

_LARGEST_HEAP_SEARCHED = 64


class Panes(WindowOperator):
    """A subclass says which panes a record goes to."""

    # Whether a pane's start and end are times. Otherwise it ends with the input, unless the subclass closes it.
    _bounded = True
    _tz: tzinfo | None = None

    def __init__(
        self, context: Context, aggregator: Aggregation, firing: Firing, timed: bool, on_the_clock: bool
    ) -> None:
        """`on_the_clock` says that its watermark is the processing time."""
        super().__init__(context, aggregator)
        self._early, self._late, self._lateness = firing.early, firing.late, firing.lateness_ms
        self._fires_at_end = firing.at_the_end
        self._accumulation = firing.accumulation
        self._timed = timed
        self._result = repeatable_result(aggregator)
        # All are filed under `(time, key)`. A pane's time is its end, and an Every timer has a heap of panes' ends.
        self._panes = context.state.table("panes", TimerTable)
        self._ends = context.state.table("ends", TimerTable)
        self._event_timers = context.state.table("event timers", TimerTable)
        self._clock_timers = context.state.table("clock timers", TimerTable)
        self._timers = {"event": self._event_timers, "processing": self._event_timers}
        if not on_the_clock:
            self._timers["processing"] = self._clock_timers
        # The watermark at the record or timer in hand, and one that is no later than `next_due`.
        self._now = self._soonest = self.watermark
        self._results: list[WindowResult[Any, Any]] = []
        self._times: list[int] = []
        self._watermarks: list[int] = []

    def _take(self, key: Any, record: Any, time: int) -> bool:
        """Adds a record to its panes, unless it is late for all of them."""
        raise NotImplementedError

    def _zone_of(self, key: Any, end: int) -> tzinfo | None:
        return self._tz

    # What the task calls

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        self._flush()

    def next_due(self) -> int:
        return min(_first_time(self._panes, self._lateness), _first_time(self._ends), _first_time(self._event_timers))

    def owes_output(self) -> bool:
        return self.next_due() <= (NEVER - 1 if self._bounded else LATEST_MS)

    def process(self, batch: Batch, port: int) -> int | None:
        times = batch.timestamps or [0] * len(batch)
        late: list[int] = []
        limit, taken = self.context.batch_size, None
        for index, (key, record, time, watermark) in enumerate(
            zip(keys_of(batch), batch.values, times, self._watermarks_of(batch))
        ):
            if watermark >= self._soonest:
                limit = self._fire_due(watermark, limit)
                if watermark >= self._soonest:
                    taken = index
                    break
            self._now = watermark
            if not self._take(key, record, time):
                late.append(index)
        self._flush()
        self._divert(batch.pick(late))
        return taken

    def advance(self, watermark: int, limit: int) -> bool:
        if watermark >= self._soonest:
            self._fire_due(watermark, limit)
            self._flush()
        return watermark < self._soonest and super().advance(watermark, limit)

    def work(self, limit: int) -> None:
        now, self._now = self.context.clock.now_ms(), self.watermark
        for _ in range(limit):
            if _first_time(self._clock_timers) > now:
                break
            self._ring(self._clock_timers, max(self.watermark, EARLIEST_MS))
        self._flush()

    # Adding

    def _add(self, key: Any, start: int, end: int, record: Any, time: int) -> bool:
        """Adds a record to one pane, and says whether that worked."""
        pane = self._panes.get((end, key))
        try:
            accumulator = self._aggregator.create() if pane is None else pane[1]
            accumulator = self._aggregator.add_at(accumulator, record, time)
        except Exception as error:
            self.guard.reject(record, error)
            return False
        if pane is None:
            self._open(key, end)
            self._added(key, end, (start, accumulator, 1, None, ()), time)
        else:
            self._added(key, end, (start, accumulator, pane[2] + 1, pane[3], pane[4]), time)
        return True

    def _open(self, key: Any, end: int) -> None:
        if self._lateness and self._fires_at_end and self._now < end:
            self._ends.put((end, key), None)
        self._soonest = min(self._soonest, end)

    def _added(self, key: Any, end: int, pane: Pane, time: int) -> None:
        """Stores a pane that has a new record, and asks its trigger."""
        trigger = self._trigger_for(end)
        if isinstance(trigger, Count):
            if pane[2] >= trigger.n:
                pane = self._show(key, end, pane, self._phase_of(end), time)
        elif trigger is not None:
            by_clock = self._timers[trigger.time] is self._clock_timers
            now = self.context.clock.now_ms() if by_clock else max(time, self._now)
            pane = self._arm(key, end, pane, trigger, now - now % trigger.duration_ms + trigger.duration_ms)
        self._panes.put((end, key), pane)

    def _trigger_for(self, end: int) -> Repeating | None:
        return self._early if self._now < end else self._late

    def _phase_of(self, end: int) -> Timing:
        return "early" if self._now < end else "late"

    # Timers

    def _arm(self, key: Any, end: int, pane: Pane, trigger: Every, due: int) -> Pane:
        if pane[3] is not None and pane[3] <= due:
            return pane
        self._disarm(key, end, pane)
        timers = self._timers[trigger.time]
        ends = timers.get((due, key), [])
        heappush(ends, end)
        timers.put((due, key), ends)
        if timers is self._event_timers:
            self._soonest = min(self._soonest, due)
        return pane[0], pane[1], pane[2], due, pane[4]

    def _disarm(self, key: Any, end: int, pane: Pane) -> None:
        if (due := pane[3]) is None:
            return
        trigger = self._trigger_for(end)
        assert isinstance(trigger, Every)
        timers = self._timers[trigger.time]
        ends = timers.get((due, key))
        _cancel(ends, end)
        if not ends:
            timers.delete((due, key))

    def _fire_due(self, watermark: int, limit: int) -> int:
        """Returns what is left of `limit`. At one instant, panes expire, then end, and then Every comes."""
        while (time := self.next_due()) <= watermark and limit > 0:
            limit -= 1
            self._now = time - 1
            if (due := self._panes.first()) and due[0] + self._lateness == time:
                self._expire(due[1], due[0], min(time, ALL_TIME[1]) - 1)
            elif (due := self._ends.first()) and due[0] == time:
                self._ends.delete(due)
                self._panes.put(due, self._show(due[1], time, self._panes.peek(due), "on_time", time - 1))
            else:
                self._ring(self._event_timers, time - 1, passed=time)
        self._soonest = time
        return limit

    def _ring(self, timers: TimerTable, result_time: int, passed: int | None = None) -> None:
        """Shows the first pane of the first timer."""
        due = timers.first()
        assert due is not None
        key, end = due[1], timers.peek(due)[0]
        timing = "on_time" if passed == end else self._phase_of(end)
        self._panes.put((end, key), self._show(key, end, self._panes.peek((end, key)), timing, result_time))

    # Showing

    def _expire(self, key: Any, end: int, result_time: int) -> None:
        pane = self._panes.peek((end, key))
        if self._lateness:
            if pane[2]:
                self._show(key, end, pane, "late", result_time)
        elif pane[2] or self._fires_at_end:
            self._show(key, end, pane, "on_time", result_time)
        self._panes.delete((end, key))

    def _show(self, key: Any, end: int, pane: Pane, timing: Timing, time: int) -> Pane:
        """Emits a pane, and returns what is to be kept of it. `time` is for a pane that has no end in time."""
        self._disarm(key, end, pane)
        start, accumulator, unshown, _, shown = pane
        discarding = self._accumulation == "discarding"
        if discarding and not unshown:
            return pane
        bounds, tz = (start, end) if self._bounded else ALL_TIME, self._zone_of(key, end)
        try:
            value = self._result(accumulator)
            retractable = ((private_copy(value), *bounds, timing),) if self._accumulation == "retracting" else ()
        except Exception as error:
            self.guard.reject((key, accumulator), error)
        else:
            for old in shown:
                self._collect(WindowResult(key, old[0], old[1], old[2], old[3], True, tz), time)
            self._collect(WindowResult(key, value, *bounds, timing, False, tz), time)
            shown = retractable
        return start, self._aggregator.create() if discarding else accumulator, 0, None, shown

    def _collect(self, result: WindowResult[Any, Any], time: int) -> None:
        self._results.append(result)
        self._times.append(result.end_ms - 1 if self._bounded else time)
        self._watermarks.append(self._now if self._bounded else min(self._now, LATEST_MS))

    def _flush(self) -> None:
        due = self._clock_timers.first()
        self.alarm_ms = None if due is None else due[0]
        watermarks = self._watermarks if self._timed and self.context.watermarks_wanted else None
        self.outputs.emit(Batch(self._results, self._times if self._timed else None, None, watermarks))
        self._results, self._times, self._watermarks = [], [], []


def _cancel(ends: list[int], end: int) -> None:
    """In a large heap an end is cancelled by a second copy, and the two go when they come to the top."""
    if len(ends) <= _LARGEST_HEAP_SEARCHED:
        ends.remove(end)
        ends.sort()
    else:
        heappush(ends, end)
    while len(ends) > 1 and ends[0] == min(ends[1:3]):
        heappop(ends)
        heappop(ends)


def _first_time(table: TimerTable, later_by: int = 0) -> int:
    due = table.first()
    return NEVER if due is None else due[0] + later_by
