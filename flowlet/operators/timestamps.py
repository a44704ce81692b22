"""Reads each record's event time, as epoch milliseconds."""

import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from math import isfinite
from numbers import Integral, Real
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.clock import Clock
from flowlet.core.errors import StateError, brief, type_name
from flowlet.core.event_time import NANOSECONDS, TimeRules
from flowlet.core.frame import Frame
from flowlet.core.keys import all_ints
from flowlet.core.time_text import PLAIN_INSTANT, parse_datetime
from flowlet.core.times import DAY_MS, EARLIEST_MS, EPOCH, LATEST_MS, MILLISECOND, epoch_ms, to_datetime
from flowlet.core.zones import UnknownZone, in_zone

from .guard import Guard, Misuse

_MILLISECOND = NANOSECONDS["ms"]
_NUMBER = re.compile(r"\s*[-+]?\d{1,30}(\.\d*)?(e[-+]?\d+)?\s*", re.ASCII | re.IGNORECASE)
_NUMBERS = (float, int, Real, Decimal)  # The abstract class is slow to ask.
_MISSING = ("", "NaT", "<NA>")
_YEAR_ONE_MS = epoch_ms(datetime.min.replace(tzinfo=EPOCH.tzinfo))
_UNSET = (
    "stands for a time that was never set, as Go's zero time, .NET's default DateTime and MySQL's zero date do: "
    "have the producer set it, filter such records out first, or set on_error"
)
_TOMBSTONE = (
    "the record is a tombstone (None, which in Kafka and Pulsar deletes a key), so it has no field with a time. Use "
    "the broker's timestamps with EventTime(), filter tombstones out and then call assign_time, or pass on_error='skip'"
)


