"""NaN as databases have it: equal to itself, and above every other value."""

from functools import total_ordering
from typing import Any

_SIMPLE = frozenset({int, float, str})
_SEQUENCES = (tuple, list)


@total_ordering
class _AboveAll:
    def __lt__(self, other: object) -> bool:
        return False


_ABOVE_ALL = _AboveAll()


def is_below(one: Any, other: Any) -> bool:
    try:
        # A comparison that a NaN decides is false or fails, so one that is true can be trusted.
        if other > one:
            return True
        if one > other:
            return False
    except Exception:
        pass
    return bool(without_nan(one) < without_nan(other))


def without_nan(value: Any, stand_in: object = _ABOVE_ALL) -> Any:
    """The value to compare, in which NaN has a stand-in, also within tuples and lists."""
    if type(value) in _SIMPLE:
        return value if value == value else stand_in
    if isinstance(value, _SEQUENCES):
        for part in value:
            if part != part if type(part) in _SIMPLE else without_nan(part, stand_in) is not part:
                parts = [without_nan(each, stand_in) for each in value]
                return tuple(parts) if isinstance(value, tuple) else parts
        return value
    return stand_in if is_nan(value) else value


def is_nan(value: Any) -> bool:
    """Also for NaT. A record that is unequal to itself because it holds a NaN is no quantity, and is not one."""
    try:
        return hasattr(value, "__sub__") and bool(value != value)
    except Exception:  # Such as an array, whose comparison is neither true nor false.
        return False
