"""Makes a key of any plain value, so that equal records have equal keys. These keys are part of the stored format."""

import dataclasses
from collections.abc import Callable, Mapping, Set
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from operator import itemgetter
from typing import Any

from .errors import brief, type_name
from .keys import checked_key, encode_key
from .records import field_names, is_pydantic

_PLAIN = frozenset({type(None), bool, int, str, bytes})
_are_plain = _PLAIN.issuperset
_NAN = (b"\0nan",)


def comparable(value: Any) -> Any:
    """What cannot be a key becomes a tuple that begins with a tag. A zero byte sets the tags apart from users' data."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return value
    if kind is dict:
        tag, read = _plan_of_dict(tuple(value))
        parts = read(value)
        return tag + (parts if _are_plain(map(type, parts)) else _each(parts))
    if kind is float:
        return value if value == value else _NAN
    if isinstance(value, tuple):
        return _each(value)
    if isinstance(value, list):
        return b"\0list", *_each(value)
    if (plan := _plan_of_record(kind)) is not None:
        # Leaving None out lets the class gain a field with that default, and still know its repeats.
        fields = {name: part for name in plan[1] if (part := getattr(value, name)) is not None}
        if is_pydantic(kind):
            fields.update(value.model_extra or {})
        return plan[0], comparable(fields)
    return _of_rare(value)


def _each(parts: Any) -> tuple[Any, ...]:
    return tuple([part if type(part) in _PLAIN else comparable(part) for part in parts])


@lru_cache(1024)
def _plan_of_dict(names: tuple[Any, ...]) -> tuple[tuple[bytes], Callable[[Any], tuple[Any, ...]]]:
    """One tag has all the names, and is shared by the records that have them."""
    encoded = {name: encode_key(comparable(name)) for name in names}
    ordered = sorted(names, key=encoded.__getitem__)
    tag = b"\0dict" + b"".join(sorted(encoded.values()))
    return (tag,), itemgetter(*ordered) if len(names) > 1 else lambda value: tuple(value.values())


@lru_cache(1024)
def _plan_of_record(cls: Any) -> tuple[bytes, list[str]] | None:
    if (names := field_names(cls)) is None:
        return None
    ignored = (
        {each.name for each in dataclasses.fields(cls) if not each.compare} if dataclasses.is_dataclass(cls) else ()
    )
    return b"\0record " + cls.__qualname__.encode(), [name for name in names if name not in ignored]


def _of_rare(value: Any) -> Any:
    if isinstance(value, Mapping):
        return comparable(dict(value))
    if isinstance(value, Set):
        return b"\0set", *sorted(_each(value), key=encode_key)
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, timedelta):
        return b"\0timedelta", value.days, value.seconds, value.microseconds
    if isinstance(value, time) or (isinstance(value, datetime) and value.utcoffset() is None):
        return b"\0time", value.isoformat()
    if (isinstance(value, float) and value != value) or (isinstance(value, Decimal) and value.is_nan()):
        return _NAN
    try:
        return checked_key(value)
    except TypeError:
        raise TypeError(
            f"distinct cannot compare {brief(value)}, of type {type_name(value)}: "
            "give it a function or a field that picks plain data, such as an id"
        ) from None
