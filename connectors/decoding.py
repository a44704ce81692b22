"""How bytes become records, which is the same in every source."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable
from gc import get_referents, is_tracked
from itertools import accumulate
from typing import Any

import msgspec
import orjson

from .arguments import require_function

Decode = Callable[[bytes], Any]

# Python's own recursion, as in `deepcopy` and `pickle`, takes two of its 1,000 frames for each level.
MOST_LEVELS = 200
# As in Python and msgspec. The time to read an integer grows with the square of its digits.
MOST_DIGITS = 4300

_TOO_DEEP = f"nested more than {MOST_LEVELS} levels deep, which is the limit"
_CONTAINERS = (dict, list, tuple)
# On Python 3.11 only the recursion limit keeps a parser within the C stack, and a program may have raised it.
_SAFE_RECURSION_LIMIT = 10_000
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff"), bytes(set(range(256)).difference(b"[{]}"))
# Whether no line is longer than so many bytes. The pattern moves in strides, and not line by line.
# A level takes two bytes or more, and one of objects five, as in `{"":0}`.
_FEW_IN_EACH_LINE, _SHORT_LINES, _SHORT_FLAT_LINES = (
    re.compile(rb"(?s)(?:.{0,%d}\n)*+.{0,%d}" % (most, most)).fullmatch
    for most in (MOST_LEVELS, 2 * MOST_LEVELS, 5 * MOST_LEVELS)
)
_ALL_BUT_OPENERS = bytes(set(range(256)).difference(b"[{\n"))

# Not orjson, which rounds an integer beyond 64 bits to a float.
_parse = msgspec.json.Decoder().decode


class LimitError(ValueError):
    """Input that is well formed, but past a limit of size or nesting."""


def loads(data: bytes | str) -> Any:
    """Reads JSON as flowlet's sources do: integers are exact, and `NaN` and `Infinity` are floats.

    It raises a `ValueError` for what is malformed, or past the limits of nesting and digits.

    Any other number is a float, so it keeps about 16 digits and is refused beyond about 1.8e308. A BOM is dropped, a
    key that occurs twice has its last value, and a lone surrogate is refused. `sys.set_int_max_str_digits` does not
    change the limit on digits. A connector takes `decode=orjson.loads` to mean this function.
    """
    try:
        if sys.getrecursionlimit() > _SAFE_RECURSION_LIMIT and _levels_in(data) > MOST_LEVELS:
            raise RecursionError
        try:
            value = _parse(data)
        except (msgspec.DecodeError, UnicodeError, TypeError):  # The last for a subclass of str.
            value = _parse_as_python(data)
    except RecursionError:
        raise LimitError(_TOO_DEEP) from None
    if len(data) > 2 * MOST_LEVELS and _json_too_deep([value]):
        raise LimitError(_TOO_DEEP)
    return value


def load_plain_items(array: bytes) -> list[Any] | None:
    """The items of a JSON array, of any depth. None if any needs `loads`, to read it or to refuse it."""
    if sys.getrecursionlimit() > _SAFE_RECURSION_LIMIT and _levels_in(array) > MOST_LEVELS:
        return None
    try:
        items: list[Any] = _parse(array)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return items


def lines_too_deep(values: list[Any], text: bytes, *, flat: bool) -> bool:
    """For values that were a line of the text each. If `flat`, they hold no arrays."""
    return not (_SHORT_FLAT_LINES if flat else _SHORT_LINES)(text) and _json_too_deep(values)


def may_hide_faults(data: bytes) -> bool:
    """Whether it could be too deep or not UTF-8, which a typed parser overlooks in the fields that it skips."""
    return (len(data) > 2 * MOST_LEVELS and data.count(b"[") + data.count(b"{") > MOST_LEVELS) or not _is_utf8(data)


def lines_may_hide_faults(text: bytes, *, flat: bool) -> bool:
    """The same for any of many lines."""
    short = (_SHORT_FLAT_LINES if flat else _SHORT_LINES)(text)
    return not ((short or _FEW_IN_EACH_LINE(text.translate(None, _ALL_BUT_OPENERS))) and _is_utf8(text))


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def decoder_of(decode: Decode, what: str) -> Decode:
    """`orjson.loads` is the published name of the brokers' default, so it means the same as leaving `decode` out."""
    require_function(decode, what)
    return loads if decode is orjson.loads else decode


def decode_each(decode: Decode, payloads: Iterable[bytes | None]) -> tuple[list[Any], dict[int, Exception]]:
    """A value for each payload, and by index the errors of those that have None in its place. None stays None."""
    values: list[Any] = []
    errors: dict[int, Exception] = {}
    for data in payloads:
        try:
            values.append(None if data is None else decode(data))
        except Exception as error:
            errors[len(values)] = error
            values.append(None)
    if decode is not loads and too_deep(values):
        for index, value in enumerate(values):
            if too_deep([value]):
                values[index], errors[index] = None, LimitError(_TOO_DEEP)
        errors = dict(sorted(errors.items()))
    return values, errors


def _json_too_deep(values: list[Any]) -> bool:
    """The collector lists a whole level's contents in one call, and does not track a dict of plain values."""
    level = list(filter(is_tracked, values))
    for _ in range(MOST_LEVELS):
        if not level:
            return False
        level = get_referents(*level)
    return _has_containers(level)


def too_deep(level: list[Any]) -> bool:
    """For any values. Unlike those of JSON, they may share parts, or lead through a class to the whole program."""
    for _ in range(MOST_LEVELS):
        containers = {id(each): each for each in filter(is_tracked, level) if isinstance(each, _CONTAINERS)}
        if not containers:
            return False
        level = get_referents(*containers.values())
    return _has_containers(level)


def _has_containers(level: list[Any]) -> bool:
    return any(isinstance(each, _CONTAINERS) for each in level)


def _levels_in(data: bytes | str) -> int:
    """By the brackets outside strings, so without recursion."""
    data = data.encode(errors="replace") if isinstance(data, str) else bytes(data)
    outside_strings = b"".join(data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    return max(accumulate(memoryview(outside_strings.translate(*_BRACKETS_AS_STEPS)).cast("b")), default=0)


def _parse_as_python(data: bytes | str) -> Any:
    """It knows NaN and the infinities, and its errors have a line and a column."""
    try:
        text = data if isinstance(data, str) else str(data, "utf-8")
    except UnicodeDecodeError as error:
        problem = f"byte {error.start + 1} is {data[error.start]:#04x}, which is not UTF-8"
        raise json.JSONDecodeError(problem, "", 0) from None
    text = text.removeprefix("\ufeff")  # .NET writes one before a message, and files that were joined keep theirs.
    value = _python_decoder.decode(text)
    if "\\ud" in text or "\\uD" in text:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            lone = f"\\u{ord(error.object[error.start]):04x}"
            raise json.JSONDecodeError(f"{lone} is a lone surrogate", text, max(0, text.lower().find(lone))) from None
    return value


def _integer(digits: str) -> int:
    if (count := len(digits.removeprefix("-"))) > MOST_DIGITS:
        raise LimitError(f"an integer has {count:,} digits, and the limit is {MOST_DIGITS:,}: write it as a string")
    return int(digits)


def _float(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise LimitError(f"the number {digits[:40]} is too large for a float: write it as a string")
    return number


_python_decoder = json.JSONDecoder(parse_int=_integer, parse_float=_float)
