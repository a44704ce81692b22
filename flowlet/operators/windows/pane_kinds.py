"""Which panes a record goes to, for each kind of window."""

from bisect import bisect_left, bisect_right
from functools import reduce
from operator import itemgetter
from typing import Any

from flowlet.state.table import StateTable
from flowlet.triggers import Every
from flowlet.windows import ALL_TIME, Count, Global, Session, Sliding, Tumbling, window_finder

from ..base import Context
from .panes import Pane, Panes


class FixedPanes(Panes):
    """Windows that follow from a record's time alone."""

    def __init__(self, context: Context, assigner: Tumbling | Sliding | Global, **options: Any) -> None:
        super().__init__(context, **options)
        self._windows_of = window_finder(assigner)
        self._bounded = not isinstance(assigner, Global)
        self._tz = assigner.tz if isinstance(assigner, Tumbling) else None

    def _take(self, key: Any, record: Any, time: int) -> bool:
        windows, expired = self._windows_of(time), self._now - self._lateness
        for start, end in windows:
            if end > expired and not self._add(key, start, end, record, time):
                break
        return not windows or windows[-1][1] > expired


class SessionPanes(Panes):
    def __init__(self, context: Context, assigner: Session, **options: Any) -> None:
        super().__init__(context, **options)
        self._gap = assigner.gap_ms
        # The `(start, end)` of each key's panes, in order.
        self._spans = context.state.table("spans", StateTable)

    def _take(self, key: Any, record: Any, time: int) -> bool:
        spans = self._spans.get(key, [])
        start, end = time, time + self._gap
        first = bisect_right(spans, start, key=itemgetter(1))
        last = bisect_left(spans, end, first, key=itemgetter(0))
        if first < last:
            start, end = min(start, spans[first][0]), max(end, spans[last - 1][1])
        if end + self._lateness <= self._now:
            return False
        joined: dict[int, Pane] = {own_end: self._panes.get((own_end, key)) for _, own_end in spans[first:last]}
        aggregator, parts = self._aggregator, [pane[1] for pane in joined.values()]
        try:
            accumulator = parts[0] if len(parts) == 1 else reduce(aggregator.merge, parts, aggregator.create())
            accumulator = aggregator.add_at(accumulator, record, time)
        except Exception as error:
            self.guard.reject(record, error)
            return True
        spans[first:last] = [(start, end)]
        self._spans.put(key, spans)
        self._added(key, end, self._replace(key, joined, start, end, accumulator), time)
        return True

    def _replace(self, key: Any, joined: dict[int, Pane], start: int, end: int, accumulator: Any) -> Pane:
        """One pane for several. It has their records to show, their results to retract, and their soonest timer."""
        trigger, unshown, dues = self._trigger_for(end), 1, []
        shown: tuple[Any, ...] = ()
        for own_end, pane in joined.items():
            unshown, shown = unshown + pane[2], shown + pane[4]
            if pane[3] is not None and self._trigger_for(own_end) is trigger:
                dues.append(pane[3])
            self._disarm(key, own_end, pane)
            self._panes.delete((own_end, key))
            self._ends.delete((own_end, key))
        self._open(key, end)
        merged: Pane = (start, accumulator, unshown, None, shown)
        return self._arm(key, end, merged, trigger, min(dues)) if dues and isinstance(trigger, Every) else merged

    def _expire(self, key: Any, end: int, result_time: int) -> None:
        super()._expire(key, end, result_time)
        spans = self._spans.get(key)
        del spans[0]
        if not spans:
            self._spans.delete(key)


class CountPanes(Panes):
    """A pane's end is the number of its last record, counted from a time that only the end of input reaches."""

    _bounded = False

    def __init__(self, context: Context, assigner: Count, **options: Any) -> None:
        super().__init__(context, **options)
        self._size = assigner.size
        self._every = assigner.every
        self._seen = context.state.table("seen", StateTable)

    def _take(self, key: Any, record: Any, time: int) -> bool:
        seen, every = self._seen.peek(key, 0), self._every
        for last in range(seen - seen % every + every, seen + self._size + 1, every):
            if not self._add(key, 0, ALL_TIME[1] + last, record, time):
                return True
        seen += 1
        self._seen.put(key, seen)
        if seen % every == 0:
            super()._expire(key, ALL_TIME[1] + seen, time)
            if self._size <= every:
                self._seen.delete(key)
        return True

    def _expire(self, key: Any, end: int, result_time: int) -> None:
        """At the end of input, a key's first pane shows its last records, unless a full one has just done that."""
        if self._seen.peek(key, 0) % self._every:
            super()._expire(key, end, result_time)
        else:
            self._disarm(key, end, self._panes.peek((end, key)))
            self._panes.delete((end, key))
        self._seen.delete(key)
