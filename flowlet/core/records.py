"""The classes of typed records, and their fields."""

import copyreg
import dataclasses
from collections.abc import Callable
from difflib import get_close_matches
from functools import lru_cache
from types import MethodDescriptorType, NoneType, UnionType
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from .errors import FlowError, brief

KINDS = "a msgspec.Struct, dataclass, NamedTuple, TypedDict or pydantic model"

_COPYING_HOOKS = ("__copy__", "__deepcopy__", "__reduce__", "__reduce_ex__")


def is_typed_dict(cls: object) -> bool:
    """Also that of typing_extensions, which `typing.is_typeddict` does not know."""
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def is_pydantic(cls: object) -> bool:
    """A model of pydantic 2. Those of pydantic 1 are plain objects here."""
    return isinstance(cls, type) and hasattr(cls, "__pydantic_fields_set__")


@lru_cache(1024)
def struct_reader(cls: Any) -> Callable[[Any], tuple[Any, ...]] | None:
    """Gives the values of a Struct that is no more than those, and leaves copying and pickling to its library."""
    if not hasattr(cls, "__struct_fields__") or cls.__dictoffset__ or cls in copyreg.dispatch_table:
        return None
    from msgspec.structs import astuple

    hooks = [getattr(cls, name) for name in _COPYING_HOOKS if hasattr(cls, name)]
    return astuple if all(type(hook) is MethodDescriptorType for hook in hooks) else None


@lru_cache(1024)
def field_names(cls: Any) -> tuple[str, ...] | None:
    """In their order, as attributes are spelt. None for a class of none of the five kinds."""
    if not isinstance(cls, type):
        return None
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if is_typed_dict(cls):
        return tuple(cls.__annotations__)
    if is_pydantic(cls):
        return tuple(cls.model_fields)  # type: ignore[attr-defined]
    return getattr(cls, "_fields" if issubclass(cls, tuple) else "__struct_fields__", None)


def field_types(cls: Any) -> dict[str, Any]:
    """The annotation of each field of a record class."""
    if is_pydantic(cls):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    try:
        hints = get_type_hints(cls)
    except NameError as error:
        raise FlowError(
            f"an annotation of {cls.__name__} cannot be resolved ({error}): define it at the top of a module"
        ) from None
    return {name: hints.get(name, Any) for name in field_names(cls) or ()}


def alternatives(annotation: Any, with_none: bool = False) -> list[Any]:
    """The members of a union, by default apart from None, without what is wrapped around them."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return [each for argument in arguments for each in alternatives(argument, with_none)]
    if origin in (Annotated, Required, NotRequired):
        return alternatives(arguments[0], with_none)
    if hasattr(annotation, "__supertype__"):
        return alternatives(annotation.__supertype__, with_none)
    return [NoneType] * with_none if annotation in (None, NoneType) else [annotation]


def require_record_class(cls: Any, what: str) -> None:
    if not isinstance(cls, type) or field_names(cls) is None:
        raise FlowError(f"{what} must be {KINDS}, not {brief(cls)}")


def require_path(cls: Any, path: tuple[str | int, ...]) -> None:
    """Refuses a field that no record of this class can have."""
    for part in path:
        if not isinstance(cls, type) or (names := field_names(cls)) is None:
            return
        if isinstance(part, int):
            if issubclass(cls, tuple) and -len(names) <= part < len(names):
                part = names[part]
            elif not issubclass(cls, tuple | dict) and hasattr(cls, "__getitem__"):
                return
        if part not in names:
            if isinstance(part, str) and _may_have(cls, part):
                return
            raise no_such_field(part, cls.__name__, names)
        try:
            inner = alternatives(field_types(cls)[part])
        except FlowError:
            return
        cls = inner[0] if len(inner) == 1 else None


def no_such_field(name: object, holder: str, names: tuple[str, ...]) -> FlowError:
    similar = get_close_matches(str(name).lower(), names, 1)
    hint = f"did you mean {similar[0]!r}?" if similar else f"its fields are {', '.join(map(repr, names))}"
    return FlowError(f"{name!r} is not a field of {holder}: {hint}")


def _may_have(cls: Any, name: str) -> bool:
    """As a property, or as an attribute that the class does not declare."""
    if is_typed_dict(cls):
        return False
    if is_pydantic(cls):
        return hasattr(cls, name) or name in cls.__private_attributes__ or cls.model_config.get("extra") == "allow"
    return (
        hasattr(cls, name) or hasattr(cls, "__getattr__") or bool(cls.__dictoffset__ and hasattr(cls, "__post_init__"))
    )
