"""Pickles records and enums with the names of their parts, so that a changed class is noticed.

Plain pickle leaves a new field unset, and restores by position or number, which swaps reordered fields and members.
Stored pickles call `blank`, `fill`, `blank_model`, `fill_model`, `struct`, `named_tuple`, `enum_by_name` and
`enum_by_value` by name, so those are part of the stored format.

Validators and `__post_init__` do not run when an object is loaded, except a Struct's. An enum's members may be added,
reordered or renumbered, but a Flag, IntEnum or StrEnum is refused if a stored member's value has changed. A class with
pickling hooks of its own, and a model of a pydantic before 2.10, is left to plain pickle.
"""

import copyreg
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, Flag
from functools import lru_cache, partial
from operator import attrgetter, methodcaller
from types import MemberDescriptorType, MethodDescriptorType, SimpleNamespace
from typing import Any, NoReturn

from flowlet.core.errors import brief

from . import models

Reducer = Callable[[Any], Any]
Names = tuple[str, ...]

PROTOCOL = 5

_HOOKS = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__")
# The modules whose hooks store an object's attributes, and nothing else.
_GENERATORS = ("dataclasses", "pydantic.main", "attr._make")
_FEWEST_IN_COLUMNS = 16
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
        elif is_model(cls):
            self[cls] = _model_reducer(cls)
        elif is_struct(cls):
            self[cls] = _struct_reducer(cls)
        else:
            self[cls] = methodcaller("__reduce_ex__", PROTOCOL)
        return self[cls]


def _refuse_former(value: Former) -> NoReturn:
    raise ChangedClassError(brief(value))


def _customises(cls: type, hook: str) -> bool:
    method = getattr(cls, hook, None)
    return method is not getattr(object, hook, None) and getattr(method, "__module__", None) not in _GENERATORS


def is_model(cls: type) -> bool:
    """Whether it is a pydantic model or an attrs class that leaves pickling to its library."""
    declared = models.is_pydantic(cls) or models.is_attrs(cls)
    return declared and not dataclasses.is_dataclass(cls) and not any(_customises(cls, hook) for hook in _HOOKS)


def is_struct(cls: type) -> bool:
    """Whether it is a msgspec.Struct that leaves pickling to its library."""
    if not hasattr(cls, "__struct_fields__"):
        return False
    return type(cls.__reduce__) is MethodDescriptorType and not _customises(cls, "__reduce_ex__")


def _dataclass_reducer(cls: type) -> Reducer:
    arguments = (cls, _field_names(cls))
    slots = [name for base in cls.__mro__ for name, kind in vars(base).items() if type(kind) is MemberDescriptorType]

    def reduce(value: Any) -> tuple[Any, ...]:
        attributes = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        attributes.update(getattr(value, "__dict__", ()))
        return blank, arguments, attributes, None, None, fill

    return reduce


def _model_reducer(cls: type) -> Reducer:
    arguments = (cls, _field_names(cls))

    def reduce(value: Any) -> Any:
        state = value.__getstate__() or {}
        if not isinstance(state, dict):  # An attrs class with slots that has turned its own hooks off.
            return value.__reduce_ex__(PROTOCOL)
        return blank_model, arguments, state, None, None, fill_model

    return reduce


def _struct_reducer(cls: Any) -> Reducer:
    from msgspec.structs import astuple

    names = cls.__struct_fields__
    return lambda value: (struct, (cls, names, astuple(value)))


class StructColumns:
    """Pickles as a list of Structs of one class, a field at a time, and so with no call of Python's for each."""

    def __init__(self, values: list[Any]) -> None:
        self._values = values

    @staticmethod
    def suit(values: Any) -> bool:
        if type(values) is not list or len(values) < _FEWEST_IN_COLUMNS or not is_struct(cls := type(values[0])):
            return False
        return bool(cls.__struct_fields__) and cls not in copyreg.dispatch_table and len(set(map(type, values))) == 1

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self._values[0])
        columns = [list(map(attrgetter(name), self._values)) for name in cls.__struct_fields__]
        return list, (map(partial(struct, cls, cls.__struct_fields__), zip(*columns)),)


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


def changed(problem: str, /, **stored: Any) -> Former:
    if not _migrating.get():
        raise ChangedClassError(problem)
    return Former(**stored)


def _other_fields(cls: type, stored: Names, now: Names) -> str:
    return f"{cls.__qualname__} was stored with the fields {stored}, and now has {now}"


def _field_names(cls: Any) -> Names:
    return tuple(models.fields_of(cls) or ())


@lru_cache(maxsize=1024)
def _gained_fields(cls: Any, stored: Names) -> dict[str, models.Default] | None:
    """None if a field is gone, which may be a renaming, or if a new one has no default."""
    fields = models.fields_of(cls)
    if fields is None or not fields.keys() >= set(stored):
        return None
    gained = {name: default for name, default in fields.items() if name not in stored and default is not None}
    return gained if len(gained) + len(stored) == len(fields) else None


def _misfit(cls: Any, stored: Names, values: tuple[Any, ...] = ()) -> Former:
    return changed(_other_fields(cls, stored, _field_names(cls)), **dict(zip(stored, values)))


def _other_kind(cls: Any) -> Former:
    return changed(f"{cls.__qualname__} was stored as another kind of class")


def blank(cls: Any, stored: Names) -> Any:
    gained = _gained_fields(cls, stored)
    if gained is None:
        return _misfit(cls, stored)
    if not dataclasses.is_dataclass(cls):
        return _other_kind(cls)
    value = object.__new__(cls)  # type: ignore[arg-type]
    for name, default in gained.items():
        object.__setattr__(value, name, default(value))
    return value


def fill(value: Any, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)


def blank_model(cls: Any, stored: Names) -> Any:
    if _gained_fields(cls, stored) is None:
        return _misfit(cls, stored)
    return _other_kind(cls) if hasattr(cls, "__struct_fields__") else object.__new__(cls)


def fill_model(value: Any, state: models.State) -> None:
    models.set_state(value, state)


def struct(cls: Any, stored: Names, values: tuple[Any, ...]) -> Any:
    if stored == models.positional_fields(cls):
        return cls(*values)
    if not hasattr(cls, "__struct_fields__") and models.fields_of(cls) is not None:
        # No longer a Struct. Its constructor could convert the values again, or ignore some.
        fill_model(value := blank_model(cls, stored), dict(zip(stored, values)))
        return value
    try:
        return models.make_struct(cls, dict(zip(stored, values)))
    except TypeError:
        if set(stored) == set(_field_names(cls)):
            raise
        return _misfit(cls, stored, values)


def named_tuple(cls: Any, stored: Names, values: tuple[Any, ...]) -> Any:
    """No change is made good: it may be a key, and would then no longer find its state."""
    now = getattr(cls, "_fields", ())
    if now == stored:
        return tuple.__new__(cls, values)
    return changed(_other_fields(cls, stored, now), **dict(zip(stored, values)))


def enum_by_name(cls: Any, name: str) -> Any:
    if name in cls.__members__:
        return cls[name]
    return changed(f"{cls.__qualname__}.{name} is no longer a member", name=name)


def enum_by_value(cls: Any, value: Any, members: dict[str, Any]) -> Any:
    """`members` are those that the value stood for."""
    for name, former in members.items():
        if name not in cls.__members__ or cls[name].value != former:
            return changed(f"{cls.__qualname__}.{name} is no longer {former!r}", name="|".join(members), value=value)
    return cls(value)
