"""Window assigners: which records belong together.

Their sizes are checked by the step that uses them, so that the error can name it.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timezone, tzinfo
from typing import Any, TypeGuard, final, get_args
from zoneinfo import ZoneInfo

from flowlet.core.errors import FlowError
from flowlet.core.local_time import LocalCalendar, LocalGrid, Unit
from flowlet.core.options import require_choice, require_count, require_sync
from flowlet.core.times import EARLIEST_MS, LATEST_MS, Duration, to_ms
from flowlet.core.zones import require_zone

__all__ = ["Calendar", "Count", "Global", "Session", "Sliding", "Tumbling"]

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
        self.size_ms = to_ms(size, "a window's size", signed=True)
        self.offset_ms = to_ms(offset, "a window's offset", signed=True)
        self.tz = require_zone(tz, "a window's tz")
        self._local = None if self.tz is None else LocalGrid(self.size_ms, self.offset_ms, self.tz)

    def _windows_of(self, time: int) -> list[tuple[int, int]]:
        if self._local is not None:
            return [self._local.span_of(time)]
        start = time - (time - self.offset_ms) % self.size_ms
        return [(start, start + self.size_ms)]


@final
class Calendar:
    """The days, weeks, months, quarters or years of a zone's calendar. A week starts on Monday.

    `tz` may be a function that gives a key's zone. It is asked as each of the key's windows opens.

    Quarters start in January, April, July and October. A window starts when the zone's clock first reaches its date:
    at the jump if the clock skips midnight, and at the first midnight if it shows two. A day that is skipped has no
    window.

    A function for `tz` must not wait. It is also asked when a record is late, and if it raises or gives no zone the
    record follows `on_error`. Its answer may change, also between runs: an open window keeps its bounds, and the key's
    next one starts where that ends, so each record counts once. Bounds are remembered until the watermark is 25 hours,
    and `allowed_lateness`, past the period's end in UTC.

    Windows with such a function cost a timer each, work on rows and not on frames, and make workers exchange records
    in place of partial results. A fixed zone has none of these costs, but may not change while state is stored.

    Prefer a zone's name or a ZoneInfo. Another library's tzinfo is pickled with windows and results, and that library's
    next version may not load it.
    """

    def __init__(self, unit: Unit, tz: tzinfo | str | Callable[[Any], tzinfo | str] = UTC) -> None:
        self.unit: Unit = unit
        self.tz = None if callable(tz) else require_zone(tz, "a window's tz") or UTC
        self._tz_of = tz if callable(tz) else None
        self._local = LocalCalendar(unit, self.tz or UTC)

    def _windows_of(self, time: int) -> list[tuple[int, int]]:
        return [self._local.span_of(time)]


@final
class Sliding:
    """Windows of one size that start at each multiple of `every` since the epoch.

    With the default trigger and no lateness, a record is added to one slice of time, and the work for a result does
    not grow with `size / every`. That needs an aggregator with `merge`. `Collect`, and `CountDistinct` in a `Fields`
    with anything but counts, still merge every slice for each result.
    """

    def __init__(self, size: Duration, every: Duration) -> None:
        self.size_ms = to_ms(size, "a window's size", signed=True)
        self.every_ms = to_ms(every, "a window's `every`", signed=True)

    def _windows_of(self, time: int) -> list[tuple[int, int]]:
        """Earliest first. There may be none, if `every` is longer than `size`."""
        size, every = self.size_ms, self.every_ms
        return [(start, start + size) for start in range((time - size) // every * every + every, time + 1, every)]


@final
class Session:
    """Records that are less than `gap` apart. A session ends at its last record plus `gap`.

    A record cannot join a session that the watermark has closed. If its own session would still be open, it is not
    late and starts one, which can overlap the closed one, as in Flink. A `delay` that covers the disorder avoids that.
    `allowed_lateness` merges the two, with a second result.
    """

    def __init__(self, gap: Duration) -> None:
        self.gap_ms = to_ms(gap, "a session's gap", signed=True)


@final
class Count:
    """After each `every` records of a key, its last `size`. By default `every` is `size`.

    It needs no time. The end of the input fires the window that is under way.
    """

    def __init__(self, size: int, every: int | None = None) -> None:
        self.size = size
        self.every = size if every is None else every


@final
class Global:
    """One window for each key, which ends with the input. A trigger shows it before that."""

    def _windows_of(self, time: int) -> list[tuple[int, int]]:
        return [ALL_TIME]


Assigner = Tumbling | Calendar | Sliding | Session | Count | Global


def check_assigner(assigner: Assigner) -> None:
    match assigner:
        case Tumbling():
            _require_positive(assigner.size_ms, "size")
        case Calendar():
            require_choice(assigner.unit, "a calendar window's unit", get_args(Unit))
            if assigner._tz_of is not None:
                require_sync(assigner._tz_of, "a window's tz")
        case Sliding():
            _require_positive(assigner.size_ms, "size")
            _require_positive(assigner.every_ms, "`every`")
            _require_few_windows(assigner.size_ms, assigner.every_ms)
        case Session():
            _require_positive(assigner.gap_ms, "gap")
        case Count():
            size = require_count(assigner.size, "a count window's size")
            _require_few_windows(size, require_count(assigner.every, "a count window's `every`"))


def assigner_definition(assigner: Assigner) -> dict[str, Any]:
    """What must stay the same for stored windows to keep their meaning."""
    match assigner:
        case Tumbling(size_ms=size_ms):
            zone = {} if assigner.tz is None else {"tz": _name_of(assigner.tz)}
            return {"window": "Tumbling", "size_ms": size_ms, "offset_ms": assigner.offset_ms % size_ms, **zone}
        case Calendar(unit=unit, tz=tz):
            return {"window": "Calendar", "unit": unit, "tz": "each key's own" if tz is None else _name_of(tz)}
        case Sliding():
            return {"window": "Sliding", "size_ms": assigner.size_ms, "every_ms": assigner.every_ms}
        case Session():
            return {"window": "Session", "gap_ms": assigner.gap_ms}
        case Count():
            return {"window": "Count", "size": assigner.size, "every": assigner.every}
    return {"window": "Global"}


def zone_finder(assigner: Assigner) -> Callable[[Any], tzinfo | str] | None:
    """The function of the key, for windows that have one."""
    return assigner._tz_of if isinstance(assigner, Calendar) else None


def tumbles(assigner: Assigner) -> TypeGuard[Tumbling | Calendar]:
    """Whether its windows lie end to end, and are the same for all keys."""
    return isinstance(assigner, Tumbling | Calendar) and zone_finder(assigner) is None


def window_finder(assigner: Tumbling | Calendar | Sliding | Global) -> Callable[[int], list[tuple[int, int]]]:
    """Gives the start and end of each window that has a time."""
    return assigner._windows_of
