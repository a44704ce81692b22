"""Checks of the arguments that several connectors take."""

import inspect
import math
from datetime import timedelta

from flowlet import FlowError


def to_seconds(duration: timedelta | float, what: str) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise FlowError(f"{what} must be a timedelta or a number of seconds, and not negative, but is {duration!r}")
    return seconds


def require_count(value: object, what: str, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        span = "of at least 1" if most == math.inf else f"from 1 to {most}"
        raise FlowError(f"{what} must be a whole number {span}, not {value!r}")
    return value


def require_function(fn: object, what: str) -> None:
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise FlowError(f"{what} needs a plain function, not {fn!r}")


def name_of(fn: object) -> str:
    """A function as a setting. Its repr would show an address, or whatever a `partial` holds."""
    return getattr(fn, "__name__", type(fn).__name__)
