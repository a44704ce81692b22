"""Sends a table's rows to the steps that lack them, before the sources are read."""

from collections.abc import Iterable
from contextlib import aclosing
from itertools import groupby
from typing import Any, cast

from flowlet.core.batch import Batch
from flowlet.core.keys import subtask_of_group
from flowlet.core.pace import Pace
from flowlet.operators.tables.base import KeepsRows, TableOperator
from flowlet.plan.fills import PASSED, Fill, edges_behind
from flowlet.plan.planner import Edge, Step

from .channel import Channel
from .execution import Execution
from .listing import KeyPage, in_address_order, keys_in_memory, keys_on_disk
from .passage import passage
from .scheduler import Waker
from .task import Task
from .upstream import Upstream


class Filler:
    """Reads tables as a reader does a source: rows enter a channel and the fill's place moves in one step.

    A row has the value of the moment at which it is sent, and goes the way of the table's changes, so these may go
    on. It is made before the run is restored, which would pass watermarks on.
    """

    def __init__(self, execution: Execution, fills: list[Fill]) -> None:
        self._execution = execution
        self._fills = fills
        self._edges = [fill.edge(execution.plan) for fill in fills]
        self._reached = {edge.receiver for edge in edges_behind(self._edges)}
        self._waker = Waker(execution.scheduler)
        execution.fills, execution.unfilled = fills, {step.name for step in self._reached}
        for fill, edge in zip(fills, self._edges):
            for task in self._tasks([edge.sender]):
                task.inputs.kept_open = True
            for router in execution.routers[edge]:
                router.holds_watermarks = True  # Or the rows could be late.
                # A step that has rows is spared those that a table has only while it is made anew.
                router.muted |= fill.what == "stale" and not fill.place

    async def run(self) -> None:
        execution, steps = self._execution, list(self._execution.plan.steps.values())
        lookups = [step for step in steps if step in self._reached and step.node.kind == "lookup"]
        on_the_way = self._reached.union(edge.sender for edge in self._edges).difference(lookups)
        self._hold_streams(lookups, on_the_way)
        for fill, edge in zip(self._fills, self._edges):
            await self._let_pass(on_the_way.intersection(steps[: steps.index(edge.receiver)]), [edge])
            if fill.place != PASSED:
                await self._send(fill, edge)
        await self._let_pass(on_the_way, [step.inputs[1] for step in lookups])
        for edge in self._edges:
            for router, table in zip(execution.routers[edge], execution.operators[edge.sender.name]):
                router.holds_watermarks = False
                router.advance(table.outputs.watermark)
        for task in execution.tasks:
            task.inputs.kept_open, task.inputs.held = False, []
            task.wake()
        execution.unfilled = set()
        if execution.share.workers == 1:
            execution.forget_fills()
        execution.conditions.notify()

    def _hold_streams(self, lookups: list[Step], on_the_way: set[Step]) -> None:
        """Recovered records wait for the rows, unless their backpressure could stop the rows."""
        without_credit = [step for step in lookups if any(task.credit() <= 0 for task in self._tasks([step]))]
        behind = edges_behind(edge for step in (*on_the_way, *without_credit) for edge in step.outputs)
        for task in self._tasks(step for step in lookups if step.inputs[0] not in behind):
            task.inputs.held = [channel for channel in task.inputs.channels if not channel.id.side]

    async def _let_pass(self, steps: set[Step], edges: list[Edge]) -> None:
        await passage(self._execution, self._tasks(steps))
        tests = [channel.passing() for edge in edges for channel in self._channels(edge)]
        await self._execution.conditions.until(lambda: all(test() for test in tests))

    async def _send(self, fill: Fill, edge: Edge) -> None:
        execution = self._execution
        log, table = execution.environment.log.for_step(fill.step), edge.sender.name
        for router in execution.routers[edge]:
            router.muted = False
        listed = cast(list[KeepsRows], execution.operators[table if fill.what == "rows" else fill.step])
        tables = [operator.entries for operator in listed]
        if fill.what == "rows":
            log.info("%s from the rows of %r", "goes on filling" if fill.place else "is filled", table)
        else:
            log.info("gives up the rows that %r does not have", table)

        async def on_disk(place: bytes) -> KeyPage | None:
            await self._waker.turn(ready=True)
            await execution.conditions.until(lambda: not any(each.context.state.unreadable for each in listed))
            return keys_on_disk(tables, place)

        while (pieces := await keys_in_memory(execution.scheduler, tables)) is None:
            await self._waker.turn(ready=True)
        listing = in_address_order(pieces, fill.place, on_disk if any(each.on_disk for each in tables) else None)
        channels, pace = self._channels(edge), Pace(execution.environment.batch_size)
        for channel in channels:
            channel.wake_senders.append(self._waker.wake)

        async def put(found: list[tuple[bytes, Any]]) -> None:
            while found:
                await self._waker.turn(ready=all(channel.credit for channel in channels))
                if some := found[: min(channel.credit for channel in channels)]:
                    started = execution.environment.clock.stopwatch()
                    self._put(fill, edge, some)
                    # Listing them took about as long.
                    pace.record(len(some), 2 * (execution.environment.clock.stopwatch() - started))
                    del found[: len(some)]

        found = []
        async with aclosing(listing):
            async for each in listing:
                found.append(each)
                if len(found) >= pace.size:
                    await put(found)
        await put(found)
        fill.move_to(PASSED)

    def _put(self, fill: Fill, edge: Edge, found: list[tuple[bytes, Any]]) -> None:
        execution = self._execution
        tables = cast(list[TableOperator], execution.operators[edge.sender.name])
        for subtask, own in groupby(found, lambda each: subtask_of_group(each[0][0], len(tables))):
            keys, task = [key for _, key in own], execution.task_of(tables[subtask])
            times = [self._time(task)] * len(keys) if edge.sender.node.timed else None
            rows = Batch(tables[subtask].values_of(keys), times, keys)
            if fill.what == "stale":
                rows = rows.select([value is None for value in rows.values])
            if rows:
                execution.routers[edge][subtask].receive(rows)
            task.note_change()
        fill.move_to(found[-1][0])

    def _time(self, table: Task) -> int:
        """A table keeps no row's time."""
        return Upstream(table, self._execution.readers).latest_watermark(self._execution.environment.clock.now_ms())

    def _tasks(self, steps: Iterable[Step]) -> list[Task]:
        execution = self._execution
        tasks = {execution.task_of(operator) for step in steps for operator in execution.operators[step.name]}
        return [task for task in execution.tasks if task in tasks]

    def _channels(self, edge: Edge) -> list[Channel]:
        names = [
            edge.channel_id(subtask, target) for subtask in edge.sender.subtasks for target in edge.targets(subtask)
        ]
        return [self._execution.channels[name] for name in names]
