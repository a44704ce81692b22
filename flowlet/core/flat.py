"""Copies a record whose fields cannot change, which takes a tenth of the time of `deepcopy` or a pickle."""

import copyreg
from collections.abc import Callable, Collection
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from functools import lru_cache
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

from .records import is_pydantic, struct_reader

IMMUTABLE = frozenset({NoneType, bool, int, float, str, bytes, Decimal, UUID, date, timedelta})

_HOOKS = ("__copy__", "__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__")
_set = object.__setattr__


class Copier(NamedTuple):
    # Whether none of the record's fields can change, and all pickle.
    is_flat: Callable[[Any], bool]
    copy: Callable[[Any], Any]


@lru_cache(1024)
def copier_of(cls: Any) -> Copier | None:
    """For a dict, a Struct or a pydantic model that has no way of its own to be copied or pickled."""
    if cls is dict:
        return Copier(lambda record: _are_flat(record.values()) and _are_flat(record), dict.copy)
    if read := struct_reader(cls):
        return Copier(lambda record: _are_flat(read(record)), cls.__copy__)
    if is_pydantic(cls) and cls not in copyreg.dispatch_table:
        own = [vars(base) for base in cls.__mro__[:-1] if base.__module__ != "pydantic.main"]
        if not any(each.get("__slots__") or each.keys() & _HOOKS for each in own):
            return Copier(_is_flat_model, _copy_model)
    return None


def _are_flat(values: Collection[Any]) -> bool:
    for value in values:
        if type(value) not in IMMUTABLE and not (type(value) is datetime and _is_offset(value.tzinfo)):
            return False
    return True


def _is_offset(zone: object) -> bool:
    """Python's or pydantic's. Other zones may not pickle."""
    return zone is None or type(zone) is timezone or type(zone).__module__ == "pydantic_core._pydantic_core"


def _is_flat_model(model: Any) -> bool:
    return model.__pydantic_extra__ is model.__pydantic_private__ is None and _are_flat(model.__dict__.values())


def _copy_model(model: Any) -> Any:
    copy = object.__new__(type(model))
    _set(copy, "__dict__", model.__dict__.copy())
    _set(copy, "__pydantic_fields_set__", model.__pydantic_fields_set__.copy())
    _set(copy, "__pydantic_extra__", None)
    _set(copy, "__pydantic_private__", None)
    return copy
