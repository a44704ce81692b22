"""Durations and instants. Inside the engine both are integer milliseconds."""

from datetime import UTC, datetime, timedelta, tzinfo

from .errors import FlowError, brief

Duration = timedelta | float

# The watermarks before any record and after the last one.
START_OF_TIME = -(2**62)
END_OF_TIME = 2**62

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)
DAY_MS = 86_400_000


def to_seconds(duration: Duration, what: str, *, signed: bool = False, zero: bool = True) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or seconds != seconds:
        raise FlowError(f"{what} must be a timedelta or a number of seconds, not {brief(duration)}")
    if seconds < 0 and not signed:
        raise FlowError(f"{what} must not be negative, but is {seconds} s")
    if seconds == 0 and not zero:
        raise FlowError(f"{what} must be more than zero, but is {seconds} s")
    return seconds


def to_ms(duration: Duration, what: str, *, signed: bool = False) -> int:
    seconds = to_seconds(duration, what, signed=signed)
    if abs(seconds) * 1000 > LATEST_MS:
        raise FlowError(f"{what} is out of range: {seconds} s. A plain number counts seconds")
    return round(seconds * 1000)


def require_moment(moment: datetime, what: str) -> None:
    if not isinstance(moment, datetime):
        raise FlowError(f"{what} must be a datetime, such as datetime(2026, 3, 1, tzinfo=UTC), not {brief(moment)}")
    if moment.utcoffset() is None:
        raise FlowError(f"{what} needs a time zone, and {moment.isoformat()} has none: add tzinfo=UTC, or another")
    if moment > datetime.now(UTC):
        raise FlowError(f"{what} must be in the past, but is {moment.isoformat()}: check its date and its time zone")


def epoch_ms(moment: datetime) -> int:
    return (moment - EPOCH) // MILLISECOND


def to_datetime(ms: int, tz: tzinfo | None = None) -> datetime:
    moment = EPOCH + MILLISECOND * ms
    return moment if tz is None else moment.astimezone(tz)


def spell_ms(ms: int) -> str:
    return to_datetime(min(max(ms, EARLIEST_MS), LATEST_MS)).isoformat()


# Event times stay a year inside datetime's range, so that a window's bounds can be shown.
EARLIEST_MS = epoch_ms(datetime(2, 1, 1, tzinfo=UTC))
LATEST_MS = epoch_ms(datetime(9999, 1, 1, tzinfo=UTC))
