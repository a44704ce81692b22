"""Time zones by their names, and the instant at which a zone's clock shows a reading."""

from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from .errors import FlowError, brief

UTC_NAMES = ("Z", "UT", "UTC", "GMT")

# More than any UTC offset, and less than lies between two changes of one.
NEARBY = timedelta(hours=25)

# By hours east of Greenwich. BST, IST, AST and others are left out, since each stands for several offsets.
_ABBREVIATIONS = {
    -10: "HST",
    -9: "AKST",
    -8: "AKDT",
    -7: "MST PDT",
    -6: "MDT",
    -5: "EST",
    -4: "EDT",
    0: "WET",
    1: "CET WEST WAT",
    2: "CEST EET CAT SAST",
    3: "EEST EAT MSK",
    8: "AWST HKT",
    9: "JST",
    9.5: "ACST",
    10: "AEST",
    10.5: "ACDT",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
HOURS_BY_ABBREVIATION = {name: hours for hours, names in _ABBREVIATIONS.items() for name in names.split()}
# RFC 5322 defines these for a mail's date. It has CST too, but Go writes that for China's time in the same form.
_HOURS_IN_MAIL = {**HOURS_BY_ABBREVIATION, "CDT": -5, "PST": -8}


class UnknownZone(ValueError):
    """A timestamp's name for its zone does not tell the offset."""


def require_zone(tz: tzinfo | str | None, what: str) -> tzinfo | None:
    if tz is None or isinstance(tz, tzinfo):
        return tz
    try:
        return ZoneInfo(tz)
    except (KeyError, ValueError, TypeError, OSError):
        raise FlowError(f"{what} is a tzinfo or a name such as 'Europe/Paris', not {brief(tz)}") from None


def in_zone(reading: datetime, tz: tzinfo) -> datetime:
    """Where the clock repeats or skips a reading, the offset from before the change applies, or with `fold` the next.

    It asks the zone only about instants. For a reading, pytz gives a wrong offset and dateutil follows another rule.
    """
    as_utc = datetime.combine(reading.date(), reading.time(), UTC)
    before, after = _offset_at(as_utc - NEARBY, tz), _offset_at(as_utc + NEARBY, tz)
    offset, other = (after, before) if reading.fold else (before, after)
    if offset != other and _offset_at(as_utc - offset, tz) != offset and _offset_at(as_utc - other, tz) == other:
        offset = other
    return as_utc.replace(tzinfo=timezone(offset))


def in_named_zone(reading: datetime, name: str, expected: tzinfo | None, *, in_mail: bool = False) -> datetime:
    """An abbreviation means what the `expected` zone means by it, if that zone uses it at that time."""
    if name.upper() in UTC_NAMES:
        return reading.replace(tzinfo=UTC)
    if "/" in name:
        try:
            return in_zone(reading, ZoneInfo(name))
        except (KeyError, ValueError, OSError):
            raise UnknownZone(f"the time zone database has no {name!r}") from None
    if expected is not None:
        for fold in (0, 1):
            moment = in_zone(reading.replace(fold=fold), expected)
            shown = moment.astimezone(expected)
            if shown.tzname() == name and shown.utcoffset() == moment.utcoffset():
                return moment
    hours = (_HOURS_IN_MAIL if in_mail else HOURS_BY_ABBREVIATION).get(name)
    if hours is None:
        raise UnknownZone(f"{name!r} is not the name of one UTC offset")
    return reading.replace(tzinfo=timezone(timedelta(hours=hours)))


def _offset_at(instant: datetime, tz: tzinfo) -> timedelta:
    return instant.astimezone(tz).utcoffset() or timedelta()
