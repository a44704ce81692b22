"""The fields of dataclasses, pydantic models, attrs classes and msgspec Structs, and their defaults.

A library is imported only for a class that it has made.
"""

import dataclasses
from collections.abc import Callable
from copy import deepcopy
from functools import lru_cache
from traceback import walk_tb
from typing import Any

# Makes a field's default for an object.
Default = Callable[[Any], Any]
# What a library's `__getstate__` gives.
State = dict[str, Any]

_FIELDS_SET = "__pydantic_fields_set__"


def is_pydantic(cls: type) -> bool:
    return hasattr(cls, "__pydantic_fields__")


def is_attrs(cls: type) -> bool:
    return hasattr(cls, "__attrs_attrs__")


@lru_cache(maxsize=1024)
def fields_of(cls: Any) -> dict[str, Default | None] | None:
    """None for a field that has no default, and for a class that declares no fields."""
    if dataclasses.is_dataclass(cls):
        own = getattr(cls, "__pydantic_fields__", {})
        return {
            field.name: _of_pydantic(own[field.name]) if field.name in own else _of_dataclass(field)
            for field in dataclasses.fields(cls)
        }
    if is_pydantic(cls):
        return {name: _of_pydantic(field) for name, field in cls.__pydantic_fields__.items()}
    if is_attrs(cls):
        return {field.name: _of_attrs(field) for field in cls.__attrs_attrs__}
    # A Struct's constructor applies its defaults.
    return dict.fromkeys(cls.__struct_fields__) if hasattr(cls, "__struct_fields__") else None


@lru_cache(maxsize=1024)
def positional_fields(cls: Any) -> tuple[str, ...] | None:
    """A Struct's fields, if a call with their values makes one that has just those."""
    names = getattr(cls, "__struct_fields__", None)
    return names if names and cls.__match_args__ == names and not hasattr(cls, "__post_init__") else None


def make_struct(cls: Any, fields: State) -> Any:
    """No Struct can be made without its `__post_init__`, which must not convert a field a second time."""
    if not hasattr(cls, "__post_init__"):
        return cls(**fields)
    from msgspec.structs import force_setattr

    try:
        made = cls(**fields)
    except Exception as error:
        # It may refuse its own results, as one that parses text does. With a `__dict__`, attributes could be missing.
        if cls.__dictoffset__ or (made := _being_made(cls, error)) is None:
            raise
    for name, value in fields.items():
        force_setattr(made, name, value)
    return made


def _being_made(cls: type, error: Exception) -> Any:
    """The `self` of the `__post_init__` that raised."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__) if frame.f_code.co_name == "__post_init__")
    selves = (frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in frames)
    return next((each for each in selves if type(each) is cls), None)


def _of_dataclass(field: dataclasses.Field[Any]) -> Default | None:
    if (factory := field.default_factory) is not dataclasses.MISSING:
        return lambda _: factory()
    return None if field.default is dataclasses.MISSING else lambda _: field.default


def _of_pydantic(field: Any) -> Default | None:
    if field.is_required():
        return None
    return lambda model: field.get_default(call_default_factory=True, validated_data=getattr(model, "__dict__", {}))


def _of_attrs(field: Any) -> Default | None:
    from attr import NOTHING

    default, convert = field.default, field.converter if callable(field.converter) else lambda value: value
    if default is NOTHING:
        return None
    if not hasattr(default, "takes_self"):
        return lambda _: convert(default)
    return lambda owner: convert(default.factory(owner) if default.takes_self else default.factory())


def attributes_in(state: State) -> State:
    """By name, whichever library made the state."""
    return state["__dict__"] | (state["__pydantic_extra__"] or {}) if _FIELDS_SET in state else state


def set_state(value: Any, state: State) -> None:
    """Also gives a field that the state lacks its default, last, since that may depend on the others."""
    cls: Any = type(value)
    if is_pydantic(cls) and not dataclasses.is_dataclass(cls):
        _set_pydantic_state(value, state)
        return
    attributes = attributes_in(state)
    if is_attrs(cls) and hasattr(cls, "__setstate__"):
        value.__setstate__(attributes)
    else:
        for name, attribute in attributes.items():
            object.__setattr__(value, name, attribute)
    for name, default in (fields_of(cls) or {}).items():
        if default is not None and name not in attributes:
            object.__setattr__(value, name, default(value))


def _set_pydantic_state(model: Any, state: State) -> None:
    if _FIELDS_SET not in state:  # Stored as another kind of class. It must equal a model that is made anew.
        no_extra: State | None = {} if model.model_config.get("extra") == "allow" else None
        hidden = {"__pydantic_extra__": no_extra, "__pydantic_private__": None}
        state = {"__dict__": state, _FIELDS_SET: set(state), **hidden}
    model.__setstate__(state)
    fields, values = fields_of(model.__class__) or {}, model.__dict__
    if list(values) != list(fields):
        extra = model.__pydantic_extra__ or {}
        # In the order of the class, which `model_dump` takes from here.
        for name, default in fields.items():
            if name in values or name in extra:
                values[name] = (values if name in values else extra).pop(name)
            elif default is not None:
                values[name] = default(model)
    for name, attribute in type(model).__private_attributes__.items():
        if name not in (private := model.__pydantic_private__ or {}):
            object.__setattr__(model, "__pydantic_private__", private | _private_default(name, attribute))


def _private_default(name: str, attribute: Any) -> State:
    from pydantic_core import PydanticUndefined

    if attribute.default_factory is not None:
        return {name: attribute.default_factory()}
    return {} if attribute.default is PydanticUndefined else {name: deepcopy(attribute.default)}
