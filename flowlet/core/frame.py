"""A batch whose records are the rows of a Polars DataFrame. Polars is imported only once there is one."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from itertools import compress, islice
from typing import TYPE_CHECKING, Any, Self
from zoneinfo import ZoneInfo

from .batch import Batch

if TYPE_CHECKING:
    from polars import DataFrame, Series


class Frame(Batch):
    """`values` is a DataFrame, and its other columns are Series. It stands for the batch that `rows` gives.

    Only keys that a Python function has made are a list, since no Series holds every value as it is.
    """

    __slots__ = ()

    # Each call of Polars costs as much as some thousand rows do, so frames must be far larger than batches.
    # With twice as many, a checkpoint of the frames in flight holds up the event loop for over 5 ms.
    ROWS_PER_CREDIT = 32

    values: Any
    timestamps: Any
    keys: Any
    watermarks: Any

    @property
    def weight(self) -> int:
        return -(-len(self.values) // self.ROWS_PER_CREDIT)

    @property
    def bytes(self) -> int:
        return sum(column.estimated_size() for column in self.columns if not isinstance(column, list | None))

    def rows(self) -> Batch:
        times, keys, watermarks = (
            column if isinstance(column, list | None) else to_list(column) for column in self.columns[1:]
        )
        return Batch(_dicts(self.values), times, keys, watermarks, self.origin, self.bounds)

    def numbered_rows(self) -> Batch:
        """With their indices for keys, so that the rows which get through some Python code can be picked."""
        return self.with_keys(list(range(len(self)))).rows()

    def column(self, path: Sequence[str | int]) -> "Series | None":
        """A field of every row. None if reading it from some row might fail, which only that row can tell."""
        from polars import Struct

        column: Series | None = self.values.get_column(path[0], default=None) if _is_name(path) else None
        for part in path[1:]:
            if column is None or column.dtype != Struct or column.has_nulls() or part not in column.struct.fields:
                return None
            column = column.struct.field(part)
        return column

    def to_stored(self) -> tuple[Any, ...]:
        """Arrow IPC, which any release of Polars reads."""
        sides = (each if isinstance(each, list | None) else _to_ipc(each.to_frame()) for each in self.columns[1:])
        return _to_ipc(self.values), *sides, self.origin and tuple(self.origin)

    def clamped(self, low: int, high: int) -> Self:
        watermarks = self.watermarks
        if watermarks is None or (watermarks[0] >= low and watermarks[-1] <= high):
            return self
        return self.with_watermarks(watermarks.clip(low, max(low, high)))

    def part(self, start: int, stop: int | None = None) -> Self:
        length = None if stop is None else stop - start
        return self._reshape(lambda each: each[start:stop] if isinstance(each, list) else each.slice(start, length))

    def select(self, mask: Any) -> Self:
        """By a Series of booleans."""
        from polars import DataFrame

        def kept(column: Any) -> Any:
            if isinstance(column, DataFrame):  # Its own filter would plan a query.
                return DataFrame([each.filter(mask) for each in column.get_columns()])
            return list(compress(column, mask)) if isinstance(column, list) else column.filter(mask)

        return self._reshape(kept)

    def pick(self, indices: Any) -> Self:
        def picked(column: Any) -> Any:
            return [column[index] for index in indices] if isinstance(column, list) else column[indices]

        return self._reshape(picked) if indices else self.part(0, 0)


def is_expression(value: object) -> bool:
    return "polars" in sys.modules and isinstance(value, sys.modules["polars"].Expr)


def batch_from_stored(stored: tuple[Any, ...]) -> Batch:
    if not isinstance(stored[0], bytes):
        return Batch.from_stored(stored)
    from polars import read_ipc

    sides = [read_ipc(side).to_series() if isinstance(side, bytes) else side for side in stored[1:4]]
    return Frame.from_stored((read_ipc(stored[0]), *sides, stored[4]))


def to_list(column: "Series") -> list[Any]:
    """A time that Python cannot hold, such as one in the year 10000, becomes its text."""
    from polars import Array, List, Struct
    from polars.exceptions import PanicException

    dtype = column.dtype
    if not _has_times(dtype):
        return column.to_list()
    if isinstance(dtype, Struct):
        rows = _dicts(column.struct.unnest())
        return [None if is_null else row for row, is_null in zip(rows, column.is_null())]
    if isinstance(dtype, List | Array):
        lists = column.arr.to_list() if isinstance(dtype, Array) else column
        items = iter(to_list(lists.explode(empty_as_null=False, keep_nulls=False)))
        return [None if length is None else list(islice(items, length)) for length in lists.list.len()]
    with suppress(ValueError, OverflowError, PanicException):
        if (name := getattr(dtype, "time_zone", None)) in (None, "UTC"):
            return column.to_list()
        # Polars would give Python its own reading of the clock, which moves the instant where their rules differ.
        zone = ZoneInfo(str(name))
        return [time and time.astimezone(zone) for time in column.dt.convert_time_zone("UTC").to_list()]
    if len(column) > 1:
        return to_list(column[: len(column) // 2]) + to_list(column[len(column) // 2 :])
    return [f"{column.dtype} {column.to_physical()[0]}"]


def _has_times(dtype: Any) -> bool:
    parts = [field.dtype for field in getattr(dtype, "fields", ())]
    return bool(dtype.is_temporal()) or any(map(_has_times, [dtype.inner] if hasattr(dtype, "inner") else parts))


def _dicts(frame: "DataFrame") -> list[dict[str, Any]]:
    names = frame.columns
    return [dict(zip(names, row)) for row in zip(*map(to_list, frame.get_columns()))]


def _is_name(path: Sequence[str | int]) -> bool:
    return bool(path) and isinstance(path[0], str)


def _to_ipc(frame: "DataFrame") -> bytes:
    frame.write_ipc(buffer := BytesIO())
    return buffer.getvalue()
