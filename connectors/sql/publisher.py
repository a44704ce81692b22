"""Writes rows and their marker in one transaction."""

import json
import math
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flowlet import ConnectorError, Transaction

from .database import Busy, Database, Refusal
from .statements import statements
from .table import Names, StoredRow, Table

# Enough to hide the cost of a statement, and few enough to hold the event loop only briefly.
_ROWS_AT_ONCE = 1000

_MARKER_COLUMNS = "sink TEXT PRIMARY KEY, marker TEXT"
_REFUSED_COLUMNS = (
    "sink TEXT NOT NULL, action TEXT NOT NULL, record TEXT NOT NULL, error TEXT NOT NULL, "
    "refused_at TIMESTAMPTZ NOT NULL DEFAULT CURRENT_TIMESTAMP"
)

_brief = reprlib.Repr()
_brief.maxdict, _brief.maxstring, _brief.maxother = 12, 80, 80


class Publisher:
    """Its methods are work for `Database.run`."""

    def __init__(
        self, database: Database, table: Table, key: Names, sink: str, marker_table: str, refused_table: str | None
    ) -> None:
        self.refused: list[str] = []
        """Why each row that the last transaction set aside was refused."""
        self._database = database
        self._table = table
        self._key = key
        self._sink = sink
        self._marker_table = marker_table
        self._refused_table = refused_table

    async def prepare(self) -> str | None:
        """Returns the marker."""
        await self._database.create(self._marker_table, _MARKER_COLUMNS)
        if self._refused_table is not None:
            await self._database.create(self._refused_table, _REFUSED_COLUMNS)
            await self._query(self._refused_table, "SELECT sink, action, record, error FROM {table} LIMIT 0")
        return await self._read_marker()

    async def publish(self, transaction: Transaction, may_follow: Callable[[str | None], bool]) -> str | None:
        """Writes nothing unless the transaction may follow the marker that it finds. Returns the marker it leaves."""
        try:
            return await self._attempt(transaction, may_follow, careful=False)
        except Busy:
            await self._database.end_frozen_writers(self._marker_table)
            raise
        except Refusal:
            await self._database.roll_back()
        try:
            return await self._attempt(transaction, may_follow, careful=True)
        except Refusal as refusal:
            raise ConnectorError(
                f"the table {self._table.name!r} refuses a transaction as a whole: {refusal}. Its rows are kept in "
                "the state: change the table or its data so that they fit, and start the job again"
            ) from None

    async def _attempt(
        self, transaction: Transaction, may_follow: Callable[[str | None], bool], careful: bool
    ) -> str | None:
        self.refused = []
        await self._database.begin(check_at_once=careful)
        # It locks the marker's row, so a second copy of the job waits here, and then sees what the first wrote.
        lock = "INSERT INTO {table} (sink) VALUES ({p}1) ON CONFLICT (sink) DO UPDATE SET sink = excluded.sink"
        await self._query(self._marker_table, lock, self._sink)
        if not may_follow(found := await self._read_marker()):
            return found
        for rows in _evened(transaction.batches()):
            await (self._sift(rows) if careful else self._apply(rows))
        update = "UPDATE {table} SET marker = {p}1 WHERE sink = {p}2"
        await self._query(self._marker_table, update, transaction.marker, self._sink)
        await self._database.query("COMMIT")
        return transaction.marker

    async def _apply(self, rows: list[StoredRow]) -> None:
        for (action, names), values in statements(rows, self._table, self._key):
            if action == "delete":
                await self._database.delete(names, values)
            else:
                await self._database.write(names, values, self._key)

    async def _sift(self, rows: list[StoredRow]) -> None:
        """Halves what is refused, in order, until it has the rows that are to blame."""
        refusal = None
        await self._database.query("SAVEPOINT sift")
        try:
            await self._apply(rows)
        except Refusal as error:
            refusal = str(error)
            await self._database.query("ROLLBACK TO sift")
        await self._database.query("RELEASE sift")
        if refusal is None:
            return
        if len(rows) == 1:
            await self._set_aside(rows[0], refusal)
        else:
            await self._sift(rows[: len(rows) // 2])
            await self._sift(rows[len(rows) // 2 :])

    async def _set_aside(self, row: StoredRow, refusal: str) -> None:
        (action, names), values = row
        fields = dict(zip(names, values))
        if self._refused_table is None:
            raise ConnectorError(
                f"the table {self._table.name!r} refuses to {action} the row {_brief.repr(fields)}: {refusal}. "
                "Nothing of its transaction was written, and all of it is kept in the job's state. Change the table or "
                "its data so that the row fits, or pass refused_table='refused' to the sink, which puts such rows "
                "in that table. Then start the job again"
            )
        # In ASCII, since the row may have been refused for a character that the database's encoding lacks.
        record = json.dumps({name: _for_json(value) for name, value in fields.items()})
        insert = "INSERT INTO {table} (sink, action, record, error) VALUES ({p}1, {p}2, {p}3, {p}4)"
        await self._query(self._refused_table, insert, self._sink, action, record, refusal)
        self.refused.append(refusal)

    async def _read_marker(self) -> str | None:
        found = await self._query(self._marker_table, "SELECT marker FROM {table} WHERE sink = {p}1", self._sink)
        return found[0][0] if found else None

    async def _query(self, table: str, template: str, *parameters: object) -> Sequence[Any]:
        sql = template.format(table=self._table.neighbour(table), p=self._database.parameter)
        return await self._database.query(sql, *parameters)


def _evened(batches: Iterator[list[StoredRow]]) -> Iterator[list[StoredRow]]:
    rows: list[StoredRow] = []
    for batch in batches:
        rows += batch
        whole = len(rows) - len(rows) % _ROWS_AT_ONCE
        for start in range(0, whole, _ROWS_AT_ONCE):
            yield rows[start : start + _ROWS_AT_ONCE]
        del rows[:whole]
    if rows:
        yield rows


def _for_json(value: object) -> object:
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int | str) else str(value)
