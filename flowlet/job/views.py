"""Reading a table from the program around the job."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Iterable
from contextlib import aclosing, suppress
from datetime import datetime
from time import perf_counter
from typing import Any, Generic, Protocol, overload

from flowlet.agg.reduce import private_copy
from flowlet.core.errors import FlowError, JobError, StepError, brief
from flowlet.core.keys import checked_key
from flowlet.core.pace import QUANTUM_SECONDS
from flowlet.core.times import END_OF_TIME, START_OF_TIME, epoch_ms
from flowlet.core.typevars import G, K, V
from flowlet.operators.tables.base import same
from flowlet.operators.tables.watchers import Watcher
from flowlet.plan.graph import Node
from flowlet.state.table import ABSENT

from .live_tables import LiveTables, Ready

# In place of an unread key's entry, when that is to be looked up.
_NOT_READ: Any = object()


class NamedTable(Generic[K, V]):
    """A Table, as the layers below it know it."""

    def __init__(self, flow: str, node: Node) -> None:
        self._flow = flow
        self._node = node


def name_of(table: NamedTable[Any, Any] | str, job: str, names: Collection[str]) -> str:
    name = table._node.name if isinstance(table, NamedTable) and table._flow == job else table
    if not isinstance(name, str) or name not in names:
        raise FlowError(f"the flow {job!r} has no table {brief(name)}: choose from {list(names)}")
    return name


class Rows(Protocol):
    """One table, wherever its job runs."""

    name: str

    async def get(self, key: Any, fresh: bool = False) -> Any: ...

    async def windows(self, key: Any, starts: range, fresh: bool = False) -> list[tuple[int, Any]]: ...

    def items(self, fresh: bool = False) -> AsyncGenerator[tuple[Any, Any], None]: ...

    def news(self, watched: Any) -> AsyncGenerator[tuple[Any, Any], None]:
        """Of one key, or for None of all. A value may be repeated."""


class TableView(Generic[K, V]):
    """A table's live values, which a crash may take back. Each value is a copy that the caller may change.

    Use it on the job's event loop. It waits while the job starts or restarts, and keeps the last values when the
    job has stopped or finished. A read with `fresh` first waits for every record whose `send` has returned.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    async def get(self, key: K, *, fresh: bool = False) -> V | None:
        """The key's value, or None if it has no row."""
        value: V | None = await self._rows.get(self._checked(key), fresh)
        return value

    def items(self, *, fresh: bool = False) -> AsyncGenerator[tuple[K, V], None]:
        """Each `(key, value)`, in no set order. A row that comes or goes meanwhile may be left out."""
        return self._rows.items(fresh)

    async def windows(
        self: "TableView[tuple[G, int], V]",
        key: G,
        start: datetime | int | None = None,
        end: datetime | int | None = None,
        *,
        fresh: bool = False,
    ) -> list[tuple[int, V]]:
        """`(start_ms, value)` for one key's rows of a window's table, in time order.

        It has the windows that start at or after `start` and before `end`, which are aware datetimes or epoch ms.
        """
        starts = range(_ms(start, "start", START_OF_TIME), _ms(end, "end", END_OF_TIME + 1))
        return await self._rows.windows(self._checked(key), starts, fresh)

    @overload
    def watch(self, key: None = None) -> AsyncGenerator[tuple[K, V | None], None]: ...
    @overload
    def watch(self, key: K) -> AsyncGenerator[V | None, None]: ...
    def watch(self, key: K | None = None) -> AsyncGenerator[Any, None]:
        """A key's value, now and whenever it changes; without a key, `(key, value)` for every row in that way.

        None means no row. A slow reader gets only the newest value of each key. It ends when the job does.
        """
        return self._rows.news(None) if key is None else self._watch_one(self._checked(key))

    async def _watch_one(self, key: K) -> AsyncGenerator[V | None, None]:
        last = ABSENT
        async with aclosing(self._rows.news(key)) as news:
            async for _, value in news:
                if not same(last, value):
                    last = private_copy(value)
                    yield value

    def _checked(self, key: object) -> Any:
        try:
            return checked_key(key)
        except (TypeError, ValueError) as error:
            raise FlowError(f"the table {self._rows.name!r} can have no such key: {error}") from None


