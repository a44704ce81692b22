"""Reading tables that are in other processes: the workers of a cluster, or the one that runs a shared job."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from itertools import count
from typing import Any

from flowlet.core.conditions import Conditions
from flowlet.core.errors import JobError, message_of
from flowlet.core.keys import key_group, worker_of_group
from flowlet.core.peer import Peer, Unreachable
from flowlet.operators.tables.watchers import Watcher
from flowlet.state.table import ABSENT
from flowlet.state.unpickling import loads
from flowlet.store.addresses import group_and_key

from .live_rows import Breaks
from .live_tables import Tables, no_windows
from .readers import Row

_PAUSE_SECONDS = 0.02
_cursor_numbers = count()


class PeerTables(Tables, ABC):
    """Knows which process can be asked. There a `Readers` answers, through the call `table`."""

    def __init__(self, job: str) -> None:
        super().__init__(job)
        self.ending = False
        # The tasks that fetch news for watches, each with what it waits on.
        self.following: dict[asyncio.Task[None], Conditions] = {}

    @abstractmethod
    async def reach(self, index: int) -> Peer | None:
        """Waits while the worker starts or restarts. None once the job has ended."""

    @property
    @abstractmethod
    def has_last_values(self) -> bool: ...

    @abstractmethod
    def last_rows(self, name: str, index: int) -> dict[Any, bytes | None]:
        """Once the job has ended. It raises JobError if they are not known."""

    async def filled(self, name: str) -> None:
        """Waits while the table is filled, if the one who is asked cannot know when that is over."""

    def open(self) -> None:
        super().open()
        self.ending = False

    def close(self, failure: BaseException | None) -> None:
        super().close(failure)
        self.end_watches()

    def end_watches(self) -> None:
        self.ending = True
        for changes in self.following.values():
            changes.notify()


class PeerRows:
    """The Rows of a table whose keys are divided among so many workers."""

    def __init__(self, tables: PeerTables, name: str, workers: int) -> None:
        self.name = name
        self._tables = tables
        self._workers = workers

    async def get(self, key: Any, fresh: bool = False) -> Any:
        return _value(await self._ask(self._owner(key), lambda rows: rows.get(key), "get", key, fresh))

    async def windows(self, key: Any, starts: range, fresh: bool = False) -> list[tuple[int, Any]]:
        def among(rows: dict[Any, bytes | None]) -> list[tuple[int, bytes | None]]:
            # A range is searched number by number for anything but an int.
            if not all(type(each) is tuple and len(each) == 2 and type(each[1]) is int for each in rows):
                raise no_windows(self.name)
            return [(start, data) for (own, start), data in rows.items() if own == key and start in starts]

        parts = [await self._ask(index, among, "windows", key, starts, fresh) for index in range(self._workers)]
        return [(start, _value(data)) for start, data in sorted(row for part in parts for row in part)]

    async def items(self, fresh: bool = False) -> AsyncGenerator[tuple[Any, Any], None]:
        self._tables.require_readable()
        await self._tables.filled(self.name)
        breaks = Breaks()
        for index in range(self._workers):
            async with aclosing(self.listing(index, fresh)) as rows:
                async for key, data in rows:
                    yield key, _value(data)
                    await breaks.take()

    async def news(self, watched: Any) -> AsyncGenerator[tuple[Any, Any], None]:
        tables, changes, breaks = self._tables, Conditions(), Breaks()
        tables.require_own_loop()
        indices = range(self._workers) if watched is None else [self._owner(watched)]
        watchers = {index: Watcher(watched is None) for index in indices}
        tasks = [asyncio.create_task(self._follow(index, each, watched, changes)) for index, each in watchers.items()]

        def done(task: asyncio.Task[None]) -> None:
            del tables.following[task]
            tables.changes.notify()
            changes.notify()

        for task in tasks:
            tables.following[task] = changes
            task.add_done_callback(done)
        try:
            while tasks or any(each.unread for each in watchers.values()):
                await changes.until(lambda: any(w.unread for w in watchers.values()) or any(t.done() for t in tasks))
                for watcher in watchers.values():
                    while watcher.unread and tables.failure is None:
                        key, data = watcher.unread.popitem(last=False)
                        if watcher.show(key, data is not ABSENT) or watched is not None:
                            yield key, None if data is ABSENT else _value(data)
                        await breaks.take()
                    changes.notify()
                if tables.failure is not None:
                    return
                for task in [task for task in tasks if task.done()]:
                    tasks.remove(task)
                    task.result()
            await tables.changes.until(lambda: tables.closed)
        finally:
            _give_up(tasks)

    async def listing(self, index: int, fresh: bool = False) -> AsyncGenerator[Row, None]:
        """Rows come in the order of their addresses, so a worker's next process can go on after the last one."""
        after = b""
        while (worker := await self._tables.reach(index)) is not None:
            try:
                async with aclosing(_pages(worker, "listing", self.name, after, fresh)) as pages:
                    async for rows in pages:
                        for row in rows:
                            yield row
                        after = group_and_key(rows[-1][0]) if rows else after
                return
            except Unreachable:
                await asyncio.sleep(_PAUSE_SECONDS)
        for row in self._tables.last_rows(self.name, index).items():
            if not after or group_and_key(row[0]) > after:
                yield row

    async def _follow(self, index: int, watcher: Watcher, watched: Any, changes: Conditions) -> None:
        """Fetches a page when the reader has had the last, and at the job's end all that is left."""
        tables, breaks = self._tables, Breaks()

        async def note(rows: Iterable[Row]) -> None:
            for key, data in rows:
                watcher.note(key, ABSENT if data is None else data)
                await breaks.take()
            changes.notify()
            await changes.until(lambda: not watcher.unread or tables.ending)

        resumed = False
        while (worker := await tables.reach(index)) is not None:
            known = {*watcher.shown, *watcher.unread}
            try:
                async with aclosing(_pages(worker, "watch", self.name, watched, known, resumed)) as pages:
                    async for rows in pages:
                        await note(rows)
                return
            except Unreachable:
                resumed = True
                await asyncio.sleep(_PAUSE_SECONDS)
        if tables.has_last_values:
            last = tables.last_rows(self.name, index)
            keys = {*watcher.shown, *watcher.unread, *last} if watched is None else [watched]
            await note((key, last.get(key)) for key in keys)

    def _owner(self, key: Any) -> int:
        return worker_of_group(key_group(key), self._workers)

    async def _ask(self, index: int, at_last: Callable[[dict[Any, bytes | None]], Any], method: str, *more: Any) -> Any:
        self._tables.require_readable()
        await self._tables.filled(self.name)
        while (worker := await self._tables.reach(index)) is not None:
            try:
                return await worker.call("table", method, self.name, *more)
            except Unreachable:
                await asyncio.sleep(_PAUSE_SECONDS)
        return at_last(self._tables.last_rows(self.name, index))


async def _pages(worker: Peer, method: str, *arguments: Any) -> AsyncGenerator[list[Row], None]:
    number = next(_cursor_numbers)
    # It never returns. It keeps the cursor open, and fails if the worker's process goes.
    calls = [asyncio.create_task(worker.call("table", method, number, *arguments))]
    try:
        last = False
        while not last:
            calls[1:] = [asyncio.create_task(worker.call("table", "page", number))]
            done, _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            rows, last = done.pop().result()
            yield rows
    finally:
        _give_up(calls)


def _give_up(tasks: Iterable[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
        task.add_done_callback(lambda task: task.cancelled() or task.exception())  # Or asyncio would log its error.


def _value(data: bytes | None) -> Any:
    try:
        return None if data is None else loads(data)
    except Exception as error:  # As during a deploy.
        raise JobError(f"this process cannot load a value of the job's table: {message_of(error)}") from error
