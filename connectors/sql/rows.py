"""Turns a record into a stored row, and refuses what the table would refuse."""

import reprlib
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache
from operator import call, getitem
from typing import Any

from flowlet import Change, ConnectorError, Failure, WindowResult

from ..arguments import field_names
from ..payloads import built_in, fields_of
from .table import Column, Names, Shape, StoredRow, Table, Values, listed
from .values import Convert

_MOST_SHAPES = 1024


class RowEncoder:
    def __init__(self, table: Table, key: Names, columns: Names | None) -> None:
        self._table = table
        self._key = key
        self._columns = columns
        self._plan = lru_cache(_MOST_SHAPES)(self._make_plan)
        self._deletion: Shape = ("delete", key)
        if key:
            table.check_key(key)
        if columns is not None:
            self._plan(columns)
        written = columns or [name for name, column in table.columns.items() if not column.generated]
        self._beside_key = tuple(name for name in written if name not in key)

    def encode(self, record: Any) -> StoredRow:
        if type(record) is dict and self._columns is None:
            return self._row(record)
        if isinstance(record, Change):
            return self._change(record)
        fields = _fields(record, self._columns)
        if isinstance(record, WindowResult) and record.retracted and "retracted" not in fields:
            self._require_key("a retracted result")
            return self._delete([fields[name] for name in self._key])
        return self._row(fields)

    def _row(self, fields: Mapping[Any, Any]) -> StoredRow:
        shape, converters = self._plan(tuple(fields))
        try:
            return shape, tuple(map(call, converters, fields.values()))
        except (TypeError, ValueError, ArithmeticError):
            return shape, self._convert(shape[1], fields.values())  # It knows NumPy, and finds the column to blame.

    def _change(self, change: Change[Any, Any]) -> StoredRow:
        self._require_key("a Change")
        parts = [change.key] if len(self._key) == 1 else list(_flattened(change.key, self._key))
        if len(parts) != len(self._key):
            raise ConnectorError(f"the key {reprlib.repr(change.key)} does not fit the columns ({listed(self._key)})")
        if change.new is None:
            return self._delete(parts)
        one_place = len(self._beside_key) <= 1 and not _has_fields(change.new)
        fields = _fields(change.new, self._beside_key if self._columns or one_place else None)
        key = dict(zip(self._key, parts))
        for name in self._key:
            if name in fields and fields[name] != key[name]:
                raise ConnectorError(f"the row's {name!r} differs from the change's key, which is what deletes go by")
        return self._row({**key, **fields})

    def _delete(self, key: list[Any]) -> StoredRow:
        return self._deletion, self._convert(self._key, key)

    def _require_key(self, what: str) -> None:
        if not self._key:
            raise ConnectorError(f"{what} replaces or deletes a row: pass key= to the sink, with the key's columns")

    def _make_plan(self, names: Names) -> tuple[Shape, list[Convert]]:
        table = self._table
        converters = [self._converter(table.writable(name)) for name in names]
        for name, column in table.columns.items():
            if name not in names and (name in self._key or not (column.nullable or column.has_default)):
                why = "is in the key" if name in self._key else "is NOT NULL and has no default"
                raise ConnectorError(f"there is no value for the column {name!r} of {table.name!r}, which {why}")
        if not names:
            raise ConnectorError("a row needs at least one field")
        return ("write", tuple(table.columns[name].name for name in names)), converters

    def _converter(self, column: Column) -> Convert:
        convert = column.convert
        if column.nullable and column.name not in self._key:
            return lambda value: None if value is None else convert(value)
        return convert

    def _convert(self, names: Names, values: Any) -> Values:
        return tuple([self._value(self._table.columns[name], value) for name, value in zip(names, values)])

    def _value(self, column: Column, value: Any) -> Any:
        if (value := built_in(value)) is None:
            if column.nullable and column.name not in self._key:
                return None
            problem = "is in the key" if column.nullable else "is NOT NULL"
        else:
            try:
                return column.convert(value)
            except (TypeError, ValueError) as error:
                problem = f"takes {error}"
            except ArithmeticError:
                problem = "cannot hold it"
        shown = "a huge number" if isinstance(value, int) and value.bit_length() > 1000 else reprlib.repr(value)
        raise ConnectorError(
            f"{shown} does not fit the column {column.name!r} ({column.type}) of {self._table.name!r}, which {problem}"
        )


def _flattened(key: Any, columns: Names) -> Iterator[object]:
    """A window's table has keys such as `((shop, item), start_ms)`."""
    if isinstance(key, tuple):
        for part in key:
            yield from _flattened(part, columns)
    elif not isinstance(key, Enum) and (names := field_names(key.__class__)):
        # A key's fields may be reordered between two runs, which must not swap its columns.
        ordered = sorted(names, key=columns.index) if set(names) <= set(columns) else names
        yield from _flattened(tuple(getattr(key, name) for name in ordered), columns)
    else:
        yield key


def _has_fields(value: object) -> bool:
    kind: type = type(value)
    return isinstance(value, Mapping) or field_names(kind) is not None


def _fields(value: Any, columns: Names | None) -> Mapping[Any, Any]:
    kind: type = type(value)
    if (columns is None or kind is Failure) and (fields := fields_of(value, renamed=False)) is not None:
        return fields if columns is None else _fields(fields, columns)
    if columns is not None and _has_fields(value):
        # An attribute need not be a field, as a window's `start` is not.
        read = getitem if isinstance(value, Mapping) else getattr
        try:
            return {name: read(value, name) for name in columns}
        except (KeyError, AttributeError) as error:
            name = repr(error.name) if isinstance(error, AttributeError) else error
            raise ConnectorError(f"the record has no field {name}, which is one of the sink's columns") from None
    if columns is None:
        raise ConnectorError(
            f"a row must be a dict, a dataclass, a named tuple, a Struct or a pydantic model, not {kind.__name__}. "
            "For a plain tuple or a single value, pass columns= to the sink"
        )
    if isinstance(value, tuple | list) and len(value) == len(columns) > 1:
        return dict(zip(columns, value))
    if len(columns) > 1:
        raise ConnectorError(f"{reprlib.repr(value)} is not one value for each of the columns ({listed(columns)})")
    return dict.fromkeys(columns, value)
