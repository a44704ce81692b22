"""Spans of a time zone's wall clock, which skips and repeats readings."""

from bisect import bisect_left
from collections import deque
from datetime import date, timedelta, tzinfo
from functools import lru_cache
from typing import Literal

from .times import DAY_MS, EARLIEST_MS, EPOCH, LATEST_MS, MILLISECOND, to_datetime
from .zones import NEARBY

Unit = Literal["day", "week", "month", "quarter", "year"]

NEARBY_MS = NEARBY // MILLISECOND
_RECENT_SPANS = 16
_REMEMBERED = 4096

_MONTHS = {"month": 1, "quarter": 3, "year": 12}
# 1970 began three days after a Monday.
_DAYS_AND_LEAD = {"day": (1, 0), "week": (7, 3)}
# The calendar repeats after this, which lets a period end beyond the years that `date` has.
_CYCLE_MONTHS, _CYCLE_DAYS = 400 * 12, 146_097


@lru_cache(_REMEMBERED)
def period_on(unit: Unit, day: int) -> int:
    """The number of the period that has this day. Both count from the start of 1970."""
    if unit in _DAYS_AND_LEAD:
        days, lead = _DAYS_AND_LEAD[unit]
        return (day + lead) // days
    cycles, day = divmod(day, _CYCLE_DAYS)
    moment = EPOCH + timedelta(days=day)
    return (cycles * _CYCLE_MONTHS + (moment.year - EPOCH.year) * 12 + moment.month - 1) // _MONTHS[unit]


@lru_cache(_REMEMBERED)
def first_reading(unit: Unit, period: int) -> int:
    """What a clock reads as the period begins. In UTC that is also the time."""
    if unit in _DAYS_AND_LEAD:
        days, lead = _DAYS_AND_LEAD[unit]
        return (period * days - lead) * DAY_MS
    cycles, month = divmod(period * _MONTHS[unit], _CYCLE_MONTHS)
    first = date(EPOCH.year + month // 12, month % 12 + 1, 1)
    return (cycles * _CYCLE_DAYS + (first - EPOCH.date()).days) * DAY_MS


class _LocalClock:
    def __init__(self, tz: tzinfo) -> None:
        self.tz = tz

    def _cuts_at(self, reading: int, size_ms: int) -> list[int]:
        before, after = self._shift(reading - NEARBY_MS), self._shift(reading + NEARBY_MS)
        instants = [reading - shift for shift in (before, after) if self._shift(reading - shift) == shift]
        if not instants:  # The clock jumps over this reading, so the cut is at the jump.
            around = range(reading - after, reading - before + 1)
            return [around[bisect_left(around, after, key=self._shift)]]
        # An hour that is repeated is two hours, but a day whose midnight is repeated is one day.
        return instants if size_ms <= before - after else instants[:1]

    def _shift(self, time: int) -> int:
        offset = to_datetime(min(max(time, EARLIEST_MS), LATEST_MS), self.tz).utcoffset()
        return (offset or timedelta()) // MILLISECOND


class LocalGrid(_LocalClock):
    """Cuts time wherever the local clock reads `offset_ms` past a multiple of `size_ms`."""

    def __init__(self, size_ms: int, offset_ms: int, tz: tzinfo) -> None:
        super().__init__(tz)
        self._size = size_ms
        self._offset = offset_ms
        self._recent: deque[tuple[int, int]] = deque(maxlen=_RECENT_SPANS)

    def span_of(self, time: int) -> tuple[int, int]:
        for span in self._recent:
            if span[0] <= time < span[1]:
                return span
        size = self._size
        shifts = {self._shift(time + step) for step in (-NEARBY_MS, 0, NEARBY_MS)}
        floors = {time + shift - (time + shift - self._offset) % size for shift in shifts}
        readings = {floor + size * step for floor in floors for step in (-1, 0, 1, 2)}
        cuts = [cut for reading in readings for cut in self._cuts_at(reading, size)]
        span = max(cut for cut in cuts if cut <= time), min(cut for cut in cuts if cut > time)
        self._recent.appendleft(span)
        return span


class LocalCalendar(_LocalClock):
    """A period begins when the local clock first reaches it, so one that the clock skips is empty."""

    def __init__(self, unit: Unit, tz: tzinfo) -> None:
        super().__init__(tz)
        self._unit: Unit = unit
        self.start_of = lru_cache(_REMEMBERED)(self._start_of)

    def period_of(self, time: int) -> int:
        period = period_on(self._unit, time // DAY_MS)
        while time < self.start_of(period):
            period -= 1
        while time >= self.start_of(period + 1):
            period += 1
        return period

    def span_of(self, time: int) -> tuple[int, int]:
        period = self.period_of(time)
        return self.start_of(period), self.start_of(period + 1)

    def _start_of(self, period: int) -> int:
        return self._cuts_at(first_reading(self._unit, period), DAY_MS)[0]
