"""A connection to SQLite. Each piece of work runs on a thread from start to end.

A transaction therefore never waits for the event loop, which may itself be waiting for the file's lock.
"""

import asyncio
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from flowlet import ConnectorError, connector_log, run_blocking

from ..outages import Outage
from ..typevars import R
from .database import Busy, Database, Refusal, Work
from .sqlite_tables import read_table
from .table import Names, Table, Values, listed, quote

# A stop has to wait this out.
_BUSY_SECONDS = 0.2
_MOST_ALTERNATIVES = 50
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_MAY_PASS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_ABOUT_A_ROW = (sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH, sqlite3.SQLITE_TOOBIG)
# Functions in a CHECK, such as json() of malformed text, fail with the general code.
_GENERAL_BUT_ABOUT_A_ROW = ("malformed JSON", "integer overflow")


class SqliteDatabase(Database):
    parameter = "?"

    def __init__(self, path: Path, table: str) -> None:
        self._path = path
        self._table_name = table
        self._connection: sqlite3.Connection | None = None
        self._files: dict[Path, os.stat_result] = {}
        """The database's, and its write-ahead log if it has one, as the connection opened them."""
        self._running: asyncio.Future[Any] | None = None
        self._abandoned = False

    async def run(self, work: Work[R]) -> R:
        await self._join()
        self._abandoned = False
        self._running = running = asyncio.ensure_future(run_blocking(self._run_on_thread, work))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            self._abandoned = True
            if self._connection is not None:
                self._connection.interrupt()
            raise

    async def close(self) -> None:
        await self._join()
        connection, self._connection = self._connection, None
        if connection is not None:
            await run_blocking(self._close_on_thread, connection)

    def _close_on_thread(self, connection: sqlite3.Connection) -> None:
        if problem := self._displaced():
            connector_log.warning("%s, with the rows that were written to it", problem)
        connection.close()

    async def _join(self) -> None:
        if self._running is not None:
            await asyncio.gather(self._running, return_exceptions=True)

    def _run_on_thread(self, work: Work[R]) -> R:
        if self._connection is None:
            self._connect()
        self._require_in_place()
        try:
            work().send(None)  # None of this class's other coroutines ever suspends.
        except StopIteration as finished:
            self._require_in_place()
            self._note_the_log()
            return finished.value  # type: ignore[no-any-return]
        finally:
            with suppress(sqlite3.Error):
                self._open.rollback()
        raise AssertionError("work for SQLite waited for the event loop")

    def _displaced(self) -> str | None:
        for path, opened in self._files.items():
            if not os.path.exists(path):
                return f"the SQLite file {path} was removed or moved while the job ran"
            if not os.path.samestat(path.stat(), opened):
                return f"the SQLite file {path} was replaced while the job ran"
        return None

    def _require_in_place(self) -> None:
        """SQLite would go on writing to a file that nobody else can find."""
        if problem := self._displaced():
            raise ConnectorError(f"{problem}, so its rows are not where they belong: put it back, and start again")

    def _note_the_log(self) -> None:
        """It is made when it is first needed, and then stays while any connection is open."""
        if len(self._files) == 1 and (log := Path(f"{self._path.resolve()}-wal")).exists():
            self._files[log] = log.stat()

    def _connect(self) -> None:
        try:
            file = os.stat(self._path)
        except OSError as error:
            raise ConnectorError(
                f"the SQLite file {self._path} cannot be opened ({error.strerror}). "
                f"Create it and its table {self._table_name!r} first"
            ) from None
        with self._translating():
            address = f"{self._path.as_uri()}?mode=rw"
            # Each size of statement is another statement, and a large one takes a megabyte.
            connection = sqlite3.connect(
                address,
                timeout=_BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=16,
                uri=True,
            )
            try:
                connection.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = EXTRA")
            except sqlite3.Error:
                connection.close()
                raise
        self._connection, self._files = connection, {self._path: file}

    @property
    def _open(self) -> sqlite3.Connection:
        assert self._connection is not None
        return self._connection

    @contextmanager
    def _translating(self) -> Iterator[None]:
        if self._abandoned:
            raise ConnectorError("the job has stopped")
        try:
            yield
        except sqlite3.Error as error:
            code, problem = getattr(error, "sqlite_errorcode", 0) & 0xFF, f"SQLite at {self._path}: {error}"
            if code in _ABOUT_A_ROW or str(error) in _GENERAL_BUT_ABOUT_A_ROW:
                if self._open.in_transaction:
                    raise Refusal(str(error)) from error
                problem += (
                    ". The table's ROLLBACK rule has undone the whole transaction, whose rows are kept in the state: "
                    "change the rule to ABORT, and start the job again"
                )
            kind = Busy if code in _BUSY else Outage if code in _MAY_PASS else ConnectorError
            raise kind(problem) from error

    async def query(self, sql: str, *parameters: object) -> Sequence[Any]:
        with self._translating():
            return self._open.execute(sql, parameters).fetchall()

    async def describe(self) -> Table:
        with self._translating():
            table = read_table(self._open, self._table_name)
        if table is None:
            raise ConnectorError(f"the SQLite file {self._path} has no table {self._table_name!r}: create it first")
        self._table = table
        return table

    async def create(self, name: str, columns: str) -> None:
        await self.query(f"CREATE TABLE IF NOT EXISTS {self._table.neighbour(name)} ({columns})")

    async def begin(self, *, check_at_once: bool) -> None:
        """SQLite cannot check a deferred foreign key sooner."""
        await self.query("BEGIN IMMEDIATE")

    async def roll_back(self) -> None:
        with self._translating():
            self._open.rollback()

    async def write(self, names: Names, rows: list[Values], key: Names) -> None:
        insert, row = f"INSERT INTO {self._table.sql} AS t ({listed(names)}) VALUES ", f"({','.join('?' * len(names))})"
        for some in self._portions(rows, len(rows)):
            sql = insert + ",".join([row] * len(some)) + self._table.on_conflict(key, names)
            await self.query(sql, *chain.from_iterable(some))

    async def delete(self, key: Names, rows: list[Values]) -> None:
        """With `(a, b) IN (...)`, SQLite may search the index by `a` alone."""
        match = " AND ".join(f"t.{quote(name)} = ?" for name in key)
        for some in self._portions(rows, _MOST_ALTERNATIVES):
            sql = f"DELETE FROM {self._table.sql} AS t WHERE {' OR '.join([match] * len(some))}"
            await self.query(sql, *chain.from_iterable(some))

    def _portions(self, rows: list[Values], most: int) -> Iterator[list[Values]]:
        """executemany would give up the GIL for each row, and wait for a busy event loop to hand it back."""
        most = max(1, min(most, self._open.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // len(rows[0])))
        return (rows[start : start + most] for start in range(0, len(rows), most))
