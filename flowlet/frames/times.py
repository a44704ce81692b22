"""The timestamps and watermarks of a frame."""

from typing import Any

import polars as pl

from flowlet.core.batch import Batch
from flowlet.core.event_time import NANOSECONDS, TimeRules
from flowlet.core.frame import Frame
from flowlet.core.times import EARLIEST_MS

_MILLISECOND = NANOSECONDS["ms"]


def stamped(frame: Frame, time: TimeRules, latest_ms: int) -> Frame | None:
    """None unless every row has a usable time in a column of integers or instants."""
    column: Any = frame.timestamps if time.selector is None else frame.column(time.selector.path)
    if column is None or column.has_nulls():
        return None
    dtype, unit = column.dtype, time.unit
    if isinstance(dtype, pl.Datetime) and (dtype.time_zone or str(time.tz) == "UTC"):
        column, unit = column.to_physical(), dtype.time_unit
    elif not dtype.is_integer() or unit is None:
        return None
    nanoseconds, least, most = NANOSECONDS[unit], column.min(), column.max()
    earliest, latest = (number * nanoseconds // _MILLISECOND for number in (least, most))
    if earliest < EARLIEST_MS or latest > latest_ms or not -(2**63) <= least <= most < 2**63:
        return None
    column = column if column.dtype == pl.Int64 else column.cast(pl.Int64)
    if nanoseconds != _MILLISECOND:
        column = column * 1000 if unit == "s" else column // (_MILLISECOND // nanoseconds)
    return Frame(frame.values, column, frame.keys, bounds=(earliest, latest))


def with_times_of(frame: Frame, rows: Batch) -> Frame:
    times: Any = pl.Series(rows.timestamps, dtype=pl.Int64)
    return Frame(frame.values, times, frame.keys, bounds=rows.bounds)


def repeated(time: int, rows: int) -> pl.Series:
    return pl.Series([time], dtype=pl.Int64).new_from_index(0, rows)


def trail(times: pl.Series, watermark: int, delay_ms: int) -> pl.Series:
    """The split's watermark before each row."""
    earlier = pl.Series([watermark + delay_ms], dtype=pl.Int64).append(times.slice(0, len(times) - 1))
    return earlier.cum_max() - delay_ms
