"""Starts, restarts and stops a job."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from itertools import count
from pathlib import Path

import anyio

from flowlet.checkpoint.budget import retry_pause
from flowlet.checkpoint.history import CheckpointInfo
from flowlet.checkpoint.migration import migrate
from flowlet.checkpoint.options import Checkpoints, require_path, require_place
from flowlet.checkpoint.savepoints import report_savepoint
from flowlet.checkpoint.writer import CheckpointWriter
from flowlet.core.conditions import Conditions
from flowlet.core.connector import learn_settings
from flowlet.core.errors import CheckpointError, FlowletError, JobError, StateError, StepError
from flowlet.core.log import Log
from flowlet.core.status import Finding, JobStatus
from flowlet.core.times import Duration, to_seconds
from flowlet.observe.metrics import JobMetrics
from flowlet.observe.observer import JobHistory, Observer
from flowlet.observe.reporter import Reporter
from flowlet.observe.reporting import Reporting
from flowlet.plan.graph import Graph
from flowlet.plan.planner import make_plan
from flowlet.runtime.execution import Environment
from flowlet.store.base import RemoteFailure, Store

from . import savepoints
from .directory import open_store
from .lifecycle import Lifecycle, StopRequest
from .live_tables import LiveTables
from .options import JobSettings
from .restart import Restarts
from .run import Run


class Supervisor:
    """Owns a job's life: its status, its store, its task, and one run after another. It is the job's JobControl.

    At most one run is at work. A failure never cancels the program around the job, and is raised by `wait`.
    """

    def __init__(self, graph: Graph, settings: JobSettings, reporters: Sequence[Reporter]) -> None:
        self.name = graph.name
        self.settings = settings
        self.plan = make_plan(graph, chaining=settings.chaining)
        for node in graph.nodes:
            if node.connector is not None:
                learn_settings(self, node.connector)
        self._log = Log(self.name)
        self.environment = Environment(self._log, settings.batch_size, settings.capacity, settings.capacity_bytes)
        self.observer: Observer = Observer(self.plan, self.environment, settings.checkpoints, lambda: self.status)
        self._reporting = Reporting(reporters, self.observer)
        self._lifecycle = Lifecycle(self.plan, self._log, self.observer)
        self._stop = StopRequest()
        self._failure: BaseException | None = None
        self._failure_seen = False
        self.run: Run | None = None
        self._store_id: str | None = None
        self.tables = LiveTables(self.plan)
        # Notified when a run is replaced, and when the job ends.
        self._changes = Conditions()
        self.task: asyncio.Task[None] | None = None
        self._scope: anyio.CancelScope | None = None

    @property
    def status(self) -> JobStatus:
        return JobStatus.UNHEALTHY if self._status is JobStatus.RUNNING and self.problems else self._status

    @property
    def problems(self) -> dict[str, str]:
        connectors = {name: step.node.connector for name, step in self.plan.steps.items()}
        problems = {name: connector.problem for name, connector in connectors.items() if connector is not None}
        problems.setdefault("checkpoints", self.observer.checkpoints.problem)
        return {name: problem for name, problem in problems.items() if problem is not None}

    def metrics(self, *, channels: bool = True) -> JobMetrics:
        return self.observer.metrics(channels=channels)

    def history(self) -> JobHistory:
        return self.observer.history()

    def diagnose(self) -> list[Finding]:
        from flowlet.observe.diagnosis import diagnose

        return diagnose(self.observer)

    async def checkpoint(self) -> CheckpointInfo:
        self._require_checkpoints()
        while self._active and (run := self.run) is not None and run.coordinator is not None:
            try:
                return await run.coordinator.checkpoint()
            except CheckpointError:
                if not run.coordinator.halted:
                    raise
            await self._changes.until(lambda: self.run is not run or not self._active)
        if self._status is JobStatus.FINISHED and self.observer.checkpoints.last is not None:
            return self.observer.checkpoints.last  # A short input can end before its caller gets here.
        raise JobError(
            f"the job {self.name!r} cannot take a checkpoint: its status is {self._status}"
        ) from self._failure

    async def savepoint(self, path: str | Path) -> None:
        directory = require_path(self._require_checkpoints().directory, "Checkpoints")
        place = require_place(path, "savepoint")
        report_savepoint(self._log, place, await savepoints.save(place, self._write_savepoint, directory, self._log))

    async def _write_savepoint(self, path: Path) -> set[str]:
        while self._active:
            run = self.run
            if run is not None and run.saver is not None and (uncompacted := await run.saver.save(path)) is not None:
                return uncompacted
            await self._changes.until(lambda: self.run is not run or not self._active)  # noqa: B023 (awaited at once)
        if self._status is JobStatus.STARTING:
            raise JobError(f"the job {self.name!r} cannot take a savepoint while it is starting")
        return await savepoints.save_last_checkpoint(self._require_checkpoints(), self._store_id, path, self._log)

    async def stop(self, drain: bool = False, timeout: Duration = 10) -> None:
        seconds = to_seconds(timeout, "stop's timeout")
        if self.task is None or self.task.done():
            return
        if self._status in (JobStatus.STARTING, JobStatus.RESTARTING):
            self.abort()
        self._lifecycle.move_to(JobStatus.STOPPING)
        self._stop.make(drain, seconds)
        await self.wait()

    async def wait(self) -> None:
        if self.task is None:
            raise JobError(f"the job {self.name!r} has not been started: use `async with job`")
        await asyncio.wait([self.task])
        if self._failure is not None:
            self._failure_seen = True
            raise self._failure

    async def start(self) -> None:
        if self.task is not None and not self.task.done():
            raise JobError(f"the job {self.name!r} is already running")
        self._failure, self._failure_seen = None, False
        self._stop, self.run = StopRequest(), None
        self.tables.open()
        try:
            self._lifecycle.begin()
        except StepError as refusal:
            self._end(JobStatus.FAILED, refusal)
            raise
        self._scope = anyio.CancelScope()
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # A task of its own, so that a failure never cancels the program around the job.
        self.task = asyncio.create_task(self._supervise(self._scope, started), name=f"flowlet {self.name}")
        self.task.add_done_callback(self._end_if_cancelled)
        try:
            await asyncio.wait([started, self.task], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            await self.abort_and_join()
            raise
        if not started.done():
            await self.wait()

    async def leave(self, stop: Callable[[], Awaitable[None]], *, raising: bool) -> None:
        """Ends an `async with`. If `raising`, it raises a failure that nobody had been told of."""
        seen = self._failure_seen
        try:
            with suppress(Exception):  # It is the job's failure, which follows.
                await stop()
        except BaseException:
            await self.abort_and_join()
            raise
        if self._failure is not None and raising and not seen:
            raise self._failure

    @property
    def _status(self) -> JobStatus:
        return self._lifecycle.status

    @property
    def _active(self) -> bool:
        return self._status in (JobStatus.RUNNING, JobStatus.RESTARTING, JobStatus.STOPPING)

    def _require_checkpoints(self) -> Checkpoints:
        if self.settings.checkpoints is None:
            raise JobError(f"the job {self.name!r} has no checkpoints: give it checkpoints=Checkpoints(directory)")
        return self.settings.checkpoints

    def abort(self) -> None:
        """Ends the job as a crash would, but releases everything."""
        if self._scope is not None:
            self._scope.cancel()

    async def abort_and_join(self) -> None:
        self.abort()
        if self.task is not None and not self.task.done():
            self._lifecycle.move_to(JobStatus.STOPPING)
        with anyio.CancelScope(shield=True):
            while self.task is not None and not self.task.done():
                with suppress(asyncio.CancelledError):  # The caller is being cancelled, and raises it next.
                    await asyncio.wait([self.task])

    async def _supervise(self, scope: anyio.CancelScope, started: asyncio.Future[None]) -> None:
        outcome, failure = JobStatus.STOPPED, None
        try:
            with scope:
                async with self._reporting.running(lambda: outcome), AsyncExitStack() as stack:
                    store, restarts = None, Restarts(self.settings.restart)
                    stack.enter_context(restarts.until_the_loop_ends())
                    if self.settings.checkpoints is not None:
                        opening = open_store(self.name, self.settings, self.observer.remote, self._log)
                        store = await stack.enter_async_context(opening)
                    if (await self._run_to_the_end(store, restarts, started)).finished:
                        outcome = JobStatus.FINISHED
        except asyncio.CancelledError:
            outcome, failure = JobStatus.FAILED, self._cancellation()
            raise
        except Exception as error:
            outcome, failure = JobStatus.FAILED, _as_flowlet_error(error)
            if started.done():
                self._log.error("%s", failure, exc_info=failure)
        finally:
            self._end(outcome, failure)

    def _end_if_cancelled(self, task: asyncio.Task[None]) -> None:
        """A task that is cancelled before its first step runs none of its code."""
        if task is self.task and task.cancelled() and self._failure is None:
            self._end(JobStatus.FAILED, self._cancellation())

    def _cancellation(self) -> FlowletError:
        return JobError(f"the task of the job {self.name!r} was cancelled")

    def _end(self, outcome: JobStatus, failure: BaseException | None) -> None:
        self._failure = failure
        self._stop.close()
        self._lifecycle.end(outcome, failure)
        self.tables.close(failure)
        self._changes.notify()

    async def _run_to_the_end(self, store: Store | None, restarts: Restarts, started: asyncio.Future[None]) -> Run:
        """Makes one run after another: with the stored layout, with the flow's own, and after each failure."""

        def on_started() -> None:
            self.tables.attach(run.execution)
            if not started.done():
                started.set_result(None)
            if self._status in (JobStatus.STARTING, JobStatus.RESTARTING):
                self._lifecycle.move_to(JobStatus.RUNNING)

        clock = self.environment.clock
        while True:
            run = self.run = await self._prepare_run(store)
            self.observer.follow(run.execution)
            self._changes.notify()
            began = clock.stopwatch()
            try:
                try:
                    await run.execute(on_started)
                finally:
                    self.tables.detach()
                if not run.superseded:
                    return run
            except Exception as error:
                if store is not None and not isinstance(error, StateError | RemoteFailure):
                    await store.require_owner()  # A sink may be the first to meet the newer copy.
                running = started.done() and not self._stop.made
                pause = restarts.pause_after(error, clock.stopwatch() - began) if running else None
                if pause is None:
                    raise
                self._log.error("restarts in %g s, because %s", pause, error, exc_info=error)
                self._lifecycle.move_to(JobStatus.RESTARTING, error)
                self.observer.note_restart()
                await clock.sleep(pause)
                if store is not None:
                    await self._upload_before_restart(store)

    async def _upload_before_restart(self, store: Store) -> None:
        """A run publishes and confirms at once what it recovers, and the failed one may not have uploaded that."""
        for failures in count(1):
            try:
                await store.upload()
                await store.require_owner()
                self.observer.checkpoints.note_problem(None)
                return
            except RemoteFailure as error:
                if self.observer.checkpoints.note_problem(str(error)):
                    self._log.error("waits for its remote: %s", error)
                await self.environment.clock.sleep(retry_pause(failures))

    async def _prepare_run(self, store: Store | None) -> Run:
        writer = None
        if store is not None:
            writer = CheckpointWriter(store, self._require_checkpoints(), self.plan, self.settings.drop_state)
            self._store_id = writer.manifest["store_id"]
            await migrate(writer, self.environment.clock, self._log)
        return Run(self.plan, self.environment, writer, self.observer.checkpoints, self._stop)


def _as_flowlet_error(error: Exception) -> FlowletError:
    if isinstance(error, FlowletError):
        return error
    wrapped = JobError(f"the job failed: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
