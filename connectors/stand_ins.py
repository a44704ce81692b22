"""Structs that msgspec reads in the place of classes which it would not read as their users expect.

It wants an array for a NamedTuple, and makes a dataclass without its `__init__`, so it knows no `InitVar` and asks
the input for a field with `init=False`. A class that holds one of these, at any depth, needs a stand-in too.
"""

import dataclasses
import inspect
from functools import partial, reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import asdict, astuple

from .arguments import field_names, is_pydantic, is_typed_dict

_PLAIN = (object, msgspec.UnsetType)
_STRUCT_OPTIONS = ("tag", "tag_field", "array_like", "forbid_unknown_fields")


def is_validated(cls: Any) -> bool:
    """Whether pydantic makes it: a model, or a dataclass of pydantic's."""
    return is_pydantic(cls) or (dataclasses.is_dataclass(cls) and "__pydantic_validator__" in vars(cls))


def inputs_of(cls: Any) -> dict[str, tuple[str, Any, bool]]:
    """By the name of each argument of a class: its name in the input, its annotation, and whether it is required."""
    if issubclass(cls, Struct):
        return {each.name: (each.encode_name, each.type, each.required) for each in msgspec.structs.fields(cls)}
    hints = get_type_hints(cls, include_extras=True)
    if is_typed_dict(cls):
        return {name: (name, *_without_mark(hint, name in cls.__required_keys__)) for name, hint in hints.items()}
    inputs = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        hint = hints.get(name, Any)
        hint = hint.type if isinstance(hint, dataclasses.InitVar) else hint
        inputs[name] = name, hint, parameter.default is parameter.empty
    return inputs


def _without_mark(hint: Any, required: bool) -> tuple[Any, bool]:
    """`__required_keys__` misses the marks in annotations that are postponed."""
    origin = get_origin(hint)
    return (get_args(hint)[0], origin is Required) if origin in (Required, NotRequired) else (hint, required)


class StandIns:
    """Those of one record class. It raises a TypeError for a field that msgspec cannot read."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self._stand_ins: dict[type, Any] = {}
        # By stand-in: its class, and the fields that may hold further stand-ins.
        self._classes: dict[type, tuple[Any, list[str]]] = {}
        self._needed = False
        replaced = self._replaced(cls, cls.__name__)
        self.annotation = replaced if self._needed else cls

    def finish_all(self, records: list[Any]) -> list[Any]:
        """Puts the user's classes in the place of the stand-ins."""
        stand_in = self._stand_ins[self._cls]
        if issubclass(self._cls, tuple) and not self._classes[stand_in][1]:
            make = partial(tuple.__new__, self._cls) if "_fields" in vars(self._cls) else self._by_position
            return [make(astuple(each)) if type(each) is stand_in else each for each in records]
        return [self._finish(each) for each in records]

    def _by_position(self, values: tuple[Any, ...]) -> Any:
        return self._cls(*values)

    def _finish(self, value: Any) -> Any:
        kind = type(value)
        if kind in self._classes:
            cls, nested = self._classes[kind]
            given = {name: part for name, part in asdict(value).items() if part is not UNSET}
            return cls(**given | {name: self._finish(given[name]) for name in nested if name in given})
        if kind is dict:
            return {key: self._finish(part) for key, part in value.items()}
        return kind(map(self._finish, value)) if kind in (list, tuple, set, frozenset) else value

    def _replaced(self, hint: Any, field: str) -> Any:
        origin, arguments = get_origin(hint), get_args(hint)
        if origin is Annotated:
            inner = self._replaced(arguments[0], field)
            return hint if inner is arguments[0] else hint.copy_with((inner,))
        if origin is None or origin is Literal:
            return self._replaced_class(hint, field) if isinstance(hint, type) else hint
        parts = tuple(self._replaced(each, field) for each in arguments)
        if field_names(origin) is not None or all(new is old for new, old in zip(parts, arguments)):
            return hint
        return reduce(or_, parts) if origin in (Union, UnionType) else origin[parts]

    def _replaced_class(self, cls: Any, field: str) -> Any:
        if is_pydantic(cls):
            return cls
        if field_names(cls) is None:
            if isinstance(msgspec.inspect.type_info(cls), msgspec.inspect.CustomType) and cls not in _PLAIN:
                raise TypeError(f"msgspec cannot make the {cls.__name__} of {field}. Give the field a plain type")
            return cls
        if cls not in self._stand_ins:
            self._define(cls)
        # Python's own JSON has an array for a named tuple.
        return self._stand_ins[cls] | cls if issubclass(cls, tuple) else self._stand_ins[cls]

    def _define(self, cls: Any) -> None:
        inputs = inputs_of(cls)
        self._needed |= issubclass(cls, tuple) or is_validated(cls) or inputs.keys() != set(field_names(cls) or ())
        options = {name: getattr(cls.__struct_config__, name) for name in _STRUCT_OPTIONS if issubclass(cls, Struct)}
        fields = [(name, Any, _field(cls, name, key, required)) for name, (key, _, required) in inputs.items()]
        # It is hashable for a set to hold it. Its annotations come afterwards, since a class may hold itself.
        stand_in = msgspec.defstruct(cls.__name__, fields, kw_only=True, eq=False, **options)
        self._stand_ins[cls] = stand_in
        hints = {name: self._replaced(hint, f"{cls.__name__}.{name}") for name, (_, hint, _) in inputs.items()}
        stand_in.__annotations__.update(hints)
        self._classes[stand_in] = cls, [name for name, (_, hint, _) in inputs.items() if hints[name] is not hint]


def _field(cls: Any, name: str, key: str, required: bool) -> Any:
    """Other classes than tuples fill in their own defaults."""
    if required:
        return msgspec.field(name=key)
    default = inspect.signature(cls).parameters[name].default if issubclass(cls, tuple) else UNSET
    return msgspec.field(name=key, default_factory=lambda: default)
