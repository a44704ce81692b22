"""Sums from which a value can be retracted without a trace, however large it was, and even if it was no number."""

from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from functools import reduce
from math import inf, isfinite
from numbers import Integral, Rational, Real
from operator import add, sub
from typing import Any

from flowlet.core.typevars import T

from .base import OfValues

# `{kind: (how many values, their sum)}`, for kinds within which adding and subtracting are exact:
# - "float": finite floats, as a whole number of the smallest float;
# - an exponent: the finite Decimals that have it;
# - the text of a NaN or an infinity, with that value in place of a sum;
# - "other": integers, fractions, and whatever else has `+` and `-`.
Subtotals = dict[str | int, tuple[int, Any]]

_FLOAT_BITS = 1074
_FLOAT_ONE = 1 << _FLOAT_BITS
# Far wider than any amount, but bounded, or 1e999999999 + 1 would take all memory.
_WIDE = Context(prec=1000, Emin=MIN_EMIN, Emax=MAX_EMAX, traps=[])


class RetractableSum(OfValues[T, Subtotals, Any]):
    def create(self) -> Subtotals:
        return {}

    def _add_value(self, accumulator: Subtotals, value: Any) -> Subtotals:
        subtotals = _changed(accumulator, value, 1)
        if len(subtotals) > len(accumulator):
            _total(subtotals)  # Refuses a float among Decimals now, while the record can still be given up.
        return subtotals

    def retract(self, accumulator: Subtotals, record: T, /) -> Subtotals:
        return _changed(accumulator, self._value_of(record), -1)

    def result(self, accumulator: Subtotals, /) -> Any:
        return accumulator if self._is_outdated(accumulator) else _total(accumulator)

    def _is_outdated(self, accumulator: Any) -> bool:
        """Release 0.1 stored the accumulator of a plain Sum or Mean."""
        return type(accumulator) is not dict


class RetractableMean(RetractableSum[T]):
    def result(self, accumulator: Any, /) -> Any:
        if self._is_outdated(accumulator):
            return accumulator[0] / accumulator[1]
        return _total(accumulator) / sum([count for count, _ in accumulator.values()]) if accumulator else None


def _changed(subtotals: Subtotals, value: Any, by: int) -> Subtotals:
    if value is None:
        return subtotals
    kind, amount = _kind_and_amount(value)
    count, subtotal = subtotals.get(kind, (0, None))
    subtotals = subtotals.copy()
    if not count + by:
        del subtotals[kind]
        return subtotals
    if kind == "float" or kind == "other":
        amount = (add if by > 0 else sub)(subtotal if count else 0, amount)
    elif isinstance(kind, int):
        amount = amount if by > 0 else amount.copy_negate()
        amount = _WIDE.add(subtotal, amount) if count else amount
    subtotals[kind] = count + by, amount
    return subtotals


def _kind_and_amount(value: Any) -> tuple[str | int, Any]:
    if type(value) is int:
        return "other", value
    if isinstance(value, float) or (isinstance(value, Real) and not isinstance(value, Rational)):
        if not isfinite(value := float(value)):
            return str(value), value
        numerator, power_of_two = value.as_integer_ratio()
        return "float", numerator << (_FLOAT_BITS + 1 - power_of_two.bit_length())
    if isinstance(value, Decimal):
        return value.as_tuple().exponent if value.is_finite() else str(value), value
    # NumPy's integers would wrap around.
    return "other", int(value) if isinstance(value, Integral) and hasattr(value, "__index__") else value


def _total(subtotals: Subtotals) -> Any:
    """Rounded once."""
    amounts = {kind: amount for kind, (_, amount) in subtotals.items()}
    if "float" in amounts:
        units = amounts["float"]
        if type(amounts.get("other")) is int:
            units += amounts.pop("other") << _FLOAT_BITS
        amounts["float"] = 0.0 if amounts.keys() & {"inf", "-inf"} else _to_float(units)
    values = list(amounts.values())
    if any(isinstance(value, Decimal) for value in values):
        return +reduce(_WIDE.add, values)
    return reduce(add, values) if values else None


def _to_float(units: int) -> float:
    try:
        return units / _FLOAT_ONE
    except OverflowError:
        return inf if units > 0 else -inf
