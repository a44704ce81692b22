"""Which type of column holds an annotation, or some values."""

from collections import deque
from collections.abc import Mapping, MutableSequence, Sequence, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, reduce
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin, get_type_hints
from uuid import UUID

import polars as pl

from flowlet.core.errors import FlowError
from flowlet.core.records import field_names, field_types, is_pydantic
from flowlet.core.results import Change

NULL, INT, FLOAT = pl.Null(), pl.Int64(), pl.Float64()
AWARE, NAIVE = pl.Datetime("us", "UTC"), pl.Datetime("us")
LISTS = (list, set, frozenset, deque)
# A subclass comes before its base.
_PLAIN: dict[type, pl.DataType] = {
    NoneType: NULL,
    bool: pl.Boolean(),
    int: INT,
    float: FLOAT,
    str: pl.String(),
    UUID: pl.String(),
    bytes: pl.Binary(),
    bytearray: pl.Binary(),
    Decimal: pl.Decimal(38, 9),
    datetime: AWARE,
    date: pl.Date(),
    time: pl.Time(),
    timedelta: pl.Duration("us"),
}
_OF_PYDANTIC = {"AwareDatetime": AWARE, "NaiveDatetime": NAIVE, "PastDatetime": AWARE, "FutureDatetime": AWARE}


class Misfit(ValueError):
    """A value that its column cannot hold as it is."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"the field {path!r} {problem}" if path else f"the record {problem}")


def within(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@lru_cache(1024)
def plain_dtype(cls: type) -> pl.DataType | None:
    return next((dtype for base, dtype in _PLAIN.items() if issubclass(cls, base)), None)


def widen(one: Any, other: Any, path: str = "") -> Any:
    """The type for the values of both. Whether a float holds a certain int is for its caller to check."""
    if one == other or other == NULL:
        return one
    if one == NULL:
        return other
    if isinstance(one, pl.Struct) and isinstance(other, pl.Struct):
        fields = dict(one.to_schema())
        for name, dtype in other.to_schema().items():
            fields[name] = widen(fields.get(name, NULL), dtype, within(path, name))
        return pl.Struct(fields)
    if isinstance(one, pl.List) and isinstance(other, pl.List):
        return pl.List(widen(one.inner, other.inner, path))
    if one.is_integer() and other.is_integer():
        return INT
    if all(each.is_integer() or each.is_float() for each in (one, other)):
        return FLOAT
    if all(each.is_integer() or each.is_decimal() for each in (one, other)):
        return pl.Decimal(38, max(getattr(each, "scale", 0) for each in (one, other)))
    raise Misfit(path, f"is {other}, and its column is {one}")


def annotations_of(cls: Any) -> dict[str, Any]:
    """With what `Annotated` adds."""
    plain = field_types(cls)
    if is_pydantic(cls):
        return {name: Annotated[plain[name], None, *field.metadata] for name, field in cls.model_fields.items()}
    hints = get_type_hints(cls, include_extras=True)
    return {name: hints.get(name, Any) for name in plain}


def dtype_of(annotation: Any, path: str = "", outer: tuple[type, ...] = (), notes: tuple[Any, ...] = ()) -> Any:
    """`outer` has the classes that it lies in, and `notes` what `Annotated` has said of it."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    is_new_class = isinstance(annotation, type) and annotation not in outer
    if origin in (Annotated, Required, NotRequired):
        return dtype_of(arguments[0], path, outer, notes + arguments[1:])
    if hasattr(annotation, "__supertype__"):
        return dtype_of(annotation.__supertype__, path, outer, notes)
    if origin in (Union, UnionType):
        return reduce(lambda a, b: widen(a, b, path), (dtype_of(each, path, outer, notes) for each in arguments))
    if origin is Literal:
        return infer(list(arguments), path)
    if arguments and (origin in (*LISTS, Sequence, MutableSequence, Set) or arguments[1:] == (...,)):
        return pl.List(dtype_of(arguments[0], path, outer))
    if origin is tuple and arguments:
        fields = fields_of(arguments)
    elif not is_new_class:
        fields = None
    elif issubclass(annotation, Enum):
        return infer(list(annotation), path)
    elif annotation.__module__ == "pydantic.types" and annotation.__name__ in _OF_PYDANTIC:
        return _OF_PYDANTIC[annotation.__name__]
    elif (dtype := plain_dtype(annotation)) is not None:
        return _as_noted(dtype, notes)
    else:
        fields = annotations_of(annotation) if field_names(annotation) else None
    if not fields:
        raise Misfit(path, f"is {getattr(annotation, '__name__', annotation) if origin is None else annotation}")
    return pl.Struct({name: dtype_of(each, within(path, name), (*outer, annotation)) for name, each in fields.items()})


