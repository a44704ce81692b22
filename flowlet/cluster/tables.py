"""Reading the tables of a job of several workers from its supervisor's process."""

import asyncio
import pickle
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager
from itertools import count
from typing import Any

import anyio

from flowlet.core.conditions import Conditions
from flowlet.core.errors import FlowletError, JobError
from flowlet.core.keys import key_group, worker_of_group
from flowlet.core.peer import Peer, Unreachable
from flowlet.job.live_tables import not_started, table_names, unreadable
from flowlet.job.views import Breaks, NamedTable, TableView, name_of
from flowlet.operators.tables.watchers import Watcher
from flowlet.plan.planner import Plan
from flowlet.state.table import ABSENT
from flowlet.store.addresses import group_and_key

from .readers import Row, size_of
from .workers import Workers

_PAUSE_SECONDS = 0.02
# The limits on what the workers hand over of their tables before their processes end.
_KEPT_BYTES = 32 << 20
_HAND_OVER_SECONDS = 10
_cursor_numbers = count()


class ClusterTables:
    """Knows which workers can be asked, and keeps the last rows of each table that has a view when they have gone."""

    def __init__(self, plan: Plan) -> None:
        self.job = plan.graph.name
        self.opened = self.closed = self.ending = False
        self.failure: BaseException | None = None
        self.changes = Conditions()
        # The tasks that fetch news for watches, each with what it waits on.
        self.following: dict[asyncio.Task[None], Conditions] = {}
        self._workers_of = {name: plan.steps[name].node.workers for name in table_names(plan)}
        self._viewed: dict[str, _WorkerRows] = {}
        self._workers: Workers | None = None
        self._ran = False
        # By table, the last rows of each worker, or why they are not known.
        self._kept: dict[str, list[dict[Any, bytes | None]] | str] = {}

    def view(self, table: NamedTable[Any, Any] | str) -> TableView[Any, Any]:
        name = name_of(table, self.job, self._workers_of)
        return TableView(self._viewed.setdefault(name, _WorkerRows(self, name, self._workers_of[name])))

    def open(self) -> None:
        self.opened, self.closed, self.ending, self._ran, self.failure, self._kept = True, False, False, False, None, {}

    @asynccontextmanager
    async def reading(self, workers: Workers) -> AsyncIterator[None]:
        """Their processes must outlast the block."""
        self._workers = workers
        self.changes.notify()
        try:
            yield
            self._ran = True
            await self._hand_over(workers)
        finally:
            self._workers = None
            workers.changes.notify()

    def close(self, failure: BaseException | None) -> None:
        self.closed, self.failure = True, failure
        self.changes.notify()
        self._end_watches()

    @property
    def has_last_values(self) -> bool:
        return self._ran and self.failure is None

    async def reach(self, index: int) -> Peer | None:
        """Waits while the worker starts or restarts. None once the job has ended."""
        await self.changes.until(lambda: self._workers or self.closed)
        if (workers := self._workers) is None:
            return None
        await workers.changes.until(lambda: workers.up[index] or self._workers is not workers)
        return workers.handles[index] if self._workers is workers else await self.reach(index)

    def last_rows(self, name: str, index: int) -> dict[Any, bytes | None]:
        if self.failure is not None:
            raise unreadable(self.job, self.failure) from self.failure
        otherwise = "no view of it was made before the end" if self._ran else "the job was cut short"
        if isinstance(kept := self._kept.get(name, otherwise), str):
            raise JobError(
                f"the job {self.job!r} has ended, and the table {name!r} has gone with its workers, because {kept}. "
                "Read it while the job runs, sink its changes(), or look at the checkpoint with `flowlet state dump`"
            )
        return kept[index]

    async def _hand_over(self, workers: Workers) -> None:
        self._kept = dict.fromkeys(self._viewed, "they did not hand it over in time")
        with anyio.move_on_after(_HAND_OVER_SECONDS if all(workers.outcomes) else 0):
            self._end_watches()
            await self.changes.until(lambda: not self.following)
            for name in list(self._kept):
                self._kept[name] = await self._viewed[name].copy()

    def _end_watches(self) -> None:
        self.ending = True
        for changes in self.following.values():
            changes.notify()


class _WorkerRows:
    """The Rows of a table whose keys are divided among so many workers."""

    def __init__(self, tables: ClusterTables, name: str, workers: int) -> None:
        self.name = name
        self._tables = tables
        self._workers = workers

    async def get(self, key: Any) -> Any:
        self._require_started()
        while (worker := await self._tables.reach(index := self._owner(key))) is not None:
            try:
                return _value(await worker.call("table", "get", self.name, key))
            except Unreachable:
                await asyncio.sleep(_PAUSE_SECONDS)
        return _value(self._tables.last_rows(self.name, index).get(key))

    async def items(self) -> AsyncGenerator[tuple[Any, Any], None]:
        self._require_started()
        breaks = Breaks()
        for index in range(self._workers):
            async with aclosing(self._listing(index)) as rows:
                async for key, data in rows:
                    yield key, _value(data)
                    await breaks.take()

    async def news(self, watched: Any) -> AsyncGenerator[tuple[Any, Any], None]:
        tables, changes, breaks = self._tables, Conditions(), Breaks()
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

    async def copy(self) -> list[dict[Any, bytes | None]] | str:
        """Each worker's rows in the order of a listing, or why they cannot be had."""
        kept: list[dict[Any, bytes | None]] = [{} for _ in range(self._workers)]
        room, breaks = _KEPT_BYTES, Breaks()
        try:
            for index, own in enumerate(kept):
                async with aclosing(self._listing(index)) as rows:
                    async for row in rows:
                        if (room := room - size_of(row)) < 0:
                            return f"it is larger than {_KEPT_BYTES >> 20} MiB"
                        own[row[0]] = row[1]
                        await breaks.take()
        except FlowletError as error:
            return "they no longer had all of it in memory" if isinstance(error, JobError) else str(error)
        return kept

    async def _listing(self, index: int) -> AsyncGenerator[Row, None]:
        """Rows come in the order of their addresses, so a worker's next process can go on after the last one."""
        after = b""
        while (worker := await self._tables.reach(index)) is not None:
            try:
                async with aclosing(_pages(worker, "listing", self.name, after)) as pages:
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

        while (worker := await tables.reach(index)) is not None:
            known = {*watcher.shown, *watcher.unread}
            try:
                async with aclosing(_pages(worker, "watch", self.name, watched, known)) as pages:
                    async for rows in pages:
                        await note(rows)
                return
            except Unreachable:
                await asyncio.sleep(_PAUSE_SECONDS)
        if tables.has_last_values:
            last = tables.last_rows(self.name, index)
            keys = {*watcher.shown, *watcher.unread, *last} if watched is None else [watched]
            await note((key, last.get(key)) for key in keys)

    def _owner(self, key: Any) -> int:
        return worker_of_group(key_group(key), self._workers)

    def _require_started(self) -> None:
        if not self._tables.opened:
            raise not_started(self._tables.job)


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
    return None if data is None else pickle.loads(data)
