"""Aggregates a frame by key and slice of time, into the accumulators that adding its rows would make."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import count
from typing import Any, Protocol

import polars as pl

from flowlet.agg.reductions import Reduction
from flowlet.core.frame import Frame, to_list

# Makes the accumulators of the groups from the columns of the result.
Accumulators = Callable[[pl.DataFrame], list[Any]]

# So a frame's sum has fewer digits than the 28 to which Python rounds.
_MOST_DECIMAL_DIGITS = 20
# More slices than this are looked for only where there are rows.
_FEW_SLICES = 64


class Slices(Protocol):
    def slice_of(self, time: int) -> tuple[int, int]: ...

    def first_end(self, time: int) -> int: ...


class NeedsRows(Exception):
    """Polars might not give what Python does."""


class SlicedFrame:
    """A frame whose rows know their slice of time."""

    def __init__(self, frame: Frame, slices: Slices) -> None:
        self._frame = frame
        self._slices = slices
        times = frame.timestamps
        self._ends = _ends_of(times, slices)
        self._index: pl.Series = pl.Series(self._ends, dtype=pl.Int64).search_sorted(times, "right")

    def take_out_behind(self, watermark: int) -> Frame | None:
        """The rows whose first window had closed before they came."""
        frame, first_ends = self._frame, [self._slices.first_end(end - 1) for end in self._ends]
        watermarks = watermark if frame.watermarks is None else frame.watermarks
        if not (frame.timestamps < watermarks).any():
            return None
        behind = pl.Series(first_ends, dtype=pl.Int64).gather(self._index) <= watermarks
        self._frame, self._index = frame.select(~behind), self._index.filter(~behind)
        return frame.select(behind)

    def partials(self, reduction: Reduction | None) -> list[tuple[int, list[Any], list[Any]]]:
        """Each slice's end, its keys in the order in which they came, and their accumulators."""
        if reduction is None:
            raise NeedsRows
        query = _Query(self._frame)
        accumulators_of = query.add(reduction)
        keys, keys_of = _numbered(self._frame)
        groups = query.run(self._index, keys)
        slices, all_keys, accumulators = groups["slice"].to_list(), keys_of(groups["key"]), accumulators_of(groups)
        cuts = [bisect_left(slices, index) for index in range(len(self._ends) + 1)]
        spans = zip(self._ends, cuts, cuts[1:])
        return [(end, all_keys[start:stop], accumulators[start:stop]) for end, start, stop in spans if start < stop]

    def rows_in(self, end: int) -> Frame:
        return self._frame.select(self._index == self._ends.index(end))


def _ends_of(times: pl.Series, slices: Slices) -> list[int]:
    earliest: Any = times.min()
    latest: Any = times.max()
    start, end = slices.slice_of(earliest)
    ends = [end]
    if latest - start < _FEW_SLICES * (end - start):
        while ends[-1] <= latest:
            ends.append(slices.slice_of(ends[-1])[1])
        return ends
    for time in times.unique().sort().to_list():
        if time >= ends[-1]:
            ends.append(slices.slice_of(time)[1])
    return ends


def _numbered(frame: Frame) -> tuple[pl.Series, Callable[[pl.Series], list[Any]]]:
    """The keys as a column to group by, and the way back."""
    if isinstance(frame.keys, pl.Series):
        return frame.keys, to_list
    if frame.keys is None:
        return pl.Series([0]).new_from_index(0, len(frame)), lambda groups: [None] * len(groups)
    keys, firsts = frame.keys, dict[Any, int]()
    numbers = pl.Series(list(map(firsts.setdefault, keys, count())), dtype=pl.Int64)
    return numbers, lambda groups: [keys[index] for index in groups]


class _Query:
    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._inputs: list[pl.Series] = []
        self._outputs: list[pl.Expr] = []
        self._names = map(str, count())

    def add(self, reduction: Reduction) -> Accumulators:
        kind, path, parts = reduction
        if kind == "fields":
            makers = [self.add(part) for part in parts]
            return lambda groups: list(zip(*[make(groups) for make in makers]))
        if kind == "count":
            return self._output(pl.len())
        column = self._frame.column(path)
        if column is None or not (column.dtype.is_numeric() or column.dtype == pl.Null):
            raise NeedsRows
        if kind in ("min", "max"):
            # NaN is above every number, and `min` passes over it unless there is nothing else.
            value = self._input(column)
            return self._output(value.min() if kind == "min" else value.nan_max())
        value = self._input(_widened(column))
        if kind == "sum":
            return self._output(pl.when(value.count() > 0).then(value.sum()) if column.has_nulls() else value.sum())
        sums, counts = self._output(value.sum()), self._output(value.count())
        return lambda groups: [(total if seen else 0, seen) for total, seen in zip(sums(groups), counts(groups))]

    def run(self, slices: pl.Series, keys: pl.Series) -> pl.DataFrame:
        columns = pl.DataFrame([slices.alias("slice"), keys.alias("key"), *self._inputs]).lazy()
        groups = columns.group_by("slice", "key", maintain_order=True).agg(self._outputs)
        return groups.sort("slice", maintain_order=True).collect(engine="in-memory")

    def _input(self, column: pl.Series) -> pl.Expr:
        self._inputs.append(column.alias(name := next(self._names)))
        return pl.col(name)

    def _output(self, expression: pl.Expr) -> Accumulators:
        self._outputs.append(expression.alias(name := next(self._names)))
        return lambda groups: groups[name].to_list()


def _widened(column: pl.Series) -> pl.Series:
    """In a type that holds its sum. Polars would wrap integers in silence, and add small floats as they are."""
    dtype: Any = column.dtype
    wide: Any = pl.Float64
    if isinstance(dtype, pl.Decimal) or dtype.is_integer():
        digits: Any = column.to_physical()
        largest = max(-(digits.min() or 0), digits.max() or 0)
        if largest >= 10**_MOST_DECIMAL_DIGITS:
            raise NeedsRows
        wide = pl.Int64 if largest * len(column) < 2**63 else pl.Int128
        if isinstance(dtype, pl.Decimal):
            wide = pl.Decimal(38, dtype.scale)
    return column if dtype == wide else column.cast(wide)
