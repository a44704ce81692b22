"""Converts values for columns. The drivers would cut 1.5 to 1 and guess a time zone, so nothing is left to them.

Each function returns a plain built-in value, or raises TypeError or ValueError with what the column takes.
None is NULL, which none of them takes.
"""

import math
import numbers
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal, InvalidOperation
from enum import Enum
from typing import Any
from uuid import UUID

from ..arguments import parse_date, parse_datetime, parse_time
from ..payloads import dumps

Convert = Callable[[Any], Any]

# The least that rounds to infinity in four bytes.
_FLOAT4_OVERFLOW = 2.0**128 - 2.0**103
_MOST_WHOLE_DIGITS, _MOST_DECIMALS = 131_072, 16_383
# Forms of ISO 8601 that could be anything, unless a column's type says what they are.
_BARE_DATE = re.compile(r"\d{8}|\d{4}-?W\d\d", re.ASCII)
_BARE_TIME = re.compile(r"T?\d\d(\d\d(\d\d([.,]\d+)?)?)?|T\d\d:\d\d(:\d\d([.,]\d+)?)?", re.ASCII)
_READERS: dict[type, tuple[Convert, re.Pattern[str]]] = {
    datetime: (parse_datetime, _BARE_DATE),
    date: (parse_date, _BARE_DATE),
    time: (parse_time, _BARE_TIME),
}


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool)


def integer(bits: int) -> Convert:
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1

    def convert(value: Any) -> int:
        if type(value) is int and low <= value <= high:
            return value
        if not _is_number(value) or value != value:
            raise TypeError("a whole number")
        if not low <= value <= high:
            raise ValueError(f"a number from {low} to {high}")
        if value != int(value):
            raise ValueError("a whole number")
        return int(value)

    return convert


def float8(value: Any) -> float:
    if type(value) is float:
        return value
    if not _is_number(value):
        raise TypeError("a number")
    if value == value and sys.float_info.max < abs(value) < math.inf:
        raise ValueError("a number that fits in eight bytes")
    return float(value)


def float4(value: Any) -> float:
    number = float8(value)
    if _FLOAT4_OVERFLOW <= abs(number) < math.inf or 0 < abs(number) <= 2.0**-150:
        raise ValueError("a number that fits in four bytes")
    return number


def numeric(precision: int | None, scale: int) -> Convert:
    """The server rounds to the scale, and the result must have at most `precision` digits."""
    context, step = Context(prec=precision or 1, rounding=ROUND_HALF_UP), Decimal(1).scaleb(-scale)

    def convert(value: Any) -> str:
        if not (_is_number(value) or isinstance(value, str)):
            raise TypeError("a number")
        try:
            number = Decimal(value if isinstance(value, int | Decimal) else str(value))
        except InvalidOperation:
            raise ValueError("a number") from None
        if number.is_nan():
            return "NaN"
        if precision is not None:
            try:
                return str(context.quantize(number, step))
            except InvalidOperation:
                raise ValueError(f"a number that rounds to less than 1e{precision - scale} in size") from None
        exponent = number.as_tuple().exponent
        if isinstance(exponent, int) and (number.adjusted() >= _MOST_WHOLE_DIGITS or -exponent > _MOST_DECIMALS):
            raise ValueError(f"at most {_MOST_WHOLE_DIGITS} digits before the point and {_MOST_DECIMALS} after it")
        return str(number)

    return convert


def boolean(value: Any) -> bool:
    if type(value) is not bool:
        raise TypeError("True or False")
    return value


def text(value: Any) -> str:
    if type(value) is not str:
        value = value.value if isinstance(value, Enum) else value
        if not isinstance(value, str | UUID):
            raise TypeError("text")
        value = str.__str__(value) if isinstance(value, str) else str(value)
    if "\0" in value:
        raise ValueError("text without NUL characters")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError("text without lone surrogates") from None
    return value  # type: ignore[no-any-return]


def text_up_to(length: int) -> Convert:
    def convert(value: Any) -> str:
        if len(converted := text(value)) > length:
            raise ValueError(f"at most {length} characters")
        return converted

    return convert


def text_of_bytes(size: int) -> Convert:
    """For the types that cut longer text short."""

    def convert(value: Any) -> str:
        if len((converted := text(value)).encode()) > size:
            raise ValueError(f"text of at most {size} byte(s)")
        return converted

    return convert


def one_of(labels: list[str]) -> Convert:
    known = frozenset(labels)

    def convert(value: Any) -> str:
        if (label := text(value)) not in known:
            raise ValueError(f"one of {', '.join(map(repr, labels))}")
        return label

    return convert


def binary(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError("bytes")
    return bytes(value)


def uuid(value: Any) -> str:
    try:
        return str(value if isinstance(value, UUID) else UUID(text(value)))
    except (TypeError, ValueError):
        raise ValueError("a UUID") from None


def json(value: Any) -> str:
    if value is None:
        raise TypeError("a value")
    try:
        return dumps(value).decode()
    except (TypeError, ValueError) as error:
        raise TypeError(f"what JSON can hold ({error})") from None


def jsonb(value: Any) -> str:
    converted = json(value)
    if r"\u0000" in converted and r"\u0000" in converted.replace("\\\\", ""):
        raise ValueError("JSON without NUL characters")
    return converted


def _parsed(value: Any, kind: type[date] | type[time], wanted: str) -> Any:
    if isinstance(value, str):
        parse, bare = _READERS[kind]
        try:
            return parse(value)
        except ValueError as error:
            if not bare.fullmatch(value):
                raise ValueError(f"{wanted}, or that as text, but {error}") from None
            with suppress(ValueError):
                return kind.fromisoformat(value)
    if not isinstance(value, kind) or value != value:  # The NaT of pandas passes for a datetime.
        raise TypeError(f"{wanted}, or that as text")
    return value


def instant(value: Any) -> datetime:
    if type(value) is datetime and value.tzinfo is UTC:
        return value
    moment: datetime = _parsed(value, datetime, "a datetime with a time zone")
    if moment.utcoffset() is None:
        raise ValueError("a datetime with a time zone")
    return moment.astimezone(UTC)


def local_datetime(value: Any) -> datetime:
    moment: datetime = _parsed(value, datetime, "a datetime without a time zone")
    if moment.tzinfo is not None:
        raise ValueError("a datetime without a time zone (timestamptz takes one with)")
    return moment


def day(value: Any) -> date:
    converted: date = _parsed(value, date, "a date")
    if isinstance(converted, datetime):
        raise TypeError("a date without a time")
    return converted


def time_of_day(value: Any) -> time:
    converted: time = _parsed(value, time, "a time")
    if converted.tzinfo is not None:
        raise ValueError("a time without a time zone")
    return converted


def duration(value: Any) -> str:
    if not isinstance(value, timedelta):
        raise TypeError("a timedelta")
    return f"{value.days:+} days +{value.seconds}.{value.microseconds:06} seconds"
