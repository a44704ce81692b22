"""A connection to PostgreSQL, through asyncpg."""

import asyncio
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import MAXYEAR, MINYEAR, date
from itertools import repeat
from operator import itemgetter
from typing import Any

import asyncpg

from flowlet import ConnectorError

from ..outages import Outage
from ..typevars import R
from .database import Busy, Database, Refusal, Work
from .postgres_login import Login
from .postgres_tables import Transport, read_table
from .table import Names, Table, Values, listed, quote

_SILENCE_SECONDS = 5.0
_GOODBYE_SECONDS = 0.5
# How long a transaction may wait for its client.
_FROZEN_SECONDS = 60
# Any number serves, as long as all sinks take the same one.
_CREATION_LOCK = int.from_bytes(b"flowlet")
# Sinks that write the same rows of a table in different orders deadlock, and would do so again with each transaction,
# at a second each. So all share a lock for the table, and one that has lost a deadlock takes it alone for this long.
_ALONE_SECONDS = 60.0
_TABLE_LOCKS = int.from_bytes(b"flow")

# The marker is only worth something if a commit that was reported is on disk. A client that has vanished must
# not keep its locks, and a wait for a lock should come back as such, rather than as a silent server.
_SAFEGUARDS = """
SET LOCAL idle_in_transaction_session_timeout = '{}s';
SET LOCAL lock_timeout = '4s';
SELECT set_config('synchronous_commit', 'local', true) WHERE current_setting('synchronous_commit') = 'off';
"""
# asyncpg prepares a statement and runs it in two round trips. In between the session counts as active, and none of
# the server's timeouts ends it.
_END_FROZEN = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND usename = current_user AND application_name = current_setting('application_name')
AND state = 'active' AND wait_event = 'ClientRead' AND query_start < now() - make_interval(secs => $2)
AND pid IN (SELECT pid FROM pg_locks WHERE relation = to_regclass($1) AND mode = 'RowExclusiveLock')
"""
# Unless it is named, the schema of temporary tables comes first, and a pooled session may have another client's.
_TEMPORARY_TABLES_LAST = """
SELECT set_config('search_path', concat_ws(',', nullif(current_setting('search_path'), ''), 'pg_temp'), true)
"""

# By the beginning of the SQLSTATE. The first that fits counts.
_KINDS: list[tuple[tuple[str, ...], type[ConnectorError]]] = [
    # Cardinality, data, constraints, a view's check, an index entry's size, PL/pgSQL, and a value's syntax (tsquery).
    (("21", "22", "23", "44", "54000", "P0", "42601"), Refusal),
    # Deadlocks, locks, and a server that is starting or stopping.
    (("40", "55P03", "57P03"), Busy),
    # Connections, resources, shutdowns and timeouts, I/O, and a standby in the primary's place.
    (("08", "53", "57", "58", "25006", "25P03", "25P04"), Outage),
]
# Whatever their SQLSTATE, these functions of the server's are about a row: a trigger's RAISE, and row security.
_JUDGES = ("exec_stmt_raise", "ExecWithCheckOptions")


class PostgresDatabase(Database):
    """Each statement runs in a transaction, and none relies on an earlier transaction's session."""

    parameter = "$"

    def __init__(
        self,
        dsn: str,
        config: Mapping[str, Any],
        name: str,
        schema: str | None,
        table: str,
        report: Callable[[str], None],
    ) -> None:
        self._login = Login(dsn, config)
        self._name = name
        self._schema = schema
        self._table_name = table
        self._report = report
        self._connection: Any = None
        self._alone_until = 0.0

    async def run(self, work: Work[R]) -> R:
        try:
            if self._connection is None or self._connection.is_closed():
                await self._connect()
            result = await work()
            await self.roll_back()
            return result
        except BaseException:
            # The server rolls back when the connection ends. Asking it to could hang.
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.terminate()
            raise

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(Exception):  # It has then aborted the connection.
                async with asyncio.timeout(_GOODBYE_SECONDS):
                    await connection.close()

    async def _connect(self) -> None:
        try:
            with self._reporting_silence():
                self._connection, self._settings = await self._login.connect()
        except Exception as error:
            problem = f"cannot connect to {self._name}: {_explain(error)}"
            unreachable = isinstance(error, OSError | asyncpg.TargetServerAttributeNotMatched)
            kind = Outage if unreachable else _kind(error)
            raise (kind if issubclass(kind, Outage) else ConnectorError)(problem) from None

    async def query(self, sql: str, *parameters: object) -> Sequence[Any]:
        return await self._ask(self._connection.fetch, sql, *parameters)  # type: ignore[no-any-return]

    async def _ask(self, method: Callable[..., Any], sql: str, *parameters: object) -> Any:
        with self._asking():
            if not self._connection.is_in_transaction():
                await self._connection.execute(self._opening())
            return await method(sql, *parameters)

    def _opening(self) -> str:
        return f"BEGIN ISOLATION LEVEL READ COMMITTED;{self._settings}{_SAFEGUARDS.format(_FROZEN_SECONDS)}"

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            with self._reporting_silence():
                yield
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            if isinstance(error, asyncpg.DeadlockDetectedError):
                self._alone_until = time.monotonic() + _ALONE_SECONDS
            kind = _kind(error)
            if kind is Refusal:
                raise Refusal(_explain(error)) from error
            if not isinstance(error, asyncpg.PostgresError):
                kind = Outage
            raise kind(f"{self._name}: {_explain(error)}") from error

    @contextmanager
    def _reporting_silence(self) -> Iterator[None]:
        silence = f"{self._name} has not answered for {_SILENCE_SECONDS:g} seconds"
        alarm = asyncio.get_running_loop().call_later(_SILENCE_SECONDS, self._report, silence)
        try:
            yield
        finally:
            alarm.cancel()

    async def describe(self) -> Table:
        await self.query(_TEMPORARY_TABLES_LAST)
        name = quote(self._table_name)
        described = await read_table(self.query, name if self._schema is None else f"{quote(self._schema)}.{name}")
        if described is None:
            where = "on its search_path" if self._schema is None else f"in the schema {self._schema!r}"
            hint = ". A schema's name goes in schema=" if "." in self._table_name else ": create it first"
            raise ConnectorError(f"{self._name} has no table {self._table_name!r} {where}{hint}")
        self._table, self._transports = described
        return self._table

    async def create(self, name: str, columns: str) -> None:
        table = self._table.neighbour(name)
        # IF NOT EXISTS alone needs the right to create tables, and fails when two sinks race.
        if (await self.query("SELECT to_regclass($1) IS NULL", table))[0][0]:
            script = f"SELECT pg_advisory_xact_lock({_CREATION_LOCK}); CREATE TABLE IF NOT EXISTS {table} ({columns})"
            try:
                await self._ask(self._connection.execute, f"{script}; COMMIT")
            except Outage:
                raise
            except ConnectorError as error:
                raise ConnectorError(f"{error}. Have its owner run: CREATE TABLE {table} ({columns})") from error

    async def begin(self, *, check_at_once: bool) -> None:
        lock = "pg_advisory_xact_lock" if time.monotonic() < self._alone_until else "pg_advisory_xact_lock_shared"
        table = zlib.crc32(self._table.sql.encode()) >> 1
        with self._asking():
            await self._connection.execute(f"{self._opening()}SELECT {lock}({_TABLE_LOCKS}, {table})")
        if check_at_once:
            await self.query("SET CONSTRAINTS ALL IMMEDIATE")

    async def roll_back(self) -> None:
        if not self._connection.is_closed() and self._connection.is_in_transaction():
            await self.query("ROLLBACK")

    async def end_frozen_writers(self, name: str) -> None:
        with suppress(ConnectorError):  # A user that may not do this can only wait.
            await self.roll_back()
            await self.query("SET LOCAL ROLE NONE")  # A session belongs to the user that logged in.
            await self.query(_END_FROZEN, self._table.neighbour(name), _FROZEN_SECONDS)

    async def write(self, names: Names, rows: list[Values], key: Names) -> None:
        """One array for each column. Unlike COPY, that also serves upserts, views and row security."""
        transports = [self._transports[name] for name in names]
        source, columns = _unnested(rows, transports)
        selected = ", ".join(f"c{number}::{each.cast}" for number, each in enumerate(transports))
        insert = f"INSERT INTO {self._table.sql} AS t ({listed(names)}) SELECT {selected} FROM {source}"
        await self.query(insert + self._table.on_conflict(key, names), *columns)

    async def delete(self, key: Names, rows: list[Values]) -> None:
        source, columns = _unnested(rows, [self._transports[name] for name in key])
        same = (f"t.{quote(name)} = u.c{number}::{self._transports[name].rounding}" for number, name in enumerate(key))
        await self.query(f"DELETE FROM {self._table.sql} AS t USING {source} WHERE {' AND '.join(same)}", *columns)


