"""Reading a table for another process. Values leave pickled, so that a page can be bounded in bytes."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from flowlet.core.conditions import Conditions
from flowlet.core.errors import JobError, StepError, message_of
from flowlet.state import codec

from .live_rows import LiveRows
from .live_tables import LiveTables

_PAGE_BYTES = 256 << 10
# Rows are read for a quantum in each round of the loop, and a call to a busy worker takes many rounds.
_ROUNDS_FOR_A_PAGE = 32
# What a row costs beyond its value.
_ROW_BYTES = 100

# A key and its value, or None if it has no row.
Row = tuple[Any, bytes | None]


class Page(NamedTuple):
    rows: list[Row]
    last: bool


def size_of(row: Row) -> int:
    return _ROW_BYTES + len(row[1] or b"")


class Readers:
    """Owns the cursors of those who read from another process. Its async methods are calls.

    A cursor lasts as long as the call that has opened it, so one that is cancelled or cut off leaves nothing behind.
    """

    def __init__(self, tables: Callable[[], LiveTables]) -> None:
        self._cursors: dict[int, _Cursor] = {}
        self._tables = tables
        self._changes = Conditions()

    async def get(self, name: str, key: Any, fresh: bool) -> bytes | None:
        return _pickled(name, key, await self._rows(name).get(key, fresh))

    async def windows(self, name: str, key: Any, starts: range, fresh: bool) -> list[tuple[int, bytes | None]]:
        rows = await self._rows(name).windows(key, starts, fresh)
        return [(start, _pickled(name, (key, start), value)) for start, value in rows]

    async def listing(self, number: int, name: str, after: bytes, fresh: bool) -> None:
        await self._hold(number, _Cursor(name, _PAGE_BYTES), self._rows(name).items(fresh, after))

    async def watch(self, number: int, name: str, key: Any, shown: set[Any], resumed: bool) -> None:
        # One key's next value is not read ahead, since it could be outdated before it is asked for.
        cursor = _Cursor(name, _PAGE_BYTES if key is None else 1)
        await self._hold(number, cursor, self._rows(name).news(key, shown, resumed))

    async def page(self, number: int) -> Page:
        await self._changes.until(lambda: number in self._cursors)  # Calls may pass each other.
        return await self._cursors[number].take()

    def _rows(self, name: str) -> LiveRows:
        """The caller may have another flow, or none."""
        if name not in (tables := self._tables()).watchers:
            raise JobError(f"the flow that is running has no table {name!r}, only {list(tables.watchers)}")
        return LiveRows(tables, name)

    async def _hold(self, number: int, cursor: "_Cursor", rows: AsyncGenerator[tuple[Any, Any], None]) -> None:
        self._cursors[number] = cursor
        self._changes.notify()
        try:
            await cursor.fill(rows)
            await asyncio.Future()
        finally:
            del self._cursors[number]


class _Cursor:
    """Reads only while a page is asked for. A page leaves when it is full, or no more rows are at hand."""

    def __init__(self, name: str, most_bytes: int) -> None:
        self._name = name
        self._most_bytes = most_bytes
        self._rows: list[Row] = []
        self._room = 0
        self._ended = False
        self._error: Exception | None = None
        self._changes = Conditions()

    async def fill(self, rows: AsyncGenerator[tuple[Any, Any], None]) -> None:
        try:
            async with aclosing(rows):
                async for key, value in rows:
                    self._rows.append(row := (key, _pickled(self._name, key, value)))
                    self._room -= size_of(row)
                    self._changes.notify()
                    await self._changes.until(lambda: self._room > 0)
        except Exception as error:
            self._error = error
        self._ended = True
        self._changes.notify()

    async def take(self) -> Page:
        self._room = self._most_bytes - sum(map(size_of, self._rows))
        self._changes.notify()
        await self._changes.until(lambda: self._rows or self._ended)
        for _ in range(_ROUNDS_FOR_A_PAGE):
            gathered = len(self._rows)
            await asyncio.sleep(0)
            if len(self._rows) == gathered:
                break
        rows, self._rows, self._room = self._rows, [], 0
        if self._error is not None and not rows:
            raise self._error
        return Page(rows, self._ended and self._error is None)


def _pickled(name: str, key: Any, value: Any) -> bytes | None:
    try:
        return None if value is None else codec.dumps(value)
    except Exception as error:
        problem = f"a value cannot leave its process, because it does not pickle ({message_of(error)})"
        raise StepError(name, problem, key) from error
