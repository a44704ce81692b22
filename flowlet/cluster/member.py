"""A job that is one of several workers: today's engine, and what its cluster can ask of it besides."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Literal, NamedTuple

from flowlet.core.errors import CheckpointError, StateError
from flowlet.core.peer import Unreachable
from flowlet.core.status import JobStatus
from flowlet.job.directory import NoState
from flowlet.job.options import JobSettings
from flowlet.job.run import Run
from flowlet.job.supervisor import Supervisor
from flowlet.observe.dispatch import WorkerObserver
from flowlet.operators.assign_time import Quiet
from flowlet.plan.graph import Graph
from flowlet.runtime.exchanges import Tally
from flowlet.runtime.reader import Reader
from flowlet.store.base import Store

from .alignment import Leads, Standing, drifting_stamps, standing_of

Reading = Literal["recovering", "preload", "all", "paused", "stopped", "drained"]
Opening = AbstractAsyncContextManager[Store | None]


class Orders(NamedTuple):
    """All that the workers are to do now. They can be given again, and of two the one with the higher number holds."""

    number: int = 0
    reading: Reading = "preload"
    # All have come to the end of their input.
    finish: bool = False


class Prepared(NamedTuple):
    """What a worker knows once it has restored its state and opened its connectors."""

    migrations: dict[str, list[list[str | None]]]
    follows_clock: bool
    # Of each source that it reads.
    ended: dict[str, bool]
    # The steps that wait for a table's rows.
    unfilled: set[str]
    finished_before: bool


class Rest(NamedTuple):
    """How a worker stood at an instant when nothing was on its way in it, and all was durable."""

    tally: Tally
    # Each source's unfinished ones.
    splits: dict[str, set[str]]
    preloading: bool


class Member(Supervisor):
    """Holds each of its runs to the latest orders. `around` wraps the opening of its store.

    If it `continues`, its first checkpoint comes from an earlier layout of this same start.
    """

    observer: WorkerObserver
    observer_type = WorkerObserver

    def __init__(
        self,
        graph: Graph,
        settings: JobSettings,
        around: Callable[[Opening], Opening],
        continues: bool = False,
        opens_sources: bool = True,
    ) -> None:
        super().__init__(graph, settings, ())
        self._continues = continues
        self._opens_sources = opens_sources
        self._around = around
        self._orders = Orders(-1)  # Below any that are given.
        self.prepared: asyncio.Future[Prepared] = asyncio.get_running_loop().create_future()
        self._ahead: set[str] = set()
        self._quiet: Mapping[str, Quiet] = {}
        self._leads = Leads()
        self._steered: Run | None = None
        self._held: set[Reader] = set()

    @asynccontextmanager
    async def opening(self) -> AsyncIterator[Store | None]:
        try:
            async with self._around(super().opening()) as store:
                yield store
        except NoState:
            options = self.require_checkpoints()
            raise StateError(
                f"{options.remote or options.directory} has no store, but the job's own store names it as a worker's. "
                "Was it deleted, or was only a part of the job restored? Restore all of it, or start from a savepoint"
            ) from None

    def storing_timeline(self, outcome: Callable[[], JobStatus]) -> AbstractContextManager[None]:
        """Its supervisor stores that of the whole job."""
        return nullcontext()

    def log_failure(self, failure: Exception) -> None:
        """Its supervisor hears of it from `wait`, and logs it."""

    def on_new_run(self, run: Run) -> None:
        if self._continues and self._steered is None:
            run.continue_silently()
        self._steered, self._held, run.opens_sources = run, set(), self._opens_sources
        run.work_only_after(partial(self._await_orders, run))
        self._steer()

    def follow(self, orders: Orders) -> None:
        self._orders = max(self._orders, orders)
        self._steer()
        self.changes.notify()

    def align(self, others: Standing) -> Standing | None:
        if self.run is None or not self.run.at_work:
            return None
        own = standing_of(self.run.execution)
        read = {name: self.environment.counters[name, 0].records_in for name in own.fronts}
        too_long = self._leads.too_long
        self._ahead = {name for name in read if too_long(name, own.fronts[name], read[name], others.fronts.get(name))}
        self._quiet = others.quiet
        self._steer()
        return own

    async def preloaded(self) -> None:
        """Also waits out a run in a stored layout, which could not come to rest while its peers went on sending."""
        await self._in_a_run(lambda run: not run.temporary and not run.execution.preloading)

    async def reach_the_end(self) -> None:
        """Its checkpoint has then taken all that its peers will ever send, and holds nothing more for them.

        A peer that has finished acknowledges nothing, so a packet that a restart brought back would stay for ever.
        """
        while True:
            run = await self._in_a_run(lambda run: run.execution.ended)
            exchanges = run.execution.exchanges
            delivered = exchanges.delivered or self.status is JobStatus.FINISHED
            if await self._checkpoint(run):
                if delivered:
                    return
                await run.execution.conditions.until(lambda: run.over or exchanges.delivered)  # noqa: B023

    async def settle(self, published: bool) -> Rest:
        """Waits until nothing is on its way here, and its peers have all it has sent."""

        def resting(run: Run) -> bool:
            readers = run.execution.readers.values() if self._orders.reading == "stopped" else ()
            return not run.temporary and run.execution.settled and all(reader.exited for reader in readers)

        def changed(run: Run) -> bool:
            return not resting(run) or (run.coordinator is not None and run.coordinator.needed)

        def done(run: Run) -> bool:
            return run.execution.exchanges.delivered and (run.delivery.done or not published)

        def decided(run: Run) -> bool:
            """A checkpoint that is under way may be another caller's: it is no change, and is not yet durable."""
            return self.observer.checkpoints.attempt is None and (changed(run) or done(run))

        while True:
            if await self._checkpoint(run := await self._in_a_run(resting)):
                await run.execution.conditions.until(lambda: run.over or decided(run))
                if self.status is JobStatus.FINISHED or not (run.over or changed(run)):
                    splits = {name: reader.progress.unfinished for name, reader in run.execution.readers.items()}
                    preloading = run.execution.preloading and self.status is not JobStatus.FINISHED
                    return Rest(run.execution.exchanges.tally(), splits, preloading)

    async def _await_orders(self, run: Run) -> None:
        if not self.prepared.done():
            follows_clock = any(task.head.follows_clock() for task in run.execution.tasks)
            ended = {name: reader.ended for name, reader in run.execution.readers.items()}
            unfilled = run.execution.unfilled
            self.prepared.set_result(Prepared(run.migrations, follows_clock, ended, unfilled, run.finished_before))
        await self.changes.until(lambda: self._orders.number >= 0)

    async def _in_a_run(self, condition: Callable[[Run], bool]) -> Run:
        """Waits until it holds for a run that is at work. Everything holds for one that has finished."""
        while True:
            await self.changes.until(lambda: self.ended or (self.run is not None and self.run.at_work))
            if (run := self.run) is not None and self.status is JobStatus.FINISHED:
                return run
            if run is None or self.ended:
                raise Unreachable(f"the worker has {self.status}")  # Its supervisor hears why from `wait`.
            await run.execution.conditions.until(lambda: run.over or condition(run))
            if not run.over:
                return run

    async def _checkpoint(self, run: Run) -> bool:
        if run.coordinator is None or self.status is JobStatus.FINISHED:
            return True
        with suppress(CheckpointError):  # The coordinator reports it, and pauses before the next attempt.
            await run.coordinator.checkpoint(unaligned=True)
            return True
        # One that has timed out goes on, and counts if it succeeds. The next would be no quicker.
        history = self.observer.checkpoints
        attempt, last = history.attempt, history.last
        await run.execution.conditions.until(lambda: attempt is None or history.attempt is not attempt)
        return history.last is not last

    def _steer(self) -> None:
        if self._steered is None:
            return
        execution, reading = self._steered.execution, self._orders.reading
        for name, reader in execution.readers.items():
            may_read = (reading == "all" and name not in self._ahead) or (reading == "preload" and reader.preload)
            if may_read and reader in self._held:
                self._held.remove(reader)
                reader.resume()
            elif not may_read and reader not in self._held:
                self._held.add(reader)
                reader.pause()
            if reading in ("stopped", "drained"):
                reader.stop(drain=reading == "drained")
        for name, stamp in drifting_stamps(execution):
            stamp.hear_of(self._quiet.get(name, Quiet()))
        execution.come_to_rest(reading in ("recovering", "paused", "stopped"), recovering=reading == "recovering")
        if reading == "all" and not execution.unfilled:
            execution.forget_fills()
        if self._orders.finish:
            execution.allow_finishing()
