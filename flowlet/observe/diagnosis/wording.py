"""Figures as an operator would say them."""

from collections.abc import Sequence
from math import ceil, floor, log10

from flowlet.core.times import EARLIEST_MS, LATEST_MS, to_datetime

_TIME_UNITS = ((86_400, "days"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"))
_SIZE_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def duration(seconds: float) -> str:
    # 90 s reads better than 1.5 min.
    size, unit = next(((s, u) for s, u in _TIME_UNITS if seconds >= (2 * s if s > 1 else s)), (1e-6, "µs"))
    return f"{number(seconds / size)} {unit}"


def size(count: float) -> str:
    factor, unit = next(((f, u) for f, u in _SIZE_UNITS if count >= f), (1, "bytes"))
    return f"{number(count / factor)} {unit}"


def percent(share: float) -> str:
    return f"{number(100 * min(share, 1))}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(numbers: Sequence[int]) -> str:
    *most, last = map(str, numbers) if len(numbers) <= 6 else [*map(str, numbers[:5]), f"{len(numbers) - 5} more"]
    return f"{', '.join(most)} and {last}" if most else last


def instant(ms: int) -> str:
    return to_datetime(min(max(ms, EARLIEST_MS), LATEST_MS)).isoformat(timespec="seconds").replace("+00:00", "Z")


def option_seconds(ms: int) -> str:
    """Rounded up to two digits, as the number of seconds to write in an option."""
    step = 10 ** max(0, floor(log10(max(ms, 1))) - 1)
    return f"{ceil(ms / step) * step / 1000:.3f}".rstrip("0").rstrip(".")
