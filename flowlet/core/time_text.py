"""The one place that reads dates and times from text. Every character must be accounted for, and nothing is guessed.

Text is cut into a date, a clock and a zone, and the libraries get only what they read right. Given all of it,
`fromisoformat` overlooks the PM in `10:00:00.000000 PM +02:00` and finds a date in `1701011200000`. dateutil fills
gaps from today, turns `GMT+2` into -02:00, and takes abbreviations from the machine's own zone.

An error is a clause about the text, to which the caller adds its own remedy.
"""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import lru_cache

from .errors import FlowError, brief
from .times import to_datetime
from .zones import UTC_NAMES, in_named_zone

MOST_CHARACTERS = 200
_UNKNOWN = "it is in no known spelling, such as '2024-01-31T23:59:00Z'"


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII | re.IGNORECASE | re.VERBOSE)


# What `fromisoformat` reads right if it reads it at all.
_PLAIN_DATE = re.compile(r"\d\d\d\d-\d\d-\d\d", re.ASCII)
_PLAIN_TIME = re.compile(r"\d\d:\d\d(?::\d\d(?:[.,]\d+|)|)", re.ASCII)
_PLAIN_OFFSET = r"(?:Z|[+-]\d\d(?::?[0-5]\d|))"
PLAIN_INSTANT = re.compile(rf"{_PLAIN_DATE.pattern}[T ]{_PLAIN_TIME.pattern}{_PLAIN_OFFSET}", re.ASCII)
_PLAIN_DATETIME = re.compile(rf"{_PLAIN_DATE.pattern}(?:[T ]{_PLAIN_TIME.pattern}(?:{_PLAIN_OFFSET}|)|)", re.ASCII)

_ISO_DATE = r"\d{4} (?: -\d\d-\d\d | \d{4} | -?W\d\d-?\d | -\d{3} )"
_FRACTION = r"(?P<fraction> [.,]\d+ )?"
# Each finds a clock with the date before it: as most write it, as Oracle and Db2 do, and in ISO 8601's basic form.
_CLOCKS = (
    _compile(r"""(?P<date> [^+]*? ) (?: [T_:,/@|] | ,?\ (?: at\ | @\ | -\ )? | -(?= \d\d:\d\d: ) )
        (?P<hour> \d\d? ) : (?P<minute> \d\d ) (?: :(?P<second> \d\d ) (?P<fraction> [.,]\d+ | :\d{3,} )? )?"""),
    _compile(rf"(?P<date> .*? ) [-T_\ ] (?P<hour> \d\d ) \.(?P<minute> \d\d ) \.(?P<second> \d\d ) (?!\d) {_FRACTION}"),
    _compile(rf"""(?P<date> {_ISO_DATE} ) (?: [T_\ ] | (?<= \d{{8}} ) (?= \d{{6}} (?: [.,]\d+ )? [Z+-] ) )
        (?P<hour> \d\d ) (?: (?P<minute> \d\d ) (?: (?P<second> \d\d ) {_FRACTION} )? )?"""),
)
_AFTER_THE_CLOCK = _compile(r"""\ ? (?:
      (?P<half> [AP] ) \.?M\b\.?
    | (?: (?: UTC | GMT )\ ? )? (?P<offset> [+-] (?: \d\d (?: :?[0-5]\d ){0,2} | \d (?: :[0-5]\d )? ) ) (?! [\d:] )
    | (?<= \ ) (?P<year> \d{4} ) (?! [^\ ] )
    | m=[+-]\d+\.\d+ | \[ !? [\w-]+ = [\w-]+ \]  # Go's monotonic clock, and RFC 9557's tags.
    | (?P<name> [A-Z]+ / [\w/+-]+ | (?! BCE?\b ) [A-Z]{1,5} \b )
    | [(\[] !? (?P<remark> .+? ) (?: \] | \)$ )
)""")
_DOT_NET = re.compile(r"\\?/Date\((-?\d{1,15})(?:[+-]\d{4})?\)\\?/", re.ASCII)

