"""Exactly once into a SQLite file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar, Unpack

from flowlet import FlowError

from .database import Database
from .sink import Options, SqlSink
from .sqlite_database import SqliteDatabase

T = TypeVar("T")


class SqliteSink(SqlSink[T]):
    """Writes each record as a row of an existing table, exactly once. Its options are those of `PostgresSink`."""

    def __init__(self, path: str | Path, table: str, **options: Unpack[Options]) -> None:
        super().__init__(table, options)
        if not isinstance(path, str | os.PathLike) or str(path) in ("", ":memory:"):
            raise FlowError(f"SqliteSink's path must be that of a database file, not {path!r}")
        self._path = Path(path)

    def describe(self) -> Mapping[str, object]:
        return {"path": str(self._path), **super().describe()}

    def _make_database(self) -> Database:
        return SqliteDatabase(self._path.absolute(), self._table)