def _ms(time: datetime | int | None, what: str, default: int) -> int:
    if isinstance(time, datetime) and time.utcoffset() is not None:
        return epoch_ms(time)
    if time is not None and type(time) is not int:
        raise FlowError(f"{what} must be a datetime with a tzinfo, or an int of epoch milliseconds, not {brief(time)}")
    return default if time is None else time


class LiveRows:
    """The Rows of a table in this process."""

    def __init__(self, tables: LiveTables, name: str) -> None:
        self.name = name
        self._tables = tables

    async def get(self, key: Any, fresh: bool = False) -> Any:
        await self._tables.readiness(self.name, fresh)()
        return self._value_of(key, self._tables.entry(self.name, key))

    async def windows(self, key: Any, starts: range, fresh: bool = False) -> list[tuple[int, Any]]:
        ready = self._tables.readiness(self.name, fresh)

        async def keys() -> AsyncGenerator[Any, None]:
            for start in sorted(filter(starts.__contains__, await self._tables.starts(self.name, key, ready))):
                yield key, start

        return [(start, value) async for (_, start), value in self._rows(keys(), ready)]

    def items(self, fresh: bool = False, after: bytes | None = None) -> AsyncGenerator[tuple[Any, Any], None]:
        """With `after`, those that follow this place, in order."""
        tables, ready = self._tables, self._tables.readiness(self.name, fresh)
        keys = tables.keys(self.name, ready) if after is None else tables.keys_after(self.name, after, ready)
        return self._rows(keys, ready)

    async def _rows(self, keys: AsyncGenerator[Any, None], ready: Ready) -> AsyncGenerator[tuple[Any, Any], None]:
        breaks = Breaks()
        async with aclosing(keys):
            async for key in keys:
                await ready()
                if (value := self._value_of(key, self._tables.entry(self.name, key))) is not None:
                    yield key, value
                await breaks.take()

    async def news(
        self, watched: Any, shown: Iterable[Any] = (), resumed: bool = False
    ) -> AsyncGenerator[tuple[Any, Any], None]:
        """`shown` are the keys that the reader already takes to have a row. If `resumed`, it has seen another run."""
        tables, followed, breaks = self._tables, None, Breaks()
        tables.require_own_loop()
        with tables.watchers[self.name].watching(watched) as watcher:
            watcher.shown.update(shown)
            while True:
                await tables.changes.until(lambda: tables.working or tables.closed)
                if tables.failure is not None or tables.execution is None:
                    return
                if followed is not tables.execution:  # A new run may have gone back to a checkpoint.
                    if resumed:  # Confirmed records may be in flight again, and the reader may have seen them count.
                        with suppress(JobError):
                            await tables.readiness(self.name, fresh=True)()
                    followed, resumed = tables.execution, True
                    try:
                        await self._read_afresh(watcher, watched, breaks)
                    except JobError:
                        if tables.failure is None:
                            raise
                elif watcher.unread:
                    key, entry = watcher.unread.popitem(last=False)
                    value = self._value_of(key, tables.entry(self.name, key) if entry is _NOT_READ else entry)
                    if watcher.show(key, value is not None) or watched is not None:
                        yield key, value
                    await breaks.take()
                elif tables.closed:
                    return
                else:
                    watcher.woken.clear()
                    await watcher.woken.wait()

    async def _read_afresh(self, watcher: Watcher, watched: Any, breaks: "Breaks") -> None:
        """Marks as unread every key that has a row, or that the reader takes to have one."""
        watcher.unread.clear()
        if watched is not None:
            watcher.unread[watched] = _NOT_READ
            return
        for key in watcher.shown:
            watcher.unread.setdefault(key, _NOT_READ)
            await breaks.take()
        async with aclosing(self._tables.keys(self.name, self._tables.ready)) as keys:
            async for key in keys:
                watcher.unread.setdefault(key, _NOT_READ)
                await breaks.take()

    def _value_of(self, key: Any, entry: Any) -> Any:
        if entry is ABSENT:
            return None
        try:
            return private_copy(self._tables.operators(self.name)[0].value_of(entry))
        except Exception as error:
            raise StepError(self.name, error, key) from error


class Breaks:
    """Lets the event loop in once a quantum, for a reader whose own code never awaits."""

    def __init__(self) -> None:
        self._last = perf_counter()

    async def take(self) -> None:
        if perf_counter() - self._last >= QUANTUM_SECONDS:
            await asyncio.sleep(0)
            self._last = perf_counter()