def _unnested(rows: list[Values], transports: list[Transport]) -> tuple[str, list[list[Any]]]:
    """The rows as a table `u` with the columns `c0`, `c1` and so on, and its parameters."""
    # zip(*rows) would make an iterator for each row, and so set off the garbage collector.
    sent = [_as_sent(list(map(itemgetter(number), rows)), each.wire) for number, each in enumerate(transports)]
    arrays = ", ".join(f"${number}::{wire}[]" for number, (_, wire) in enumerate(sent, 1))
    names = ", ".join(f"c{number}" for number in range(len(sent)))
    return f"unnest({arrays}) AS u({names})", [column for column, _ in sent]


def _as_sent(column: list[Any], wire: str) -> tuple[list[Any], str]:
    if wire == "text" and not {int, float}.isdisjoint(map(type, column)):
        # They were stored before the column was widened to numeric or text.
        return [str(value) if type(value) in (int, float) else value for value in column], wire
    years = map(getattr, column, repeat("year"), repeat(None))
    if wire in ("date", "timestamp", "timestamptz") and not {MINYEAR, MAXYEAR}.isdisjoint(years):
        # asyncpg would send Python's first and last day or moment as infinity.
        return [value.isoformat() if isinstance(value, date) else value for value in column], "text"
    return column, wire


def _kind(error: Exception) -> type[ConnectorError]:
    state = getattr(error, "sqlstate", None) or ""
    otherwise = Refusal if getattr(error, "server_source_function", None) in _JUDGES else ConnectorError
    return next((kind for beginnings, kind in _KINDS if state.startswith(beginnings)), otherwise)


def _explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return " ".join(str(error).split()).removesuffix(".") or type(error).__name__