class TimestampReader:
    def __init__(self, time: TimeRules, guard: Guard, clock: Clock) -> None:
        self._time = time
        self._unit = None if time.unit is None else NANOSECONDS[time.unit]
        self._guard = guard
        self._selecting = _TombstoneGuard(guard)
        self._clock = clock
        self._latest = LATEST_MS

    def read(self, batch: Batch) -> Batch:
        """The records that have a usable time, with their times and, unless there are none, the bounds of those."""
        if self._time.max_future_ms is not None:
            self._latest = min(LATEST_MS, self._clock.now_ms() + self._time.max_future_ms)
        if isinstance(batch, Frame):
            return self._read_frame(batch)
        column: list[Any]
        if self._time.selector is not None:
            batch, column = self._selecting.select(self._time.selector, batch)
        else:
            column = batch.timestamps or [None] * len(batch)
        if self._unit is not None and column and all_ints(column):
            unit = self._unit
            times = column if unit == _MILLISECOND else [number * unit // _MILLISECOND for number in column]
        else:
            times = self._instants(column)
        if times:
            earliest = min(times)
            # A bool passes for an int in `all_ints`, but is no later than one second.
            usable = earliest > 1000 or (earliest >= EARLIEST_MS and bool not in set(map(type, column)))
            if usable and (latest := max(times)) <= self._latest:
                return Batch(batch.values, times, batch.keys, bounds=(earliest, latest))
        batch, times = self._guard.apply(self._checked_ms, batch, column)
        return Batch(batch.values, times, batch.keys, bounds=(min(times), max(times)) if times else None)

    def _read_frame(self, frame: Frame) -> Frame:
        from flowlet.frames.times import stamped, with_times_of

        if (whole := stamped(frame, self._time, self._latest)) is not None:
            return whole
        kept = self.read(frame.numbered_rows())
        return with_times_of(frame.pick(kept.keys), kept)

    def _instants(self, column: list[Any]) -> list[int]:
        """Of plain ISO texts, or of aware datetimes. Empty unless that is what all of them are."""
        if column and type(column[0]) is datetime and set(map(type, column)) == {datetime}:
            with suppress(TypeError, ValueError):
                return [(moment - EPOCH) // MILLISECOND for moment in column]
        if column and type(column[0]) is str and self._time.format is None:
            with suppress(TypeError, ValueError):
                if all(map(PLAIN_INSTANT.fullmatch, column)):
                    return [(moment - EPOCH) // MILLISECOND for moment in map(datetime.fromisoformat, column)]
        return []

    def _checked_ms(self, time: Any) -> int:
        ms = self._to_ms(time)
        if not EARLIEST_MS <= ms <= LATEST_MS:
            raise ValueError(f"the timestamp {brief(time)} {self._why_out_of_range(time, ms)}")
        if ms > self._latest:
            raise ValueError(f"the timestamp {to_datetime(ms).isoformat()} is more than max_future ahead of the clock")
        return ms

    def _to_ms(self, time: Any) -> int:
        moment = time
        if isinstance(time, str):
            if self._unit is not None and self._time.format is None and (number := _NUMBER.fullmatch(time)):
                return self._count_ms(float(time) if number.lastindex else int(time))
            moment = self._parse(time)
        elif not isinstance(time, datetime):
            if isinstance(time, _NUMBERS) and not isinstance(time, bool):
                if self._unit is None and self._time.format is not None and isinstance(time, Integral):
                    return self._to_ms(str(time))
                return self._count_ms(time)
            moment = self._as_datetime(time)
        elif time != time:  # pandas' NaT.
            raise self._missing()
        if moment.utcoffset() is not None:
            return (moment - EPOCH) // MILLISECOND  # type: ignore[no-any-return]
        if not 1 < moment.year < 9999:  # Out of range in any zone.
            return _YEAR_ONE_MS if moment.year == 1 else LATEST_MS + 1
        if self._time.tz is None:
            raise ValueError(
                f"the timestamp {brief(str(time))} has no UTC offset: "
                "give EventTime the zone that it was written in, such as tz='UTC' or tz='Europe/Paris'"
            )
        return epoch_ms(in_zone(moment, self._time.tz))

    def _parse(self, text: str) -> datetime:
        format, tz = self._time.format, self._time.tz
        try:
            return parse_datetime(text, tz) if format is None else format.parse(text, tz)
        except UnknownZone as error:
            problem = f"{error}. Give EventTime the zone that uses it, such as tz='America/Chicago', or a function"
        except (ValueError, OverflowError) as error:
            if text.strip() in _MISSING:
                raise self._missing() from None
            if text.startswith("0000-00-00"):
                raise ValueError(f"the timestamp {brief(text)} {_UNSET}") from None
            if format is not None:
                problem = f"it does not fit EventTime's format={format.format!r}"
            elif _NUMBER.fullmatch(text):
                problem = "it is a number. Give EventTime unit='s', 'ms', 'us' or 'ns', or a format= such as '%Y%m%d'"
            else:
                problem = f"{error}. Give EventTime a format= such as '%d/%m/%Y %H:%M:%S', or a function that reads it"
        raise ValueError(f"the timestamp {brief(text)} cannot be read: {problem}")

    def _as_datetime(self, time: Any) -> datetime:
        if isinstance(time, date):
            return datetime(time.year, time.month, time.day)
        if time is None or (type(time).__name__ in ("datetime64", "NAType") and str(time) in _MISSING):
            raise self._missing()
        if type_name(time) == "numpy.datetime64":
            return parse_datetime(str(time.astype("datetime64[us]")))
        raise TypeError(f"a timestamp is a datetime, a date, text or a number, not {type_name(time)}")

    def _count_ms(self, count: Any) -> int:
        if self._unit is None:
            raise ValueError(f"the timestamp {brief(count)} is a number: give EventTime unit='s', 'ms', 'us' or 'ns'")
        if isinstance(count, Integral):
            return int(count) * self._unit // _MILLISECOND
        if not isfinite(microseconds := float(count) * (self._unit / 1000)):
            raise ValueError(f"the timestamp {count} is not a finite number")
        # Rounded to microseconds first, or 1.001 s would be 1000 ms.
        return round(microseconds) // 1000

    def _missing(self) -> ValueError:
        fix = "give EventTime a field or function" if self._time.selector is None else "filter it out first"
        return ValueError(f"the record has no timestamp: {fix}, or set on_error")

    def _why_out_of_range(self, time: Any, ms: int) -> str:
        if abs(ms - _YEAR_ONE_MS) <= DAY_MS:
            return _UNSET
        if isinstance(time, _NUMBERS) or (self._unit is not None and _NUMBER.fullmatch(str(time))):
            return "is not in the years 2 to 9998: check EventTime's unit"
        return (
            "is not in the years 2 to 9998, and may stand for 'never' or 'unknown': "
            "filter such records out first, or set on_error"
        )


class _TombstoneGuard(Guard):
    """Tells why a selector has failed on a tombstone. A function that copes with one never comes here."""

    def __init__(self, guard: Guard) -> None:
        super().__init__(**vars(guard))

    def reject(self, record: Any, error: Exception) -> None:
        is_tombstone = record is None or getattr(record, "tombstone", None) is True
        if is_tombstone and not isinstance(error, StateError | Misuse):
            explained = ValueError(_TOMBSTONE)
            explained.__cause__, error = error, explained
        super().reject(record, error)
