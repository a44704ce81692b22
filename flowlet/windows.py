"""Window assigners: which records belong together.

Their sizes are checked by the step that uses them, so that the error can name it.
"""

from datetime import datetime, timezone, tzinfo
from typing import Any, final
from zoneinfo import ZoneInfo

from flowlet.core.errors import FlowError, brief
from flowlet.core.local_time import LocalGrid
from flowlet.core.options import require_count
from flowlet.core.times import EARLIEST_MS, LATEST_MS, Duration, to_ms

__all__ = ["Count", "Global", "Session", "Sliding", "Tumbling"]

MOST_WINDOWS_PER_RECORD = 100_000
# The bounds shown for a window that has none in time.
ALL_TIME = (EARLIEST_MS, LATEST_MS + 1)


def _require_positive(ms: int, what: str) -> None:
    if ms < 1:
        raise FlowError(f"the window's {what} is {ms} ms: make it at least one millisecond")


def _require_few_windows(size: int, every: int) -> None:
    if size > MOST_WINDOWS_PER_RECORD * every:
        raise FlowError(
            f"each record would be in {-(-size // every):,} windows, and the limit is {MOST_WINDOWS_PER_RECORD:,}: "
            "make `every` larger or `size` smaller"
        )


def _zone(tz: tzinfo | str | None) -> tzinfo | None:
    if tz is None or isinstance(tz, tzinfo):
        return tz
    try:
        return ZoneInfo(tz)
    except (KeyError, OSError, TypeError, ValueError):
        raise FlowError(f"a window's tz is a tzinfo or a name such as 'Europe/Paris', not {brief(tz)}") from None


def _name_of(tz: tzinfo) -> str:
    """The same in every process, which the text of another library's zone need not be."""
    if isinstance(tz, ZoneInfo | timezone):
        return str(tz)
    return "/".join(f"{datetime(2020, month, 1, tzinfo=tz):%z}" for month in (1, 7))


@final
class Tumbling:
    """Windows of one size, end to end. They start at `offset` past each multiple of `size` since the epoch.

    With `tz` both are read on that zone's clock, so a day can have 23 or 25 hours.
    """

    def __init__(self, size: Duration, offset: Duration = 0, tz: tzinfo | str | None = None) -> None:
        self._size_ms = to_ms(size, "a window's size", signed=True)
        self._offset_ms = to_ms(offset, "a window's offset", signed=True)
        self._tz = _zone(tz)
        self._local = None if self._tz is None else LocalGrid(self._size_ms, self._offset_ms, self._tz)

    def _check(self) -> None:
        _require_positive(self._size_ms, "size")

    def _definition(self) -> dict[str, Any]:
        zone = {} if self._tz is None else {"tz": _name_of(self._tz)}
        return {"window": "Tumbling", "size_ms": self._size_ms, "offset_ms": self._offset_ms % self._size_ms, **zone}

    def _windows_of(self, time: int) -> list[tuple[int, int]]:
        if self._local is not None:
            return [self._local.span_of(time)]
        start = time - (time - self._offset_ms) % self._size_ms
        return [(start, start + self._size_ms)]


@final
class Sliding:
    """Windows of one size that start at each multiple of `every` since the epoch."""

    def __init__(self, size: Duration, every: Duration) -> None:
        self._size_ms = to_ms(size, "a window's size", signed=True)
        self._every_ms = to_ms(every, "a window's `every`", signed=True)

    def _check(self) -> None:
        _require_positive(self._size_ms, "size")
        _require_positive(self._every_ms, "`every`")
        _require_few_windows(self._size_ms, self._every_ms)

    def _definition(self) -> dict[str, Any]:
        return {"window": "Sliding", "size_ms": self._size_ms, "every_ms": self._every_ms}

    def _windows_of(self, time: int) -> list[tuple[int, int]]:
        """Earliest first. There may be none, if `every` is longer than `size`."""
        size, every = self._size_ms, self._every_ms
        return [(start, start + size) for start in range((time - size) // every * every + every, time + 1, every)]


@final
class Session:
    """Records that are less than `gap` apart. A session ends at its last record plus `gap`."""

    def __init__(self, gap: Duration) -> None:
        self._gap_ms = to_ms(gap, "a session's gap", signed=True)

    def _check(self) -> None:
        _require_positive(self._gap_ms, "gap")

    def _definition(self) -> dict[str, Any]:
        return {"window": "Session", "gap_ms": self._gap_ms}


@final
class Count:
    """After each `every` records of a key, its last `size`. By default `every` is `size`."""

    def __init__(self, size: int, every: int | None = None) -> None:
        self._size = size
        self._every = size if every is None else every

    def _check(self) -> None:
        size = require_count(self._size, "a count window's size")
        _require_few_windows(size, require_count(self._every, "a count window's `every`"))

    def _definition(self) -> dict[str, Any]:
        return {"window": "Count", "size": self._size, "every": self._every}


@final
class Global:
    """One window for each key, which ends with the input. A trigger shows it before that."""

    def _check(self) -> None:
        pass

    def _definition(self) -> dict[str, Any]:
        return {"window": "Global"}

    def _windows_of(self, time: int) -> list[tuple[int, int]]:
        return [ALL_TIME]


Assigner = Tumbling | Sliding | Session | Count | Global
