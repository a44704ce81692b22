"""An exact count of different values."""

from typing import Any, final

from flowlet.core.errors import brief
from flowlet.core.typevars import T

from .base import Deferred, OfValues, never_added
from .nan import without_nan

# How often each value has been seen.
Tally = dict[Any, int]

# A dict would tell NaNs apart by identity. This stands for all of them, and is still itself after a checkpoint.
_NAN = ...


@final
class CountDistinct(OfValues[T, Tally, int]):
    """How many different records there are, or values of `fn`. They must be hashable, and all are kept.

    None counts as a value, and all NaNs count as one.
    """

    _grows_with_records = True
    _defers_changes = True

    def create(self) -> Tally:
        return {}

    def _add_value(self, accumulator: Tally, value: Any) -> Tally:
        if type(value) is not str and type(value) is not int:
            value = without_nan(value, _NAN)
            if value != value:
                raise ValueError(f"agg.CountDistinct cannot count {brief(value)}, because it does not equal itself")
        accumulator[value] = accumulator.get(value, 0) + 1
        return accumulator

    def result(self, accumulator: Tally, /) -> int:
        return len(accumulator)

    def merge(self, accumulator: Tally, other: Tally, /) -> Tally:
        for value, times in other.items():
            accumulator[value] = accumulator.get(value, 0) + times
        return accumulator

    def retract(self, accumulator: Tally, record: T, /) -> Tally:
        self._plan_retract(accumulator, record)()
        return accumulator

    def _unmerge(self, accumulator: Tally, other: Tally) -> Tally:
        for value, times in other.items():
            if left := accumulator[value] - times:
                accumulator[value] = left
            else:
                del accumulator[value]
        return accumulator

    def _plan_add(self, accumulator: Tally, record: T, time: int) -> Deferred:
        return self._plan_merge(accumulator, self.add({}, record))

    def _plan_merge(self, accumulator: Tally, other: Tally) -> Deferred:
        return Deferred(self.merge, accumulator, other)

    def _plan_retract(self, accumulator: Tally, record: T, time: int | None = None) -> Deferred:
        value = without_nan(self._value_of(record), _NAN)
        if value not in accumulator:
            raise never_added(self)
        return Deferred(self._unmerge, accumulator, {value: 1})
