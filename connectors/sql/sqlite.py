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
    """Writes each record as a row of an existing table, exactly once. It has the options of `PostgresSink`, except
    `schema` and `config`.

    A column takes these values, by its affinity:

    - INTEGER: a whole number of 64 bits, or a bool. REAL: a number, except NaN. BLOB: bytes.
    - TEXT: text without NUL. Dates and times become ISO 8601, a UUID or a Decimal its text, and dicts, lists and nested
      records JSON.
    - NUMERIC, or no type: any of these. NUMERIC, which SQLite also makes of STRING, UUID and JSON, turns a Decimal and
      text such as "007" into a number, so use TEXT to keep them.

    The sink turns foreign keys on, and a table's own ON CONFLICT IGNORE or REPLACE applies. SQLite cannot tell which
    row broke a deferred foreign key or a rule that says ROLLBACK, so `refused_table` does not help with those.

    With several workers, one of them writes all rows. A copy of the job that freezes in a transaction blocks its
    successor until it wakes or dies. If the file or its -wal file is removed, moved or replaced under a running job,
    the next commit fails, or the log says so when the job ends. A new file in place of a lost one needs
    `take_over="none"`. The sink is tested on SQLite 3.40.
    """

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
