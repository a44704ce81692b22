"""Frames of records. Polars' own constructors round, cut and null what does not fit, so values are checked here."""

from datetime import UTC, datetime, timedelta
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any

import polars as pl

from flowlet.core.errors import FlowError, brief
from flowlet.core.records import field_names, is_pydantic

from .dtypes import FLOAT, INT, LISTS, dtype_of, fields_of, infer, is_wrapper, plain_dtype, unwrapped
from .dtypes import Misfit as Misfit
from .dtypes import widen as widen
from .dtypes import within as within

_AS_THEY_ARE: dict[Any, set[type]] = {
    pl.Int64: {NoneType, int},
    pl.Float64: {NoneType, float},
    pl.String: {NoneType, str},
    pl.Boolean: {NoneType, bool},
    pl.Binary: {NoneType, bytes},
}
_EPOCH, _NAIVE_EPOCH = datetime(1970, 1, 1, tzinfo=UTC), datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)


@lru_cache(1024)
def schema_of(record_type: Any) -> pl.Schema:
    try:
        return pl.Schema(dtype_of(record_type).to_schema())
    except Misfit as misfit:
        raise FlowError(f"no column can hold a part of {record_type.__name__}: {misfit}") from None


def frame_of(records: list[Any], record_type: type | None) -> pl.DataFrame:
    """Raises if a record does not fit. Without a type, each record's annotations or else its values decide.

    A field of the type `datetime` holds instants, and takes a naive one to be in UTC.
    """
    if record_type is not None:
        schema: Any = schema_of(record_type)
    elif isinstance(dtype := infer(records), pl.Struct) and dtype.fields:
        schema = dtype.to_schema()
    elif records:
        raise Misfit("", f"has no fields: it is {brief(records[0])}")
    else:
        schema = {}
    return _fields(records, schema, "")


def _fields(records: list[Any], schema: Any, path: str) -> pl.DataFrame:
    """The columns get their names last: Polars takes `*` and `^a$` for patterns, and renames `""` in a list."""
    columns = zip(schema.items(), _values_by_field(records, tuple(schema), path))
    return pl.DataFrame({name: _column(each, dtype, within(path, name)) for (name, dtype), each in columns})


def _values_by_field(records: list[Any], names: tuple[str, ...], path: str) -> list[list[Any]]:
    cls: Any = classes.pop() if len(classes := set(map(type, records))) == 1 else None
    if field_names(cls) == names and not (is_pydantic(cls) and cls.model_config.get("extra") == "allow"):
        return [list(map(attrgetter(name), records)) for name in names]
    rows: list[Any] = records if cls is dict else list(map(fields_of, records))
    if cls is not dict and None in rows:
        raise Misfit(path, f"has no fields: it is {brief(records[rows.index(None)])}")
    if others := set().union(*rows).difference(names):
        raise Misfit(within(path, min(map(str, others))), "has no column")
    if set(map(len, rows)) == {len(names)}:
        return [list(map(itemgetter(name), rows)) for name in names]
    return [[row.get(name) for row in rows] for name in names]


def _column(values: list[Any], dtype: Any, path: str) -> pl.Series:
    classes, kind = set(map(type, values)), type(dtype)
    if not classes <= _AS_THEY_ARE.get(kind, {NoneType}):
        if any(map(is_wrapper, classes)):
            values = list(map(unwrapped, values))
            classes = set(map(type, values))
        for cls in classes - {NoneType}:
            if not _takes(dtype, cls):
                raise _misfit(next(each for each in values if type(each) is cls), dtype, path)
        if dtype.is_nested():
            return _nested(values, dtype, path)
    try:
        return _flat(values, dtype, classes)
    except (TypeError, ValueError, OverflowError, DecimalException):
        if len(values) == 1:
            raise _misfit(values[0], dtype, path) from None
    middle = len(values) // 2  # To name the value.
    return _column(values[:middle], dtype, path).append(_column(values[middle:], dtype, path))


