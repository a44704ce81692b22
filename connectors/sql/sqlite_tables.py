"""Reads a SQLite table's definition, and says what each column's affinity takes."""

import sqlite3
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any

from ..payloads import fields_of, iso_text
from . import values
from .table import Column, Table

_int64 = values.integer(64)


def read_table(connection: sqlite3.Connection, name: str) -> Table | None:
    def ask(sql: str, about: str) -> list[Any]:
        return connection.execute(sql, [about]).fetchall()

    found = ask("SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name = ? COLLATE NOCASE", name)
    if not found:
        return None
    [(name,)] = found
    described = ask('SELECT name, type, "notnull", dflt_value, pk, hidden FROM pragma_table_xinfo(?)', name)
    indexes = ask('SELECT name, origin FROM pragma_index_list(?) WHERE "unique" AND NOT partial', name)
    parts = [ask("SELECT name, coll FROM pragma_index_xinfo(?) WHERE key", index) for index, _ in indexes]
    unique = [frozenset(column for column, _ in index) for index in parts]
    collated = {column for index in parts for column, collation in index if collation.upper() != "BINARY"}
    # The one primary key that has no index is the rowid, which SQLite fills in.
    rowid = frozenset(row[0] for row in described if row[4] and all(origin != "pk" for _, origin in indexes))

    columns = {}
    for column, declared, not_null, default, _, hidden in described:
        convert = _converter(declared.upper())
        columns[column] = Column(
            column,
            declared or "no type",
            convert,
            nullable=not not_null or column in rowid,
            has_default=default is not None or bool(hidden),
            generated=bool(hidden),
            exact=convert in (_integer, _text, values.binary) and column not in collated,
        )
    return Table("main", name, columns, [*unique, rowid])


def _converter(declared: str) -> values.Convert:
    """In the order of SQLite's rules for affinity."""
    if "INT" in declared:
        return _integer
    if any(word in declared for word in ("CHAR", "CLOB", "TEXT")):
        return _text
    if "BLOB" in declared:
        return values.binary
    return _real if any(word in declared for word in ("REAL", "FLOA", "DOUB")) else _anything


def _integer(value: Any) -> Any:
    return int(value) if type(value) is bool else _int64(value)


def _real(value: Any) -> float:
    number = values.float8(value)
    if number != number:
        raise ValueError("no NaN, since SQLite would store NULL")
    return number


def _text(value: Any) -> str:
    if type(value) is not str:
        if isinstance(value, date | time):
            return values.text(iso_text(value))
        if isinstance(value, Decimal):
            return str(value)
        if isinstance(value, list | tuple | set | frozenset) or fields_of(value) is not None:
            return values.json(value)
    return values.text(value)


def _anything(value: Any) -> Any:
    value = value.value if isinstance(value, Enum) else value
    if isinstance(value, int):
        return _integer(value)
    if isinstance(value, float):
        return _real(value)
    return values.binary(value) if isinstance(value, bytes | bytearray | memoryview) else _text(value)
