"""Exactly once into PostgreSQL."""

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from flowlet import FlowError

from ..arguments import Guarantee, needs_extra, require_option
from ..typevars import T
from .database import Database
from .sink import MARKER_TABLE, SqlSink, require_name

_HOST = r"(?:\[[^\]@/?#]+\]|[^:,@/?#\[\]]*)(?::\d+)?"
_SETTING = r"\w+=[^&#@]*"
# A password with a bare "/", "?", "#" or "@" would be read as part of the address, and errors would show it.
_DSN = re.compile(
    rf"postgres(?:ql)?://(?:[^@/?#\[\]]*@)?(?P<place>{_HOST}(?:,{_HOST})*(?:/[^?#@]*)?)(?:\?{_SETTING}(?:&{_SETTING})*)?"
)


class PostgresSink(SqlSink[T]):
    """Writes each record as a row of an existing table, exactly once.

    A record is a dict, a dataclass or a named tuple, and `columns` picks among its fields. With `key`, rows are
    upserted, and a table's `changes()` upsert and delete. Rows that the server refuses stop the job, or go to
    `refused_table`. `take_over` accepts a marker that does not fit the job's state: the one that the error names,
    or with True any. `config` goes to `asyncpg.connect`.
    """

    divisible = True

    def __init__(
        self,
        dsn: str,
        table: str,
        *,
        schema: str | None = None,
        key: str | Iterable[str] | None = None,
        columns: Iterable[str] | None = None,
        guarantee: Guarantee = "exactly_once",
        marker_table: str = MARKER_TABLE,
        refused_table: str | None = None,
        take_over: bool | str = False,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        with needs_extra("postgres", "PostgresSink", "asyncpg", FlowError):
            import asyncpg
        super().__init__(table, key, columns, guarantee, marker_table, refused_table, take_over)
        if not (parsed := isinstance(dsn, str) and _DSN.fullmatch(dsn)):
            raise FlowError(
                "PostgresSink's dsn must look like 'postgresql://USER@HOST:PORT/DATABASE'. Percent-encode special "
                "characters in it, or give the password as config={'password': ...}"
            )
        self._dsn, self._place = dsn, parsed["place"]
        self._schema = None if schema is None else require_name(schema, "PostgresSink's schema")
        self._config = dict(config or {})
        known = inspect.signature(asyncpg.connect).parameters.keys() - {"dsn"}
        for name in self._config:
            require_option(name, f"PostgresSink's config[{name!r}]", known, "an option of asyncpg.connect")

    def describe(self) -> Mapping[str, object]:
        return {"dsn": self._dsn, "schema": self._schema, **super().describe(), "config": self._config}

    def _make_database(self) -> Database:
        from .postgres_database import PostgresDatabase

        name = f"PostgreSQL at {self._place}" if self._place else "PostgreSQL"
        return PostgresDatabase(self._dsn, self._config, name, self._schema, self._table, self._report)

    def _report(self, problem: str) -> None:
        self.problem = problem
