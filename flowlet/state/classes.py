"""Pickles dataclasses, named tuples and enums with the names of their parts, so that a changed class is noticed.

Plain pickle restores them by position or number, which swaps reordered fields and members. Stored pickles call
`blank`, `fill`, `named_tuple`, `enum_by_name` and `enum_by_value` by name, so those are part of the stored format.
"""

import copyreg
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, Flag
from functools import lru_cache
from operator import methodcaller
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NoReturn

from flowlet.core.errors import brief

Reducer = Callable[[Any], Any]
Names = tuple[str, ...]

PROTOCOL = 5

_HOOKS = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__")
_migrating = ContextVar("migrating", default=False)


class ChangedClassError(Exception):
    """The class can no longer hold what was stored."""


class Former(SimpleNamespace):
    """The old fields of an object that its class can no longer hold. It may be in a set, and is never stored."""

    __hash__ = object.__hash__  # type: ignore[assignment]


@contextmanager
def for_migration() -> Iterator[None]:
    """An object that its class can no longer hold is then loaded as a Former."""
    token = _migrating.set(True)
    try:
        yield
    finally:
        _migrating.reset(token)


class Reducers(dict[type, Reducer]):
    """A pickler's dispatch table. The pickler asks it only about types that are not built in."""

    def __missing__(self, cls: type) -> Reducer:
        if issubclass(cls, type):
            raise KeyError(cls)  # Classes are pickled by name.
        if cls in copyreg.dispatch_table:
            return copyreg.dispatch_table[cls]
        if cls is Former:
            return _refuse_former
        if issubclass(cls, Enum) and cls.__reduce_ex__ is Enum.__reduce_ex__:
            self[cls] = _reduce_member
        elif dataclasses.is_dataclass(cls) and not any(_customises(cls, hook) for hook in _HOOKS):
            self[cls] = _dataclass_reducer(cls)
        elif issubclass(cls, tuple) and hasattr(cls, "_fields") and not any(_customises(cls, h) for h in _HOOKS[1:5]):
            self[cls] = _reduce_named_tuple
        else:
            self[cls] = methodcaller("__reduce_ex__", PROTOCOL)
        return self[cls]


def _refuse_former(value: Former) -> NoReturn:
    raise ChangedClassError(brief(value))


def _customises(cls: type, hook: str) -> bool:
    method = getattr(cls, hook, None)
    return method is not getattr(object, hook, None) and getattr(method, "__module__", None) != "dataclasses"


def _dataclass_reducer(cls: type) -> Reducer:
    arguments = (cls, _field_names(cls))
    slots = [name for base in cls.__mro__ for name, kind in vars(base).items() if type(kind) is MemberDescriptorType]

    def reduce(value: Any) -> tuple[Any, ...]:
        attributes = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        attributes.update(getattr(value, "__dict__", ()))
        return blank, arguments, attributes, None, None, fill

    return reduce


def _reduce_named_tuple(value: Any) -> tuple[Any, ...]:
    return named_tuple, (type(value), value._fields, tuple(value)), getattr(value, "__dict__", None) or None


def _reduce_member(member: Any) -> tuple[Any, ...]:
    """Each is restored by what identifies it as a key."""
    cls = type(member)
    if isinstance(member, Flag):
        return enum_by_value, (cls, member.value, {flag.name: flag.value for flag in member if flag.name})
    if member.name not in cls.__members__:  # Made up by the class's `_missing_`.
        return enum_by_value, (cls, member.value, {})
    if issubclass(cls, int | float | str | bytes | tuple):
        return enum_by_value, (cls, member.value, {member.name: member.value})
    return enum_by_name, (cls, member.name)


def _changed(problem: str, /, **stored: Any) -> Former:
    if not _migrating.get():
        raise ChangedClassError(problem)
    return Former(**stored)


def _other_fields(cls: type, stored: Names, now: Names) -> str:
    return f"{cls.__qualname__} was stored with the fields {stored}, and now has {now}"


def _field_names(cls: Any) -> Names:
    return tuple(field.name for field in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else ()


@lru_cache(maxsize=1024)
def _gained_fields(cls: Any, stored: Names) -> list[dataclasses.Field[Any]] | None:
    """None if a field is gone, which may be a renaming, or if a new one has no default."""
    if not dataclasses.is_dataclass(cls) or not set(stored) <= set(_field_names(cls)):
        return None
    gained = [field for field in dataclasses.fields(cls) if field.name not in stored]
    missing = dataclasses.MISSING
    return None if any(f.default is missing and f.default_factory is missing for f in gained) else gained


def blank(cls: Any, stored: Names) -> Any:
    gained = _gained_fields(cls, stored)
    if gained is None:
        return _changed(_other_fields(cls, stored, _field_names(cls)))
    value = object.__new__(cls)
    for field in gained:
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        object.__setattr__(value, field.name, default)
    return value


def fill(value: Any, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)


def named_tuple(cls: Any, stored: Names, values: tuple[Any, ...]) -> Any:
    """No change is made good: it may be a key, and would then no longer find its state."""
    now = getattr(cls, "_fields", ())
    if now == stored:
        return tuple.__new__(cls, values)
    return _changed(_other_fields(cls, stored, now), **dict(zip(stored, values)))


def enum_by_name(cls: Any, name: str) -> Any:
    if name in cls.__members__:
        return cls[name]
    return _changed(f"{cls.__qualname__}.{name} is no longer a member", name=name)


def enum_by_value(cls: Any, value: Any, members: dict[str, Any]) -> Any:
    """`members` are those that the value stood for."""
    for name, former in members.items():
        if name not in cls.__members__ or cls[name].value != former:
            return _changed(f"{cls.__qualname__}.{name} is no longer {former!r}", name="|".join(members), value=value)
    return cls(value)
