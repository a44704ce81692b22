"""Spans of a time zone's wall clock, which skips and repeats readings."""

from bisect import bisect_left
from collections import deque
from datetime import timedelta, tzinfo

from .times import EARLIEST_MS, LATEST_MS, MILLISECOND, to_datetime
from .zones import NEARBY

_NEARBY_MS = NEARBY // MILLISECOND
_REMEMBERED = 16


class LocalGrid:
    """Cuts time wherever the local clock reads `offset_ms` past a multiple of `size_ms`."""

    def __init__(self, size_ms: int, offset_ms: int, tz: tzinfo) -> None:
        self._size = size_ms
        self._offset = offset_ms
        self._tz = tz
        self._recent: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED)

    def span_of(self, time: int) -> tuple[int, int]:
        for span in self._recent:
            if span[0] <= time < span[1]:
                return span
        size = self._size
        shifts = {self._shift(time + step) for step in (-_NEARBY_MS, 0, _NEARBY_MS)}
        floors = {time + shift - (time + shift - self._offset) % size for shift in shifts}
        readings = {floor + size * step for floor in floors for step in (-1, 0, 1, 2)}
        cuts = [cut for reading in readings for cut in self._cuts_at(reading)]
        span = max(cut for cut in cuts if cut <= time), min(cut for cut in cuts if cut > time)
        self._recent.appendleft(span)
        return span

    def _cuts_at(self, reading: int) -> list[int]:
        before, after = self._shift(reading - _NEARBY_MS), self._shift(reading + _NEARBY_MS)
        instants = [reading - shift for shift in (before, after) if self._shift(reading - shift) == shift]
        if not instants:  # The clock jumps over this reading, so the cut is at the jump.
            around = range(reading - after, reading - before + 1)
            return [around[bisect_left(around, after, key=self._shift)]]
        # An hour that is repeated is two hours, but a day whose midnight is repeated is one day.
        return instants if self._size <= before - after else instants[:1]

    def _shift(self, time: int) -> int:
        offset = to_datetime(min(max(time, EARLIEST_MS), LATEST_MS), self._tz).utcoffset()
        return (offset or timedelta()) // MILLISECOND
