"""The tables of a job, across its runs, for those who read them from outside the flow."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from flowlet.core.conditions import Conditions
from flowlet.core.errors import FlowError, JobError
from flowlet.core.keys import key_group, subtask_of_group
from flowlet.operators.tables.base import TableOperator
from flowlet.operators.tables.watchers import Watchers
from flowlet.operators.tables.window_rows import WindowRows
from flowlet.plan.planner import Plan
from flowlet.runtime.execution import Execution
from flowlet.runtime.listing import KeyPage, in_address_order, keys_in_memory, keys_on_disk
from flowlet.runtime.passage import has_passed, passage, tasks_from_inboxes
from flowlet.runtime.task import Task
from flowlet.state.table import ABSENT

_SPILL_POLL_SECONDS = 0.005


class Unfilled(JobError):
    """A table was read whose fill will never end."""


Ready = Callable[[], Awaitable[None]]


class Tables:
    """Whether a job's tables can be read, wherever they are."""

    def __init__(self, job: str) -> None:
        self.job = job
        self.changes = Conditions()
        self.opened = self.closed = False
        self.failure: BaseException | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def open(self) -> None:
        self.opened, self.closed, self.failure, self._loop = True, False, None, asyncio.get_running_loop()

    def close(self, failure: BaseException | None) -> None:
        self.closed, self.failure, self._loop = True, failure, None
        self.changes.notify()

    @property
    def on_own_loop(self) -> bool:
        """Once the job has ended, any will do."""
        return self._loop is None or self._loop is asyncio.get_running_loop()

    def require_readable(self) -> None:
        if not self.opened:
            raise JobError(f"the job {self.job!r} has not been started: read its tables inside `async with job`")
        self.require_own_loop()

    def require_own_loop(self) -> None:
        """Elsewhere a reader could meet a value that is half changed, or wait for ever."""
        if not self.on_own_loop:
            raise JobError(
                f"the tables of {self.job!r} can be read only on the job's event loop: from a thread, "
                "use anyio.from_thread.run or asyncio.run_coroutine_threadsafe"
            )


