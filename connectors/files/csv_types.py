"""Turns a cell into the type that the user named. The constructors alone would misread: `bool("false")` is True."""

import re
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from typing import Any

from ..arguments import parse_date, parse_datetime, parse_time

Parser = Callable[[str], Any]

_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
_TRUTHS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False)
_TIMES: dict[Any, Parser] = {date: parse_date, datetime: parse_datetime, time: parse_time}
_PLAIN = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?(inf|infinity|nan)", re.IGNORECASE)
_THOUSAND_OR_FRACTION = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_MINUS = "\N{MINUS SIGN}"  # As in Swedish, Finnish and Norwegian.
_EITHER_MARK = "may mark decimals or thousands: pass decimal='.' or decimal=','"
# From here on, a spreadsheet saves a long id in scientific notation, and without its last digits.
_ROUNDED_FROM = 10**11
# By decimal mark: a number's whole part, with one and the same mark between its groups of three.
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} '\u00a0\u202f])\d{{3}}(\1\d{{3}})*")
    for mark, other in (".,", ",.")
}


def parser_for(kind: Parser, decimal: str | None, takes_comma: bool, has_points: bool) -> Parser:
    """It is given a cell without the spaces around it, and never an empty one.

    `has_points` says that the column has been seen with a point that can only be a decimal one. Without that, a
    column that takes a decimal comma may also have a point between thousands.
    """
    if kind is int or kind is float or kind is Decimal:
        convert = _whole if kind is int else kind
        if decimal is not None:
            return partial(_marked_number, convert, decimal)
        point_is_doubtful = kind is int or (takes_comma and not has_points)
        return partial(_unmarked_number, kind, convert, point_is_doubtful, takes_comma)
    if isinstance(kind, type) and kind in _TIMES:
        return partial(_time, _TIMES[kind])
    return _truth if kind is bool else kind


def _unmarked_number(kind: Parser, convert: Parser, point_is_doubtful: bool, takes_comma: bool, text: str) -> Any:
    if text.isdecimal() or (kind is int and text.removeprefix("-").isdecimal()):
        return kind(text)
    if _PLAIN.fullmatch(text):
        if point_is_doubtful and _THOUSAND_OR_FRACTION.fullmatch(text):
            raise ValueError(f"its point {_EITHER_MARK}")
        return convert(text)
    if text.startswith(_MINUS):
        return _unmarked_number(kind, convert, point_is_doubtful, takes_comma, f"-{text[1:]}")
    if "," not in text:
        if (plain := _without_marks(".", text)) and not text.isascii():  # A no-break space has no other meaning.
            return convert(plain)
        if plain or _without_marks(",", text):
            raise ValueError("it seems to have marks between thousands, which need decimal='.' or decimal=','")
        raise ValueError("it is not a plain number. For another spelling give a function in types")
    if _THOUSAND_OR_FRACTION.fullmatch(text):
        raise ValueError(f"its comma {_EITHER_MARK}")
    if takes_comma and (plain := _without_marks(",", text)):
        return convert(plain)
    raise ValueError("it has a comma. For 1,5 or 1.234,5 pass decimal=',', and for 1,234.5 decimal='.'")


def _marked_number(convert: Parser, decimal: str, text: str) -> Any:
    if plain := _without_marks(decimal, text):
        return convert(plain)
    if text.startswith(_MINUS):
        return _marked_number(convert, decimal, f"-{text[1:]}")
    raise ValueError(f"it is not a number with decimal={decimal!r}")


def _without_marks(decimal: str, text: str) -> str | None:
    """The number as Python writes it, if it is one."""
    whole, mark, fraction = text.partition(decimal)
    if grouped := _GROUPED[decimal].fullmatch(whole):
        whole = whole.replace(grouped[1], "")
    plain = f"{whole}.{fraction}" if mark else whole
    return plain if "." not in whole and _PLAIN.fullmatch(plain) else None


def _whole(plain: str) -> int:
    """pandas writes 1 as 1.0 in a column that has gaps, and R writes 100000 as 1e+05. No float is involved."""
    digits, _, fraction = plain.partition(".")
    if digits.lstrip("+-").isdecimal() and not fraction.strip("0"):
        return int(digits)
    number = Decimal(plain)
    if not number.is_finite() or number != number.to_integral_value():
        raise ValueError("it is not a whole number")
    if number.copy_abs() >= _ROUNDED_FROM:
        raise ValueError("it may have lost its last digits. Save it in full, or read it as a float")
    return int(number)


def _time(parse: Parser, text: str) -> Any:
    try:
        return parse(text)
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"{error}. Give a function in types, such as lambda text: datetime.strptime(text, '%d.%m.%Y')"
        ) from None


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError(f"it is none of {', '.join(_TRUTHS)}. For other words give a function in types")
    return _TRUTHS[text.lower()]
