"""Turns a cell into the type that the user named. The constructors alone would misread: `bool("false")` is True."""

import re
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from typing import Any

Parser = Callable[[str], Any]

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ISO_SHAPES: dict[Any, tuple[re.Pattern[str], str]] = {
    date: (re.compile(r"\d{4}-\d\d-\d\d$"), "2024-01-31"),
    datetime: (re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:|$)"), "2024-01-31T23:59:00"),
    time: (re.compile(r"\d\d:\d\d"), "23:59:00"),
}
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(inf|infinity|nan)", re.IGNORECASE)
_THOUSAND_OR_FRACTION = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
# By decimal mark: a number's whole part, with one and the same mark between its groups of three.
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} '\u00a0\u202f])\d{{3}}(\1\d{{3}})*")
    for mark, other in (".,", ",.")
}


def parser_for(kind: Parser, decimal: str | None, point_is_doubtful: bool) -> Parser:
    """It is given a cell without the spaces around it, and never an empty one."""
    if kind is int or kind is float or kind is Decimal:
        if decimal is not None:
            return partial(_marked_number, kind, decimal)
        return partial(_plain_number, kind, point_is_doubtful)
    if isinstance(kind, type) and kind in _ISO_SHAPES:
        return partial(_iso, kind)
    return _truth if kind is bool else kind


def _plain_number(kind: Parser, point_is_doubtful: bool, text: str) -> Any:
    if text.isdecimal():
        return kind(text)
    if not _PLAIN.fullmatch(text):
        if "," in text:
            raise ValueError("it has a comma. For 1,5 or 1.234,5 pass decimal=',', and for 1,234.5 decimal='.'")
        raise ValueError("it is not a plain number. For another spelling give a function in types")
    if point_is_doubtful and _THOUSAND_OR_FRACTION.fullmatch(text):
        raise ValueError("its point may mark decimals or thousands: pass decimal='.' or decimal=','")
    return kind(text)


def _marked_number(kind: Parser, decimal: str, text: str) -> Any:
    whole, mark, fraction = text.partition(decimal)
    if grouped := _GROUPED[decimal].fullmatch(whole):
        whole = whole.replace(grouped[1], "")
    plain = f"{whole}.{fraction}" if mark else whole
    if "." in whole or not _PLAIN.fullmatch(plain):
        raise ValueError(f"it is not a number with decimal={decimal!r}")
    return kind(plain)


def _iso(kind: Any, text: str) -> Any:
    shape, example = _ISO_SHAPES[kind]
    if not shape.match(text):
        raise ValueError(
            f"it is not written like {example}. For another spelling give a function in types, "
            "such as lambda text: datetime.strptime(text, '%d.%m.%Y')"
        )
    return kind.fromisoformat(text)


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError(f"it is none of {', '.join(_TRUTHS)}. For other words give a function in types")
    return _TRUTHS[text.lower()]