_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_MONTH = r"(?: jan | feb | mar | apr | may | jun | jul | aug | sep | oct | nov | dec ) [a-z]*"
_DAY = r"\d\d? (?: st | nd | rd | th )?"
_DATE = _compile(rf"""(?: (?P<weekday> {"|".join(_WEEKDAYS)} ) (?: [a-z]{{0,3}}day | [rs]{{1,2}} )? [,\ ]+ )? (?:
      (?P<iso> {_ISO_DATE} )
    | (?P<year> \d{{4}} ) [-/.\ ] (?P<rest> (?: \d\d? | {_MONTH} ) [-/.\ ] \d\d? )
    | (?P<named> {_MONTH} \.?[-/\ ] {_DAY} | {_DAY} (?: \.?\ | [-/.]? ) {_MONTH} )
      (?: [.,]{{0,2}}\ | [-/.] | (?<= [a-z] ) ) (?P<last> \d{{4}} | \d\d )
)""")
_NUMERIC_DATE = _compile(r"\d\d? [-/.] \ ? \d\d? [-/.] \ ? \d{2,4} \b")
_MAIL_DATE = _compile(rf"(?: [a-z]+,\ ? )? \d\d? [-\ ] {_MONTH} [-\ ] \d+")


def parse_datetime(text: str, tz: tzinfo | None = None) -> datetime:
    """It is naive unless the text names a zone, and a date alone is its midnight. `tz` explains abbreviations."""
    if _PLAIN_DATETIME.fullmatch(text):
        try:
            return datetime.fromisoformat(text)
        except ValueError:  # The long way has 24:00, and the better errors.
            pass
    if len(text) > MOST_CHARACTERS:
        raise ValueError(_UNKNOWN)
    text = " ".join(text.replace("\N{MINUS SIGN}", "-").split())
    if text.startswith("[") and text.endswith("]"):  # As in a web server's log.
        text = text[1:-1]
    if milliseconds := _DOT_NET.fullmatch(text):
        return to_datetime(int(milliseconds[1]))
    for pattern in _CLOCKS:
        if clock := pattern.match(text):
            return _with_clock(clock, _parts_after(clock), tz)
    if text.isdecimal():
        raise ValueError("digits alone may be a date or a count of seconds")
    return datetime.combine(_date_of(text, False), time())


def parse_date(text: str) -> date:
    if _PLAIN_DATE.fullmatch(text):
        return date.fromisoformat(text)
    moment = parse_datetime(text)
    if moment.tzinfo is not None or moment.time() != time():
        raise ValueError("it has a time of day or a zone, which a date would lose")
    return moment.date()


def parse_time(text: str) -> time:
    """Of the zones, only an offset means anything without a date."""
    if _PLAIN_TIME.fullmatch(text) and text < "24":
        try:
            return time.fromisoformat(text)
        except ValueError:  # The long way has leap seconds.
            pass
    if not re.fullmatch(r"\d\d?:\d\d[^/]*", text):
        raise ValueError("it is not written like 23:59:00")
    moment = parse_datetime(f"2000-01-01 {text}")
    if moment.day != 1:
        raise ValueError("it belongs to the next day")
    return moment.timetz()


def _parts_after(clock: re.Match[str]) -> dict[str, list[str]]:
    parts: dict[str, list[str]] = {}
    text, place = clock.string, clock.end()
    while place < len(text):
        if not (part := _AFTER_THE_CLOCK.match(text, place)):
            raise ValueError(_UNKNOWN)
        if part.lastgroup:
            parts.setdefault(part.lastgroup, []).append(part[part.lastgroup])
        place = part.end()
    return parts


def _with_clock(clock: re.Match[str], parts: dict[str, list[str]], tz: tzinfo | None) -> datetime:
    day, names = clock["date"], parts.get("name", [])
    if "year" in parts:
        day = " ".join([day, *parts["year"]])
    has_zone = bool(names) or "offset" in parts
    reading = datetime.combine(_date_of(day, has_zone), time()) + _since_midnight(clock, parts.get("half", []))
    if "offset" in parts:
        offsets = {*map(_zone_of, parts["offset"]), *(UTC for name in names if name.upper() in UTC_NAMES)}
        if len(offsets) > 1:
            raise ValueError("it has two different offsets")
        return reading.replace(tzinfo=offsets.pop())
    names = names + parts.get("remark", [])
    if not names:
        return reading
    moments = {in_named_zone(reading, name, tz, in_mail=bool(_MAIL_DATE.fullmatch(day))) for name in names}
    if len(moments) > 1:
        raise ValueError("it has two different zones")
    return moments.pop()


