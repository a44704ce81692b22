"""Exactly once into PostgreSQL."""

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from flowlet import FlowError

from ..arguments import Guarantee, MissingExtra, needs_extra, require_option
from ..typevars import T
from .database import Database
from .sink import MARKER_TABLE, SqlSink, require_name

_HOST = r"(?:\[[^\]@/?#]+\]|[^:,@/?#\[\]]*)(?::\d+)?"
_SETTING = r"\w+=[^&#@]*"
# A password with a bare "/", "?", "#" or "@" would be read as part of the address, and errors would show it.
_DSN = re.compile(
    rf"postgres(?:ql)?://(?:[^@/?#\[\]]*@)?(?P<place>{_HOST}(?:,{_HOST})*(?:/[^?#@]*)?)(?:\?{_SETTING}(?:&{_SETTING})*)?"
)


class _MissingDriver(MissingExtra, FlowError):
    """Programs may catch it as a FlowError, like the sink's other refusals."""


class PostgresSink(SqlSink[T]):
    """Writes each record as a row of an existing table, exactly once.

    A record is a dict or a typed record, and `columns` picks among its fields, beside the key's. An absent field gets
    its column's default in a new row, and stays as it is in an existing one. Names are given as the database spells
    them, without quotes. A dot in `table` is part of the name, so use `schema`, which by default follows search_path.

    With `key`, rows are upserted, which needs a unique index on just those columns that is neither partial nor
    deferrable. A `Change` upserts its new value, or deletes the row if that is None. Its key fills the key's columns in
    order, flattened, except that a record other than a named tuple goes by its fields' names if the columns have them
    all. A single value goes to the only other column. A retracted `WindowResult` deletes its row, unless `retracted` is
    among the columns written. Each key's writes take effect in order, but close ones are merged, so a trigger may see
    only the last. Rows with different keys or different sets of fields can overtake each other.

    The types take these values:

    - Integers: a whole number in range. real, double precision and numeric: a number in range. numeric also takes it as
      text, and rounds to its scale.
    - Text types and enums: text that fits and has no NUL, a UUID, or an enum member whose value is text.
    - boolean: a bool. bytea: bytes. uuid: a UUID or its text. interval: a timedelta.
    - timestamptz: an aware datetime. timestamp: a naive one. date: a date. time: a naive time. Each also takes that as
      text. `date.max` and the like are stored as they are, and never as infinity.
    - json and jsonb: whatever can be written as JSON. Text becomes a JSON string, and None is NULL.
    - Arrays: a list of what the element takes. Domains: what the base type takes. Any other: text for the server.

    Rows that the server refuses stop the job, or go to `refused_table`, which needs SELECT and INSERT. Its columns are
    sink, action ("write" or "delete"), record (JSON text), error and refused_at. A row that a trigger or a rule drops
    counts as written, and one that row security hides from a delete counts as deleted.

    `marker_table` is in the table's schema, and jobs can share it. `take_over` accepts a marker that does not fit the
    job's state: the one that the error names, or with True any. With several workers it takes a list with commas, which
    each error extends, and worker 2 files its marker under FLOW/STEP#2/TABLE. Without checkpoints, two jobs with the
    same names share a marker, and one can then write its rows twice if the reply to a commit is lost.

    Commits are durable even where synchronous_commit is off. Each transaction holds a shared advisory lock for the
    table, and a sink that has lost a deadlock takes it alone for a minute. A copy of the job that freezes in a
    transaction blocks its successor for 60 seconds. If it froze within a statement, the successor has to end it with
    pg_terminate_backend, for which both need the same user and application_name.

    `config` goes to `asyncpg.connect`, with a timeout of 10 s and a command_timeout of 60 s by default. PGPASSWORD and
    .pgpass work too. Behind PgBouncer, each statement takes one more round trip, and statement mode fails the start.
    Settings in `dsn` or in server_settings are then applied in each transaction, so they need not be in
    ignore_startup_parameters. Those that only a new session can take, such as default_transaction_read_only, belong in
    ALTER ROLE. One that the server does not know, or takes only at the login, fails the start unless the pooler
    accepts it.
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
        with needs_extra("postgres", "PostgresSink", _MissingDriver):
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
