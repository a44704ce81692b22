"""Which panes a record goes to, for each kind of window in time."""

from typing import Any

from flowlet.state.table import StateTable
from flowlet.state.timelines import Timelines
from flowlet.triggers import Every
from flowlet.windows import Calendar, Global, Session, Sliding, Tumbling, window_finder

from ..base import Context
from .merging import MOST_JOINED, merged_with
from .panes import Pane, Panes


class FixedPanes(Panes):
    """Windows that follow from a record's time alone."""

    def __init__(self, context: Context, assigner: Tumbling | Calendar | Sliding | Global, **options: Any) -> None:
        super().__init__(context, **options)
        self._windows_of = window_finder(assigner)
        self._bounded = not isinstance(assigner, Global)
        self._tz = assigner.tz if isinstance(assigner, Tumbling | Calendar) else None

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
        # The `(end, start)` of each key's panes.
        self._spans = Timelines(context.state.table, "pane spans")
        # The first release kept a list of `(start, end)` for each key.
        self._listed = context.state.table("spans", StateTable)

    def _take(self, key: Any, record: Any, time: int) -> bool:
        self._adopt_listed(key)
        start, end = time, time + self._gap
        spans = [span for span in self._spans.starting_at(key, time + 1, MOST_JOINED) if span[1] < end]
        if spans:
            start, end = min(start, spans[0][1]), max(end, spans[-1][0])
        if end + self._lateness <= self._now:
            return False
        joined: dict[int, Pane] = {own_end: self._panes.get((own_end, key)) for own_end, _ in spans}
        parts = [(pane[0], own_end, pane[1]) for own_end, pane in joined.items()]
        try:
            accumulator = merged_with(self._aggregator, parts, self._aggregator.add_at, record, time)
        except Exception as error:
            self.guard.reject(record, error)
            return True
        for own_end in joined:
            self._spans.remove(key, own_end)
        self._spans.add(key, (end, start))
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
        self._adopt_listed(key)
        self._spans.remove(key, end)

    def _adopt_listed(self, key: Any) -> None:
        if not self._listed.empty and (spans := self._listed.peek(key)):
            self._listed.delete(key)
            for start, end in spans:
                self._spans.add(key, (end, start))
