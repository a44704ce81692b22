"""Copies a record whose fields cannot change, which takes a tenth of the time of `deepcopy` or a pickle."""

import copyreg
from collections.abc import Callable, Collection
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from functools import lru_cache
from types import NoneType
from typing import Any
from uuid import UUID

from .records import is_pydantic, struct_reader

IMMUTABLE = frozenset({NoneType, bool, int, float, str, bytes, Decimal, UUID, date, timedelta})

_HOOKS = ("__copy__", "__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__")
_set = object.__setattr__


def is_flat(values: Collection[Any]) -> bool:
    """Whether none can change, and all pickle."""
    for value in values:
        if type(value) not in IMMUTABLE and not (type(value) is datetime and _is_offset(value.tzinfo)):
            return False
    return True


@lru_cache(1024)
def flat_copier(cls: Any) -> Callable[[Any], Any] | None:
    """For a dict, a Struct or a pydantic model that has no way of its own. It gives None unless the record is flat."""
    if cls is dict:
        return lambda record: record.copy() if is_flat(record.values()) and is_flat(record) else None
    if read := struct_reader(cls):
        return lambda record: record.__copy__() if is_flat(read(record)) else None
    if (
        is_pydantic(cls)
        and cls not in copyreg.dispatch_table
        and not any(base.__dict__.get("__slots__") for base in _users_classes(cls))
    ):
        return None if any(hook in vars(base) for base in _users_classes(cls) for hook in _HOOKS) else _copy_model
    return None


def _users_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__[:-1] if base.__module__ != "pydantic.main" or base.__name__ != "BaseModel"]


def _is_offset(zone: object) -> bool:
    """Python's or pydantic's. Other zones may not pickle."""
    return zone is None or type(zone) is timezone or type(zone).__module__ == "pydantic_core._pydantic_core"


def _copy_model(model: Any) -> Any:
    if model.__pydantic_extra__ is not None or model.__pydantic_private__ is not None:
        return None
    if not is_flat((fields := model.__dict__).values()):
        return None
    copy = object.__new__(type(model))
    _set(copy, "__dict__", fields.copy())
    _set(copy, "__pydantic_fields_set__", model.__pydantic_fields_set__.copy())
    _set(copy, "__pydantic_extra__", None)
    _set(copy, "__pydantic_private__", None)
    return copy