class LiveTables(Tables):
    """Owns the watchers of a job's tables, which outlast its restarts. It reads entries, and changes none.

    The supervisor says when the job opens and closes, and when each run in between is at work.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.graph.name)
        self.watchers = {name: Watchers() for name in table_names(plan)}
        # Of the last run that came to work, and whether it still does.
        self.execution: Execution | None = None
        self.working = False
        self._listing = asyncio.Lock()
        # By table, the tasks of that run through which a record comes to it from an inbox.
        self._ways: dict[str, list[Task]] = {}

    def open(self) -> None:
        super().open()
        self.execution = None
        self._listing = asyncio.Lock()  # A lock belongs to one event loop.

    def attach(self, execution: Execution) -> None:
        self.execution, self.working, self._ways = execution, True, {}
        for name, watchers in self.watchers.items():
            for operator in self.operators(name):
                operator.report_to(watchers)
        self._announce()

    def detach(self) -> None:
        self.working = False

    def close(self, failure: BaseException | None) -> None:
        super().close(failure)
        self._announce()

    async def ready(self) -> None:
        """Waits while the job starts or restarts, and raises if there is nothing to read."""
        self.require_readable()
        if self.working:
            return
        await self.changes.until(lambda: self.working or self.closed)
        if self.failure is not None or self.execution is None:
            raise unreadable(self.job, self.failure) from self.failure

    async def filled(self, name: str) -> None:
        """As `ready`, and waits while the table is filled from another."""
        await self.ready()
        while (execution := self.execution) is not None and name in execution.unfilled:
            if self.closed:
                raise unfilled(self.job, name)
            await execution.conditions.until(lambda: name not in execution.unfilled or execution.scheduler.stopped)
            if name in execution.unfilled:
                await self.changes.until(lambda: self.execution is not execution or self.closed)
            await self.ready()

    def readiness(self, name: str, fresh: bool) -> Ready:
        """`ready` for one read. A fresh one first lets the records in flight reach the table, in each run."""
        if not fresh:
            return partial(self.filled, name)
        passed: Execution | None = None

        async def ready_and_fresh() -> None:
            nonlocal passed
            await self.filled(name)
            while self.working and self.execution is not None and passed is not self.execution:
                if await passage(execution := self.execution, self._way_to(name)):
                    passed = execution
                else:
                    await self.changes.until(lambda: self.execution is not execution or self.closed)
                await self.filled(name)
            if passed is not self.execution and not has_passed(self._way_to(name)):
                raise JobError(f"the job {self.job!r} has stopped with records in flight, so no read can be fresh")

        return ready_and_fresh

    def operators(self, name: str) -> list[TableOperator]:
        assert self.execution is not None
        return [operator for operator in self.execution.operators[name] if isinstance(operator, TableOperator)]

    def entry(self, name: str, key: Any) -> Any:
        """A key's state entry, or ABSENT."""
        operators = self.operators(name)
        table = operators[subtask_of_group(key_group(key), len(operators)) if len(operators) > 1 else 0].entries
        if table.on_disk and key not in table.changed and key not in table.saved:
            self._require_the_disk(name)
        return table.peek(key, ABSENT)

    async def keys(self, name: str, ready: Ready) -> AsyncGenerator[Any, None]:
        """Once, each key that the table has from the first call to the last, and perhaps others."""
        pieces, spilled = await self._keys_in_memory(name, ready)
        passed: set[Any] = set()
        while pieces:
            piece = pieces.pop()
            passed.update(piece if spilled else ())
            for key in piece:
                yield key
        place = b""
        while spilled and (page := await self._keys_on_disk(name, place)):
            place, keys = page
            for key in keys:
                if key not in passed:
                    yield key

    async def keys_after(self, name: str, place: bytes, ready: Ready) -> AsyncGenerator[Any, None]:
        """As `keys`, but in the order of their addresses, so that another process can take up the listing."""
        pieces, spilled = await self._keys_in_memory(name, ready)
        on_disk = partial(self._keys_on_disk, name) if spilled else None
        async with aclosing(in_address_order(pieces, place, on_disk)) as keys:
            async for _, key in keys:
                yield key

    async def starts(self, name: str, key: Any, ready: Ready) -> set[int]:
        """Those of the key's rows in a table of windows, and perhaps others."""
        while True:
            await ready()
            operators = [operator for operator in self.operators(name) if isinstance(operator, WindowRows)]
            if not operators:
                raise no_windows(name)
            if (index := operators[0].starts).complete:
                break
            # The operators note each row that they store from here on, so the listing may take its time.
            began = index.begin()
            for piece in (await self._keys_in_memory(name, ready))[0]:
                index.add(piece)
                await asyncio.sleep(0)
            index.end(began)
        starts = set(index.of(key))
        for operator in operators:
            if operator.entries.on_disk:
                self._require_the_disk(name)
                starts.update(operator.starts_on_disk(key))
        return starts

    def _way_to(self, name: str) -> list[Task]:
        assert self.execution is not None
        if name not in self._ways:
            self._ways[name] = tasks_from_inboxes(self.execution, name)
        return self._ways[name]

    async def _keys_in_memory(self, name: str, ready: Ready) -> tuple[list[list[Any]], bool]:
        while True:
            await ready()
            seen = self.execution
            async with self._listing:  # Readers whose pauses overlap could stop the job for good.
                if seen is not self.execution or not (self.working or self.closed):
                    continue
                execution, tables = self.execution, [operator.entries for operator in self.operators(name)]
                assert execution is not None
                if (pieces := await keys_in_memory(execution.scheduler, tables)) is not None:
                    return pieces[::-1], any(table.on_disk for table in tables)

    async def _keys_on_disk(self, name: str, place: bytes) -> KeyPage | None:
        """A new run may have other subtasks."""
        await asyncio.sleep(0)
        await self.ready()
        while self.working and any(operator.context.state.unreadable for operator in self.operators(name)):
            await asyncio.sleep(_SPILL_POLL_SECONDS)
            await self.ready()
        self._require_the_disk(name)
        return keys_on_disk([operator.entries for operator in self.operators(name)], place)

    def _require_the_disk(self, name: str) -> None:
        if not self.working:
            raise JobError(
                f"the job {self.job!r} has ended, and part of the table {name!r} is in its closed store: "
                "read it while the job runs, sink its changes(), or give Checkpoints more cache_bytes"
            )

    def _announce(self) -> None:
        self.changes.notify()
        for watchers in self.watchers.values():
            watchers.wake()


def table_names(plan: Plan) -> list[str]:
    return [name for name, step in plan.steps.items() if step.node.keeps_table]


def unreadable(job: str, failure: BaseException | None) -> JobError:
    problem = "has failed" if failure else "was stopped before it ran"
    return JobError(f"the job {job!r} {problem}, so its tables cannot be read")


def unfilled(job: str, table: str) -> JobError:
    return Unfilled(f"the job {job!r} has ended before the table {table!r} had the rows of those that it is made from")


def no_windows(table: str) -> FlowError:
    return FlowError(f"the table {table!r} has no windows: it is not made by window(...).table(...)")