def _since_midnight(clock: re.Match[str], halves: list[str]) -> timedelta:
    hour, minute, second = int(clock["hour"]), int(clock["minute"] or 0), int(clock["second"] or 0)
    microsecond = int((clock["fraction"] or "")[1:7].ljust(6, "0"))
    if second == 60 and minute % 15 == 14:  # A leap second stays in the minute that it ends.
        second, microsecond = 59, 999_999
    if halves:
        if len(halves) > 1 or not 1 <= hour <= 12:
            raise ValueError("AM and PM go with the hours 1 to 12")
        hour = hour % 12 + 12 * (halves[0].upper() == "P")
    if minute > 59 or second > 59 or (hour, minute, second, microsecond) > (24, 0, 0, 0):
        raise ValueError("no clock shows that time")
    return timedelta(0, 3600 * hour + 60 * minute + second, microsecond)


@lru_cache(maxsize=256)
def _zone_of(offset: str) -> timezone:
    digits = offset[1:].replace(":", "")
    digits = ("0" * (len(digits) % 2) + digits).ljust(6, "0")
    size = timedelta(hours=int(digits[:2]), minutes=int(digits[2:4]), seconds=int(digits[4:]))
    if size.days:
        raise ValueError(f"{offset} is no UTC offset")
    return timezone(-size if offset[0] == "-" else size)


@lru_cache(maxsize=1024)
def _date_of(text: str, has_zone: bool) -> date:
    """Records share their dates, so the library's slowness is paid once for each day."""
    from dateutil import parser

    if not (found := _DATE.fullmatch(text)):
        raise ValueError("its day and month could be in either order" if _NUMERIC_DATE.match(text) else _UNKNOWN)
    year = found["year"] or found["last"]
    if year and len(year) == 2:
        if not has_zone or not _MAIL_DATE.fullmatch(text):
            raise ValueError("its year has only two digits")
        year = str(int(year) + (2000 if year < "50" else 1900))  # As RFC 5322 and Oracle have it.
    try:
        if found["iso"]:
            day = parser.isoparse(found["iso"].upper()).date()
        else:
            rest = re.sub(r"[-/.]", " ", found["rest"] or found["named"])
            day = parser.parse(rest, default=datetime(int(year), 1, 1)).date()
            # It finds another place for a number that does not fit where it stands.
            if (day.year, day.day) != (int(year), int(re.findall(r"\d+", rest)[-1])):
                raise ValueError(rest)
    except (ValueError, OverflowError):
        raise ValueError("the calendar has no such day") from None
    if found["weekday"] and found["weekday"].lower() != _WEEKDAYS[day.weekday()]:
        raise ValueError(f"its weekday is not that of {day}")
    return day


class TimeFormat:
    """A `strptime` format that gives a whole date, and whose zone does not depend on the machine."""

    _SAMPLE = datetime(2021, 11, 23, 17, 45, 56, tzinfo=UTC)
    _SAMPLE_CLOCKS = (time(), time(17), time(17, 45), time(17, 45, 56))

    def __init__(self, format: str, what: str) -> None:
        self.format = format
        try:
            self._directives = set(re.findall("%(.)", format))
            self._says_utc = bool(re.search(r"(?<!%)(Z|UTC|GMT)\W*$", format))
            back = self.parse(self._SAMPLE.strftime(format))
        except (ValueError, TypeError, re.error) as error:
            raise FlowError(f"{what} must be a strptime format, not {brief(format)}: {error}") from None
        ignores_half = "p" in self._directives and "I" not in self._directives
        if back.date() != self._SAMPLE.date() or ignores_half or back.time() not in self._SAMPLE_CLOCKS:
            raise FlowError(
                f"{what} {format!r} does not tell one time. It needs the year, month and day, as "
                "'%d/%m/%Y %H:%M:%S' has them, and %I and %p go together"
            )

    def parse(self, text: str, tz: tzinfo | None = None) -> datetime:
        text = text.strip()
        if "f" in self._directives:
            text = re.sub(r"(?<=[.,]\d{6})\d{1,3}(?!\d)", "", text)  # %f stops at microseconds.
        if "Z" not in self._directives:
            moment = datetime.strptime(text, self.format.strip())
            return moment.replace(tzinfo=UTC) if self._says_utc and moment.tzinfo is None else moment
        # strptime's own %Z knows only UTC and the machine's zone, and then drops what it has read.
        for name in re.findall(r"[A-Za-z]+(?:/[A-Za-z][\w/+-]*)?", text[:MOST_CHARACTERS])[::-1]:
            try:
                moment = datetime.strptime(text, self.format.strip().replace("%Z", name))
            except ValueError:
                continue
            return moment if moment.tzinfo is not None else in_named_zone(moment, name, tz)
        raise ValueError(f"it does not match the format {self.format!r}")
