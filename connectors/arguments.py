"""Checks of the arguments that several connectors take."""

import inspect
import math
from collections.abc import Collection
from datetime import timedelta
from typing import Literal, get_args

from flowlet import FlowError

Guarantee = Literal["exactly_once", "at_least_once"]


def to_seconds(duration: timedelta | float, what: str) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise FlowError(f"{what} must be a timedelta or a number of seconds, and not negative, but is {duration!r}")
    return seconds


def require_count(value: object, what: str, most: float = math.inf, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise FlowError(f"{what} must be a whole number {span}, not {value!r}")
    return value


def require_choice(value: object, what: str, choices: Collection[object]) -> None:
    if value not in choices:
        raise FlowError(f"{what} must be {' or '.join(map(repr, choices))}, not {value!r}")


def require_guarantee(guarantee: object, take_over: object, sink: str) -> None:
    require_choice(guarantee, f"{sink}'s guarantee", get_args(Guarantee))
    if not isinstance(take_over, bool | str):
        raise FlowError(f"{sink}'s take_over must be the marker that an error names, or True, not {take_over!r}")


def require_function(fn: object, what: str) -> None:
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise FlowError(f"{what} needs a plain function, not {fn!r}")


def name_of(fn: object) -> str:
    """A function as a setting. Its repr would show an address, or whatever a `partial` holds."""
    return getattr(fn, "__name__", type(fn).__name__)