def _takes(dtype: Any, cls: type) -> bool:
    if isinstance(dtype, pl.List):
        return issubclass(cls, (*LISTS, tuple))
    own = plain_dtype(cls)
    if own is None:
        return isinstance(dtype, pl.Struct)
    return type(own) is type(dtype) or (own == INT and (dtype == FLOAT or dtype.is_decimal()))


def _flat(values: list[Any], dtype: Any, classes: set[type]) -> pl.Series:
    kind = type(dtype)
    if classes <= _AS_THEY_ARE.get(kind, {NoneType}) or kind not in _CONVERT:
        return pl.Series(values, dtype=dtype)
    convert, carrier = _CONVERT[kind]
    column = pl.Series([None if each is None else convert(each, dtype) for each in values], dtype=carrier)
    return column if carrier is kind else column.cast(dtype)


def _nested(values: list[Any], dtype: Any, path: str) -> pl.Series:
    """Is built of the values that are there, which `places` then spreads among the nulls."""
    present = [each for each in values if each is not None]
    if isinstance(dtype, pl.Struct):
        fields = _fields(present, dtype.to_schema(), path)
        column = fields.to_struct() if fields.width else pl.Series([{}] * len(present), dtype=dtype)
    else:
        items = _column([item for each in present for item in each], dtype.inner, path)
        rows = pl.Series([row for row, each in enumerate(present) for _ in each], dtype=INT)
        filled = pl.DataFrame({"row": rows, "item": items}).group_by("row", maintain_order=True).agg("item")["item"]
        places = [place if each else 0 for each, place in zip(present, accumulate(map(bool, present)))]
        column = items.clear().implode().append(filled).gather(places)
    if len(present) == len(values):
        return column
    counts = accumulate(each is not None for each in values)
    return column.gather(pl.Series([None if each is None else n - 1 for each, n in zip(values, counts)], dtype=INT))


def _misfit(value: Any, dtype: Any, path: str) -> Misfit:
    return Misfit(path, f"is {brief(value)}, which its column of {dtype} cannot hold")


def _float(value: Any, dtype: Any) -> float:
    if isinstance(value, int) and float(value) != value:
        raise ValueError
    return float(value)


def _instant(value: Any, dtype: Any) -> int:
    is_naive = value.utcoffset() is None
    if not (is_naive or dtype.time_zone) or getattr(value, "nanosecond", None):
        raise ValueError
    return (value - (_NAIVE_EPOCH if is_naive else _EPOCH)) // _MICROSECOND  # type: ignore[no-any-return]


def _duration(value: Any, dtype: Any) -> int:
    if getattr(value, "nanoseconds", None):
        raise ValueError
    return value // _MICROSECOND  # type: ignore[no-any-return]


def _time(value: Any, dtype: Any) -> Any:
    if value.tzinfo is not None:
        raise ValueError
    return value


@lru_cache
def _quantizer(precision: int, scale: int) -> tuple[Context, Decimal]:
    return Context(precision, traps=[Inexact, InvalidOperation]), Decimal(f"1e-{scale}")


def _decimal(value: Any, dtype: Any) -> str:
    context, step = _quantizer(dtype.precision, dtype.scale)
    if not (exact := context.quantize(value, step)).is_finite():
        raise ValueError
    return f"{exact:f}"


# For each type of column, what makes a value exact or raises, and the type of column that takes the result.
_CONVERT: dict[Any, tuple[Any, Any]] = {
    pl.Float64: (_float, pl.Float64),
    pl.String: (lambda value, _: value if isinstance(value, str) else str(value), pl.String),
    pl.Binary: (lambda value, _: bytes(value), pl.Binary),
    pl.Datetime: (_instant, pl.Int64),
    pl.Duration: (_duration, pl.Int64),
    pl.Time: (_time, pl.Time),
    pl.Decimal: (_decimal, pl.String),
}