def _as_noted(dtype: pl.DataType, notes: tuple[Any, ...]) -> pl.DataType:
    for note in notes:
        if dtype == AWARE and (getattr(note, "tz", None) is False or (isinstance(note, pl.Datetime) and note == NAIVE)):
            return NAIVE
        if dtype.is_decimal() and isinstance(note, pl.Decimal):
            return note
    return dtype


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """None if it is no record. A plain tuple's fields are named as Polars names them."""
    if isinstance(value, Mapping):
        return value
    if (names := field_names(value.__class__)) is not None:
        return {name: getattr(value, name) for name in names} | (getattr(value, "__pydantic_extra__", None) or {})
    return {f"field_{index}": each for index, each in enumerate(value)} if isinstance(value, tuple) else None


def unwrapped(value: Any) -> Any:
    """An enum's member, or a number or an array of NumPy's, as plain Python."""
    if isinstance(value, Enum):
        return value.value
    is_numpy = type(value).__module__ == "numpy" and value.dtype.kind in "biufU"
    return value.tolist() if is_numpy else value


@lru_cache(1024)
def is_wrapper(cls: type) -> bool:
    return issubclass(cls, Enum) or cls.__module__ == "numpy"


def infer(values: list[Any], path: str = "") -> Any:
    """The type of a column for these values. Where their class has annotations, those decide."""
    classes = set(map(type, values))
    if any(map(is_wrapper, classes)):
        values = list(map(unwrapped, values))
        classes = set(map(type, values))
    if len(classes) < 2:
        return _infer_alike(classes.pop(), values, path) if classes else NULL
    dtype: Any = NULL
    for cls in dict.fromkeys(map(type, values)):
        dtype = widen(dtype, _infer_alike(cls, [each for each in values if type(each) is cls], path), path)
    return dtype


def _infer_alike(cls: Any, values: list[Any], path: str) -> Any:
    if issubclass(cls, datetime):
        zones = {NAIVE if each.utcoffset() is None else AWARE for each in values}
        return reduce(lambda a, b: widen(a, b, path), zones)
    if (dtype := plain_dtype(cls)) is not None:
        return dtype
    if issubclass(cls, LISTS):
        return pl.List(infer([item for each in values for item in each], path))
    if fields_of(values[0]) is None:
        raise Misfit(path, f"is of the class {cls.__name__}, which no column can hold")
    declared = _declared(cls)
    if declared and len(declared) == len(field_names(cls) or ()) and not is_pydantic(cls):
        return pl.Struct(declared)
    rows: list[Any] = values if cls is dict else list(map(fields_of, values))
    names = rows[0] if len(set().union(*rows)) == len(rows[0]) else {name: None for row in rows for name in row}
    fields = {}
    for name in names:
        if not isinstance(name, str):
            raise Misfit(path, f"has the key {name!r}, and the name of a column must be text")
        fields[name] = declared.get(name)
        if fields[name] is None:
            fields[name] = infer([row.get(name) for row in rows], within(path, name))
    if cls is Change:  # Its first rows have no `old`.
        fields["old"] = fields["new"] = widen(fields["old"], fields["new"], within(path, "new"))
    return pl.Struct(fields)  # type: ignore[arg-type]


@lru_cache(1024)
def _declared(cls: type) -> dict[str, Any]:
    """The fields whose annotations say enough."""
    found = {}
    with suppress(FlowError):
        for name, annotation in annotations_of(cls).items() if field_names(cls) else ():
            with suppress(Misfit, FlowError):
                found[name] = dtype_of(annotation, name, (cls,))
    return found
