"""Calendar windows whose zone is a function of the key."""

from datetime import timezone, tzinfo
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

from flowlet.core.errors import FlowError, brief
from flowlet.core.local_time import NEARBY_MS, LocalCalendar, Unit, first_reading, period_on
from flowlet.core.times import DAY_MS, END_OF_TIME
from flowlet.core.zones import require_zone
from flowlet.windows import Calendar, zone_finder

from .base import Context

# Its start, end and zone.
Window = tuple[int, int, tzinfo]

_REMEMBERED = 4096
# Two zones' dates differ by at most two days, so a window in one can touch a period this far off in the other.
_NEIGHBOURS = 3


class NoZone(Exception):
    """The user's function has failed, which is the record's fault and not the engine's."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class KeyZones:
    """Owns the bounds and zone of each key's windows, from their first record until no zone has their period open.

    The function may change its answer. So a window keeps what it opened with, and a new one is fitted between
    those that its key has: there is one for each period, and no two that are open overlap.
    """

    def __init__(self, context: Context, assigner: Calendar) -> None:
        tz_of = zone_finder(assigner)
        assert tz_of is not None
        self._tz_of, self._unit = tz_of, assigner.unit
        # A period's windows are filed under its end in UTC, and go all at once.
        self._periods = context.state.slices("zones")
        self._calendars: dict[Any, LocalCalendar] = {}

    def window_of(self, key: Any, time: int, expired: int) -> Window:
        """Opens it if need be, unless it ends by `expired`."""
        tables = self._periods.tables
        for filed in _candidates(self._unit, time // DAY_MS):
            if (table := tables.get(filed)) is not None:
                # `get` brings it into memory, where the key's next records find it.
                window: Window | None = tables[filed].get(key) if table.on_disk else table.peek(key)
                if window is not None and window[0] <= time < window[1]:
                    return window
        period, window = self._fitted(key, time)
        if window[1] > expired:
            self._periods.at(_filed(self._unit, period)).put(key, window)
        return window

    def ending_at(self, key: Any, end: int) -> Window:
        """For a window that is open."""
        return self.window_of(key, end - 1, END_OF_TIME)

    def forget(self, expired: int) -> None:
        """All windows that end by then have been emitted for the last time."""
        times = self._periods.times
        while times and times[0] + NEARBY_MS <= expired:
            self._periods.drop(times[0])

    def _fitted(self, key: Any, time: int) -> tuple[int, Window]:
        calendar = self._calendar_of(key)
        period, tables = calendar.period_of(time), self._periods.tables
        # By period: the ends of the key's windows before this time, and the starts of those after it.
        before: dict[int, int] = {}
        after: dict[int, int] = {}
        for near, filed in _neighbours(self._unit, period):
            if (table := tables.get(filed)) is not None and (window := table.peek(key)) is not None:
                if window[1] <= time:
                    before[near], period = window[1], max(period, near + 1)
                else:
                    after[near], period = window[0], min(period, near - 1)
        start = before[period - 1] if period - 1 in before else max([calendar.start_of(period), *before.values()])
        end = after[period + 1] if period + 1 in after else min([calendar.start_of(period + 1), *after.values()])
        return period, (start, end, calendar.tz)

    def _calendar_of(self, key: Any) -> LocalCalendar:
        try:
            answer = self._tz_of(key)
            # Other libraries' zones may have no hash. The calendar keeps such a one alive, and so its id.
            known_as = answer if isinstance(answer, str | ZoneInfo | timezone) else (id(answer),)
            if known_as not in self._calendars:
                if (tz := require_zone(answer, "what a window's tz function returns")) is None:
                    raise FlowError(f"a window's tz function returned {brief(answer)}: return a tzinfo or a name")
                if len(self._calendars) >= _REMEMBERED:
                    self._calendars.clear()
                self._calendars[known_as] = LocalCalendar(self._unit, tz)
        except Exception as error:
            raise NoZone(error) from None
        return self._calendars[known_as]


def _filed(unit: Unit, period: int) -> int:
    return first_reading(unit, period + 1)


@lru_cache(_REMEMBERED)
def _candidates(unit: Unit, day: int) -> list[int]:
    """Where the periods are filed that some zone is in on this day of UTC. The likeliest is first."""
    return list(dict.fromkeys(_filed(unit, period_on(unit, day + step)) for step in (0, 1, -1)))


@lru_cache(_REMEMBERED)
def _neighbours(unit: Unit, period: int) -> list[tuple[int, int]]:
    return [(near, _filed(unit, near)) for near in range(period - _NEIGHBOURS, period + _NEIGHBOURS + 1)]
