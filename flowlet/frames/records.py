"""Frames of records."""

from datetime import date, datetime
from functools import lru_cache
from typing import Any

import polars as pl

from flowlet.core.errors import FlowError
from flowlet.core.records import alternatives, field_types

_DTYPES: dict[Any, Any] = {
    int: pl.Int64,
    float: pl.Float64,
    str: pl.String,
    bool: pl.Boolean,
    bytes: pl.Binary,
    date: pl.Date,
    datetime: pl.Datetime("us", "UTC"),
}


@lru_cache(1024)
def schema_of(record_type: Any) -> pl.Schema:
    columns = {}
    for name, annotation in field_types(record_type).items():
        if len(kinds := alternatives(annotation)) != 1 or kinds[0] not in _DTYPES:
            raise FlowError(f"no column can hold the field {name!r} of {record_type.__name__}")
        columns[name] = _DTYPES[kinds[0]]
    return pl.Schema(columns)


def frame_of(records: list[Any], record_type: type | None) -> pl.DataFrame:
    """Raises if a record does not fit. Without a type they are dicts, whose values decide."""
    if record_type is None:
        return pl.from_dicts(records, infer_schema_length=None)
    return pl.DataFrame(
        [
            pl.Series(
                name, [each.get(name) if isinstance(each, dict) else getattr(each, name) for each in records], dtype
            )
            for name, dtype in schema_of(record_type).items()
        ]
    )
