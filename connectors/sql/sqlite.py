"""Exactly once into a SQLite file."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from flowlet import FlowError

from ..arguments import Guarantee, local_path
from ..typevars import T
from .database import Database
from .sink import MARKER_TABLE, SqlSink
from .sqlite_database import SqliteDatabase


class SqliteSink(SqlSink[T]):
    """Writes each record as a row of an existing table, exactly once. Its options are those of `PostgresSink`."""

    def __init__(
        self,
        path: str | Path,
        table: str,
        *,
        key: str | Iterable[str] | None = None,
        columns: Iterable[str] | None = None,
        guarantee: Guarantee = "exactly_once",
        marker_table: str = MARKER_TABLE,
        refused_table: str | None = None,
        take_over: bool | str = False,
    ) -> None:
        super().__init__(table, key, columns, guarantee, marker_table, refused_table, take_over)
        if not isinstance(path, str | os.PathLike) or str(path) in ("", ":memory:"):
            raise FlowError(f"SqliteSink's path must be that of a database file, not {path!r}")
        self._path = local_path(path, "SqliteSink's path")

    def describe(self) -> Mapping[str, object]:
        return {"path": str(self._path), **super().describe()}

    def _make_database(self) -> Database:
        return SqliteDatabase(self._path.absolute(), self._table)
