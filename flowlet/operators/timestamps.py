"""Reads each record's event time, as epoch milliseconds."""

from datetime import datetime
from decimal import Decimal
from math import isfinite
from numbers import Integral, Real
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.clock import Clock
from flowlet.core.errors import brief, type_name
from flowlet.core.event_time import NANOSECONDS, TimeRules
from flowlet.core.keys import all_ints
from flowlet.core.times import EARLIEST_MS, LATEST_MS, epoch_ms, to_datetime

from .guard import Guard

_MILLISECOND = NANOSECONDS["ms"]


class TimestampReader:
    def __init__(self, time: TimeRules, guard: Guard, clock: Clock) -> None:
        self._time = time
        self._unit = None if time.unit is None else NANOSECONDS[time.unit]
        self._guard = guard
        self._clock = clock
        self._latest = LATEST_MS

    def read(self, batch: Batch) -> Batch:
        """The records that have a usable time, with their times and, unless there are none, the bounds of those."""
        if self._time.max_future_ms is not None:
            self._latest = min(LATEST_MS, self._clock.now_ms() + self._time.max_future_ms)
        column: list[Any]
        if self._time.selector is not None:
            batch, column = self._guard.select(self._time.selector, batch)
        else:
            column = batch.timestamps or [None] * len(batch)
        if self._unit is not None and column and all_ints(column):
            unit = self._unit
            times = column if unit == _MILLISECOND else [number * unit // _MILLISECOND for number in column]
            earliest = min(times)
            # A bool passes for an int in `all_ints`, but is no later than one second.
            usable = earliest > 1000 or (earliest >= EARLIEST_MS and bool not in set(map(type, column)))
            if usable and (latest := max(times)) <= self._latest:
                return Batch(batch.values, times, batch.keys, bounds=(earliest, latest))
        batch, times = self._guard.apply(self._checked_ms, batch, column)
        return Batch(batch.values, times, batch.keys, bounds=(min(times), max(times)) if times else None)

    def _checked_ms(self, time: Any) -> int:
        ms = self._to_ms(time)
        if not EARLIEST_MS <= ms <= LATEST_MS:
            raise ValueError(f"the timestamp {brief(time)} is not in the years 2 to 9998: check EventTime's unit")
        if ms > self._latest:
            raise ValueError(f"the timestamp {to_datetime(ms).isoformat()} is more than max_future ahead of the clock")
        return ms

    def _to_ms(self, time: Any) -> int:
        if isinstance(time, str):
            try:
                time = datetime.fromisoformat(time)
            except ValueError:
                raise ValueError(
                    f"the timestamp {brief(time)} is not ISO 8601, such as '2024-05-01T12:00:00Z': "
                    "give EventTime a function that parses it"
                ) from None
        if isinstance(time, datetime):
            if time.utcoffset() is None:
                raise ValueError(
                    f"the timestamp {time.isoformat()} has no UTC offset: "
                    "give EventTime a function that adds its time zone"
                )
            return epoch_ms(time)
        if time is None:
            fix = "give EventTime a field or function" if self._time.selector is None else "filter it out first"
            raise ValueError(f"the record has no timestamp: {fix}, or set on_error")
        if isinstance(time, bool) or not isinstance(time, Real | Decimal):
            raise TypeError(f"a timestamp is an aware datetime, an ISO 8601 string or a number, not {type_name(time)}")
        if self._unit is None:
            raise ValueError(f"the timestamp {time} is a number: give EventTime unit='s', 'ms', 'us' or 'ns'")
        if isinstance(time, Integral):
            return int(time) * self._unit // _MILLISECOND
        if not isfinite(time):
            raise ValueError(f"the timestamp {time} is not a finite number")
        # Rounded to microseconds first, or 1.001 s would be 1000 ms.
        return round(float(time) * (self._unit / 1000)) // 1000
