"""Reads and follows a table's rows in the process that runs its steps."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from time import perf_counter
from typing import Any

from flowlet.agg.reduce import private_copy
from flowlet.core.errors import JobError, StepError
from flowlet.core.pace import QUANTUM_SECONDS
from flowlet.operators.tables.watchers import Watcher
from flowlet.state.table import ABSENT

from .live_tables import LiveTables, Ready

# In place of an unread key's entry, when that is to be looked up.
_NOT_READ: Any = object()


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
