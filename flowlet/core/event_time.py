"""How a stream gets its time."""

from collections.abc import Callable
from datetime import date, tzinfo
from typing import Any, Generic, Literal, NamedTuple

from .options import require_choice
from .selectors import Field, Selector
from .time_text import TimeFormat
from .times import Duration, to_ms
from .typevars import T_contra
from .zones import require_zone

NANOSECONDS = {"s": 1_000_000_000, "ms": 1_000_000, "us": 1_000, "ns": 1}


class TimeRules(NamedTuple):
    """An EventTime as the engine reads it."""

    selector: Selector | None
    unit: str | None
    delay_ms: int
    idle_after_ms: int | None
    max_future_ms: int | None
    advances_when_idle: bool
    tz: tzinfo | None
    format: TimeFormat | None


class EventTime(Generic[T_contra]):
    """Takes each record's time from `fn`, or from the source's own timestamps.

    `fn` returns a datetime, a date, text, or a number of `unit` since the epoch. `tz` is the zone of those
    that have no offset, and `format` a `strptime` format for text that could be read in several ways.
    A split's watermark trails its largest timestamp by `delay`. A split that has had nothing to read for
    `idle_after` stops holding the watermark back. While every split is idle, the watermark follows the clock,
    or stays where it is with `when_all_idle="hold"`. A time more than `max_future` ahead of the wall clock
    is an error.

    Silence counts only while the job is asking for records, so backpressure, a savepoint, a backlog or an unreachable
    server makes no split idle. An idle source holds back no union or join with an active one. With "hold" the
    watermark never passes the furthest split's own. With "advance", time that the job spends down counts as silence
    once the source is found idle again, but not if a record comes first. For an `assign_time` in mid-stream it counts
    only if all the sources before it stay silent and no earlier step has output to come.

    Text may be in ISO 8601, or as mail, HTTP, web servers, SQL databases, Go, Java, JavaScript, .NET, `date` and git
    write it:

    - A date begins with its year or has its month's English name, and a weekday must agree with it.
    - A year of two digits is read only after the day and the month's name and with a zone, as 1950 to 2049.
    - A leap second is the last millisecond of its minute, 24:00 is the next midnight, and GMT+2 is east of Greenwich.
    - An offset counts before a zone's name, and both before `tz`. An abbreviation means what `tz` means by it.
      Otherwise only those with one meaning are read, such as EST and CET, and in a mail's date also PST and CDT.

    With `format`, all text must fit it, and so must an integer unless there is a `unit`. `%Z` takes the zones above,
    `%f` takes nanoseconds, and a literal Z, UTC or GMT at its end means UTC. The names of months follow the process's
    `LC_TIME`.
    """

    def __init__(
        self,
        fn: Field | Callable[[T_contra], date | str | float] | None = None,
        *,
        unit: Literal["s", "ms", "us", "ns"] | None = None,
        delay: Duration = 0,
        idle_after: Duration | None = None,
        max_future: Duration | None = None,
        when_all_idle: Literal["advance", "hold"] = "advance",
        tz: tzinfo | str | None = None,
        format: str | None = None,
    ) -> None:
        if unit is not None:
            require_choice(unit, "EventTime's unit", NANOSECONDS)
        require_choice(when_all_idle, "EventTime's when_all_idle", ("advance", "hold"))
        self._rules = TimeRules(
            None if fn is None else Selector(fn, "EventTime"),
            "ms" if fn is None else unit,
            to_ms(delay, "EventTime's delay"),
            None if idle_after is None else to_ms(idle_after, "EventTime's idle_after"),
            None if max_future is None else to_ms(max_future, "EventTime's max_future"),
            when_all_idle == "advance",
            require_zone(tz, "EventTime's tz"),
            None if format is None else TimeFormat(format, "EventTime's format"),
        )


def rules_of(time: EventTime[Any]) -> TimeRules:
    return time._rules


class IngestionTime:
    """Stamps each record with the wall clock as it enters the flow, so that none is ever late.

    A record that a checkpoint holds keeps its time, however long the job is down. One that a source reads again gets
    the time of that reading.
    """
