"""One run of a plan: recover, open, work, and end with a checkpoint."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from flowlet.checkpoint.coordinator import Coordinator
from flowlet.checkpoint.fills import plan_fills
from flowlet.checkpoint.manifest import at_rest, in_flight, processing_ms
from flowlet.checkpoint.recovery import recover
from flowlet.checkpoint.writer import CheckpointWriter
from flowlet.core.counters import timed
from flowlet.core.errors import CheckpointError, JobError
from flowlet.core.pace import run_paced
from flowlet.delivery.delivery import Delivery
from flowlet.observe.observer import Observer
from flowlet.plan.planner import Plan
from flowlet.runtime.catch_up import CatchUp
from flowlet.runtime.execution import Execution
from flowlet.runtime.filler import Filler
from flowlet.state.scope import Catalog
from flowlet.store.base import Displaced, RemoteFailure

from .connectors import LONGEST_CLOSE_SECONDS, Connectors, blaming, really_cancelled
from .eraser import Eraser
from .lifecycle import StopRequest
from .saver import Saver

# Even a stop that is out of time lets its last checkpoint's output be published, if that is quick.
_GRACE_SECONDS = 1.0
# The same for its upload. A worker gives a stop five seconds more than its timeout.
_UPLOAD_GRACE_SECONDS = 3.0


class Run:
    """Owns one attempt to run the plan: its execution, its connectors, and the task group in which all work is done.

    It lasts until the input ends, a stop, or the first failure. After a failure nothing more is written.
    """

    def __init__(self, plan: Plan, observer: Observer, writer: CheckpointWriter | None, stop: StopRequest) -> None:
        environment, history = observer.environment, observer.checkpoints
        self._writer, self._timeline = writer, observer.timeline
        if writer is None:
            execution = Execution(plan, environment, {name: Catalog(name, 0) for name in plan.steps}, None)
        else:
            execution = Execution(writer.plan, environment, writer.catalogs, writer.store)
        self.execution = execution
        self._filler = Filler(execution, plan_fills(writer.manifest, writer.plan, writer.changes) if writer else [])
        # It has the layout that restored records need, and ends when they are through.
        self.temporary = execution.plan is not plan
        self.delivery = Delivery(execution, writer.manifest["store_id"] if writer else "")
        self.coordinator = Coordinator(execution, self.delivery, writer, history) if writer else None
        self.saver = Saver(execution, self.coordinator, self._start, self._timeline) if self.coordinator else None
        self.eraser = Eraser(execution, self.delivery, self.coordinator, self._start)
        self.finished = False
        # Its children have been started, and have been told to end.
        self._begun = self.over = False
        # It was temporary and its records are through, so a run of the job's own plan follows.
        self.superseded = False
        # Without them it can only finish what is in flight.
        self.opens_sources = True
        # Then they open in any case, to refuse it or to fix their positions.
        self._rewinds = writer is not None and writer.fit.rewind_ms is not None
        self._announces = True
        self._admission: Callable[[], Awaitable[None]] | None = None
        self.finished_before = writer is not None and writer.manifest["finished"]
        self._history = history
        self._stop = stop
        self._log = environment.log
        self._until = execution.conditions.until
        self._failure: Exception | None = None
        self._children: TaskGroup | None = None
        self._unstarted: set[Coroutine[Any, Any, None]] = set()
        self._opening = anyio.CancelScope()
        # The latest wait for a checkpoint that ends the run, and when a stop gives up on the remote.
        self._ending, self._give_up_at = anyio.CancelScope(), math.inf
        stop.call_on_change(self._on_stop)
        self._on_stop()

    @property
    def at_work(self) -> bool:
        return self._begun and not self.over

    @property
    def migrations(self) -> dict[str, list[list[str | None]]]:
        """By step, each `migrate` that has acted on its state, at this start or an earlier one."""
        return (
            {step: done for step, done in self._writer.manifest["migrations"].items() if done} if self._writer else {}
        )

    def work_only_after(self, admission: Callable[[], Awaitable[None]]) -> None:
        """It is awaited when all is restored and open, and nothing has been stored or published."""
        self._admission = admission

    def continue_silently(self) -> None:
        """Its checkpoint was written by this very start, so nothing is resumed."""
        self._announces = False

    async def execute(self, on_started: Callable[[], None]) -> None:
        try:
            await run_paced(recover(self.execution, self.delivery, self._writer), self.execution.environment.clock)
            self._report_recovery()
            # Around the resources, since one may hold a task group, and scopes must nest.
            with anyio.CancelScope() as scope:
                async with AsyncExitStack() as resources:
                    try:
                        for resource in () if self.finished_before else self.execution.plan.graph.resources:
                            await resources.enter_async_context(resource())
                        await self._connect_and_work(on_started)
                    except Exception as error:
                        # Not raised through the resources, which could wrap or swallow it.
                        self._fail(error)
                    finally:
                        scope.shield, scope.deadline = True, anyio.current_time() + LONGEST_CLOSE_SECONDS
        except Exception as error:
            self._fail(error)  # A resource that cannot be left must not hide the failure that ended the run.
        except asyncio.CancelledError as error:
            if really_cancelled(in_jobs_task=True):
                raise
            failure = JobError("a resource awaited something that was cancelled: catch its CancelledError there")
            failure.__cause__ = error
            self._fail(failure)
        finally:
            self._halt()
            # A loop that ends cancels tasks before their first step, and anyio leaves their coroutines to warn.
            for coroutine in self._unstarted:
                coroutine.close()
        if self._failure is not None:
            raise self._failure

    async def _connect_and_work(self, on_started: Callable[[], None]) -> None:
        connectors = Connectors(self.execution, self.delivery.committers, self._stop, self._fail)
        async with AsyncExitStack() as stack:
            try:
                with self._opening:
                    sources = self.opens_sources or self._rewinds
                    await connectors.open(stack, only_to_publish=self.finished_before, sources=sources)
                    if self._admission is not None:
                        await self._admission()
            except Exception as error:
                self._fail(error)  # Before any error of a `close` that follows from it.
                return
            if not self._opening.cancelled_caught:
                await self._work(on_started)

    def _on_stop(self) -> None:
        if self._stop.overdue:
            self._opening.cancel()
            if self._writer is not None and self._writer.options.remote is not None:
                self._give_up_at = min(self._give_up_at, asyncio.get_running_loop().time() + _UPLOAD_GRACE_SECONDS)
                self._ending.deadline = self._give_up_at
        self.execution.conditions.notify()

    async def _work(self, on_started: Callable[[], None]) -> None:
        async with anyio.create_task_group() as self._children:
            try:
                self._start_children()
                self._begun = True
                on_started()
                await self._direct()
            except Exception as error:
                self._fail(error)
            finally:
                self._halt()

    def _start_children(self) -> None:
        execution = self.execution
        for committer in self.delivery.committers.values():
            self._start_timed(committer.step, 0, committer.run)
        if self.coordinator is not None:
            self._start("checkpoints", self.coordinator.run)
            self._start("checkpoints", self.coordinator.budget.run)
        if execution.store is not None:
            self._start("checkpoints", partial(execution.store.scrub, execution.environment.clock))
            self._start("checkpoints", partial(execution.store.maintain, execution.environment.clock))
        for step, acknowledger in self.delivery.acknowledgers.items():
            self._start(step, acknowledger.run)
        if self.finished_before:
            execution.scheduler.stop()
            return
        for step, child in execution.exchanges.open(execution.environment.peers, execution.environment.clock):
            self._start(step, child)
        manifest = self._writer and self._writer.manifest
        if manifest and (execution.awaits_peers or not at_rest(manifest)):
            heads = {task: task.head.context for task in execution.tasks}
            reached = {task: processing_ms(manifest, head.step, head.subtask) for task, head in heads.items()}
            if min(reached.values(), default=math.inf) < execution.environment.clock.now_ms():
                self._start("recovery", CatchUp(execution, reached).run)
        for task in execution.tasks:
            self._start(task.head.context.step, task.run)
            self._start_timed(task.head.context.step, task.head.context.subtask, task.head.run)
        if execution.unfilled:
            self._start(execution.fills[0].step, self._filler.run)
        preloading = bool(execution.unfilled) or any(reader.preload for reader in execution.readers.values())
        for reader in execution.readers.values():
            if self.temporary:
                reader.pause()
            if preloading and not reader.preload:
                reader.pause()
            self._start_timed(reader.name, 0, reader.run, busy=True)
        if self.saver is not None and not self.temporary:
            self._start("savepoints", self.saver.run)
        if preloading:
            self._start("preload", self._release_after_preload)

    def _start(self, step: str, child: Callable[[], Awaitable[None]]) -> None:
        children = self._children
        assert children is not None

        async def watched() -> None:
            self._unstarted.remove(coroutine)
            with blaming(step, self._fail), self._log.for_step(step).serving_connector():
                await child()

        self._unstarted.add(coroutine := watched())
        children.start_soon(lambda: coroutine, name=f"flowlet {self.execution.plan.graph.name}/{step}")

    def _start_timed(
        self, step: str, subtask: int, child: Callable[[], Coroutine[Any, Any, None]], *, busy: bool = False
    ) -> None:
        environment = self.execution.environment
        counters = environment.counters[step, subtask]
        self._start(step, lambda: timed(child(), counters, environment.clock, busy=busy))

    async def _release_after_preload(self) -> None:
        readers = self.execution.readers.values()
        await self._until(lambda: not self.execution.preloading)
        for reader in readers:
            if reader.preload:
                reader.pause()
        # Peers may never stop sending. It is their supervisor that waits for all to be through.
        await self._until(lambda: self.execution.settled or self.execution.share.workers > 1)
        for reader in readers:
            reader.resume()

    async def _direct(self) -> None:
        execution, stop = self.execution, self._stop
        if not self.finished_before:
            await self._until(lambda: execution.finished or stop.made or (self.temporary and execution.settled))
            stopping = stop.made
            if stopping:
                await self._empty_the_channels()
            execution.scheduler.stop()
            try:
                await self._last_checkpoint()
            except Displaced:
                if execution.finished or not stopping:
                    raise
                # A stop is the way out of this, and nothing that was confirmed depends on it.
                self._log.error("stops without a last checkpoint, because its state directory is gone")
                return
            self.superseded = self.temporary and not (stopping or execution.finished)
            if self.superseded:
                return
        published = await self._publish()
        self.finished = published and (self.finished_before or execution.finished)

    async def _last_checkpoint(self) -> None:
        """It waits out an outage of the remote, until a stop is out of time. The coordinator pauses between tries."""
        while self.coordinator is not None:
            try:
                await self._ending_checkpoint(self.coordinator)
                return
            except RemoteFailure:
                if self._stop.overdue:
                    raise

    async def _ending_checkpoint(self, coordinator: Coordinator) -> None:
        with anyio.CancelScope(deadline=self._give_up_at) as self._ending:
            await coordinator.checkpoint(unaligned=True)
        if self._ending.cancelled_caught:
            raise RemoteFailure("the stop timed out before its last checkpoint had reached the remote")

    async def _empty_the_channels(self) -> None:
        execution, stop = self.execution, self._stop
        for reader in execution.readers.values():
            reader.stop(stop.drain)

        def empty() -> bool:
            return execution.settled and all(reader.exited for reader in execution.readers.values())

        with nullcontext() if stop.drain else execution.resting():
            await self._until(lambda: stop.overdue or empty())
        if not execution.settled:
            fate = "the checkpoint keeps them" if self.coordinator else "without checkpoints they are lost"
            self._log.warning("the stop timed out with records in flight: %s", fate)
            self._timeline.note_timeout(f"Records were still in flight: {fate}")

    async def _publish(self) -> bool:
        delivery = self.delivery
        with anyio.move_on_after(_GRACE_SECONDS):
            await self._until(lambda: delivery.done)
        await self._until(lambda: self._stop.overdue or delivery.done)
        if self.coordinator is not None and delivery.changed:
            with suppress(CheckpointError):  # It only confirms, and the next start can do that again.
                await self._ending_checkpoint(self.coordinator)
        unpublished = [step for step, committer in delivery.committers.items() if not committer.done]
        for step in unpublished:
            fate = "the next start will publish it" if self.coordinator else "without checkpoints it is lost"
            self._log.for_step(step).warning("the stop timed out with output unpublished: %s", fate)
            self._timeline.note_timeout(f"The output of {step!r} was not yet published: {fate}")
        return not unpublished

    def _report_recovery(self) -> None:
        if self._writer is None or not self._writer.manifest["checkpoint"] or not self._announces:
            return
        manifest = self._writer.manifest
        records = sum(batch["records"] for batch in in_flight(manifest))
        self._history.note_resumed(manifest["checkpoint"], records)
        if self.finished_before:
            self._log.info(
                "has already finished, and reads nothing more. To start over, remove its output and its state, "
                "also from a remote. rewind_to (--rewind-to) reads the input again, and adds to the output"
            )
        else:
            self._log.info("resumed from checkpoint %d with %d records in flight", manifest["checkpoint"], records)

    def _fail(self, error: Exception) -> None:
        if self._failure is None:
            self._failure = error
        else:
            self._log.debug("a further error", exc_info=error)
        self._halt()

    def _halt(self) -> None:
        """At once, since cancellation takes a round of the loop to arrive."""
        self.over = True
        self.execution.scheduler.stop()
        self.execution.exchanges.close()
        if self.coordinator is not None:
            self.coordinator.halt()
        self.execution.conditions.notify()
        if self._children is not None:
            self._children.cancel_scope.cancel()
