"""Quantiles by DDSketch, which counts values in bins whose width grows with the value.

The library maps values to bins. Their counts lie in a dict, since its own store takes 128 bins for one value, cannot
subtract, and keeps to a size only by giving up the error bound.
"""

import sys
from bisect import bisect_right
from collections.abc import Callable
from decimal import Decimal
from itertools import accumulate
from math import inf, nan
from numbers import Real
from typing import Any, cast, final

from ddsketch.mapping import LogarithmicMapping

from flowlet.core.errors import FlowError, brief
from flowlet.core.selectors import Field
from flowlet.core.typevars import T

from .tally import Tally, Tallying

# Stored state depends on all of these. The accuracy leaves room for rounding at a bin's edge.
_MAPPING = LogarithmicMapping(0.0099)
# A bin's number is its index plus this, with the value's sign. So bins sort as their values do, and zero's is 0.
_BIAS = 40_000
_INFINITY = 2 * _BIAS
_NAN = _INFINITY + 1

_index_of, _SMALLEST = _MAPPING.key, sys.float_info.min
_UNINDEXED = {0: 0.0, _INFINITY: inf, -_INFINITY: -inf, _NAN: nan}


@final
class Quantile(Tallying[T, float]):
    """The `q`-quantile of the records, or of `fn` of each, within 1% of its value. `q=0.5` gives the median.

    It passes over None, and is None if there is nothing else. NaN is above every number.

    The value is `sorted(values)[floor(q * (len(values) - 1))]`, and the result is a float. A number too large for a
    float counts as infinite, and one nearer to 0 than 2.2e-308 as 0. It keeps a count for each DDSketch bin that has a
    value, with 116 bins to each power of ten and sign. The bins serve any `q`, so that may change between runs.
    """

    def __init__(self, q: float, fn: Field | Callable[[T], Any] | None = None) -> None:
        if isinstance(q, bool) or not isinstance(q, Real | Decimal) or not 0 <= float(q) <= 1:
            raise FlowError(f"agg.Quantile's q must be a number from 0 to 1, such as 0.99, not {brief(q)}")
        super().__init__(fn)
        # As it was written: the float 0.29 times 100 is less than 29.
        self._q: tuple[int, int] = Decimal(str(float(q))).as_integer_ratio()

    def _description(self) -> dict[str, Any]:
        return {**self._definition(), "q": self._q[0] / self._q[1]}

    def _add_value(self, accumulator: Tally, value: Any) -> Tally:
        if (type(value) is float or type(value) is int) and _SMALLEST <= value < 1e308:
            number = _index_of(value) + _BIAS
        elif value is None:
            return accumulator
        else:
            number = _bin_of(value)
        accumulator[number] = accumulator.get(number, 0) + 1
        return accumulator

    def result(self, accumulator: Tally, /) -> float:
        if not accumulator:
            return cast(float, None)
        bins = sorted(accumulator)
        up_to = list(accumulate(map(accumulator.__getitem__, bins)))
        return _value_in(bins[bisect_right(up_to, (up_to[-1] - 1) * self._q[0] // self._q[1])])


def _bin_of(value: Any) -> int:
    if not isinstance(value, float | int | Decimal | Real):
        raise TypeError(f"agg.Quantile needs numbers, not {brief(value)}: give it a function that makes one")
    try:
        size = abs(float(value))
    except OverflowError:
        size = inf
    if size != size:
        return _NAN
    number = 0 if size < _SMALLEST else _INFINITY if size == inf else _index_of(size) + _BIAS
    return -number if value < 0 else number


def _value_in(number: int) -> float:
    if number in _UNINDEXED:
        return _UNINDEXED[number]
    # From the bin below, since the last one ends beyond the floats.
    size = min(_MAPPING.value(abs(number) - _BIAS - 1) * _MAPPING.gamma, sys.float_info.max)
    return size if number > 0 else -size
