"""A flow that runs, on the caller's event loop."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import anyio

from flowlet.checkpoint.history import CheckpointInfo, History
from flowlet.checkpoint.migration import migrate
from flowlet.checkpoint.options import Checkpoints, require_path
from flowlet.checkpoint.writer import CheckpointWriter
from flowlet.core.conditions import Conditions
from flowlet.core.connector import learn_settings
from flowlet.core.errors import CheckpointError, FlowletError, JobError, StepError
from flowlet.core.finding import Finding
from flowlet.core.log import Log
from flowlet.core.options import require_count
from flowlet.core.status import JobStatus
from flowlet.core.threads import run_blocking
from flowlet.core.times import Duration, to_seconds
from flowlet.plan.graph import Described
from flowlet.plan.planner import make_plan
from flowlet.runtime.execution import Environment
from flowlet.store.base import Store

from .directory import open_store, save_directory
from .lifecycle import Lifecycle
from .live_tables import LiveTables
from .options import check_recovery_options
from .restart import Restart, Restarts
from .run import Run
from .stop import StopRequest
from .views import NamedTable, TableView

if TYPE_CHECKING:
    from flowlet.observe.metrics import JobMetrics
    from flowlet.observe.reporter import Reporter

K = TypeVar("K")
V = TypeVar("V")


class Job:
    """Runs a flow inside `async with`. Building it checks the flow, and touches no event loop and no file.

    `batch_size` is the most records that move together, and `capacity` is a channel's credit in records.
    `from_savepoint` fills an empty state directory. `drop_state` names steps whose stored state is given up, once.
    `reporters`, from `flowlet.metrics`, send its metrics while it runs.
    """

    def __init__(
        self,
        flow: Described,
        *,
        checkpoints: Checkpoints | None = None,
        restart: Restart | None = None,
        from_savepoint: str | Path | None = None,
        drop_state: Collection[str] = (),
        batch_size: int = 1024,
        capacity: int = 8192,
        chaining: bool = True,
        reporters: "Sequence[Reporter]" = (),
    ) -> None:
        # Not at the top: a program that only describes a flow need not wait for them.
        from flowlet.observe.observer import Observer
        from flowlet.observe.reporting import Reporting

        check_recovery_options(checkpoints, restart, from_savepoint, drop_state)
        self.name = flow._graph.name
        self._plan = make_plan(flow._graph, chaining=chaining)
        for node in self._plan.graph.nodes:
            if node.connector is not None:
                learn_settings(self, node.connector)
        self._checkpoints = checkpoints
        self._restart = restart
        self._from_savepoint = None if from_savepoint is None else require_path(from_savepoint, "from_savepoint")
        self._drop_state = tuple(drop_state)
        self._log = Log(self.name)
        self._environment = Environment(
            self._log, require_count(batch_size, "batch_size"), require_count(capacity, "capacity")
        )
        instruments = flow._graph.instruments
        self._observer: Observer = Observer(
            self._plan, self._environment, checkpoints, lambda: self.status, instruments
        )
        self._reporting = Reporting(reporters, self._observer)
        self._lifecycle = Lifecycle(self._plan, self._log, self._observer)
        self._stop = StopRequest()
        self._failure: BaseException | None = None
        self._failure_seen = False
        self._run: Run | None = None
        self._tables = LiveTables(self._plan)
        # Notified when a run is replaced, and when the job ends.
        self._changes = Conditions()
        self._task: asyncio.Task[None] | None = None
        self._scope: anyio.CancelScope | None = None

    @property
    def status(self) -> JobStatus:
        """What it is doing now."""
        return JobStatus.UNHEALTHY if self._status is JobStatus.RUNNING and self.problems else self._status

    @property
    def problems(self) -> dict[str, str]:
        """Why the job is unhealthy, by step. Failing checkpoints are under "checkpoints"."""
        connectors = {name: step.node.connector for name, step in self._plan.steps.items()}
        problems = {name: connector.problem for name, connector in connectors.items() if connector is not None}
        problems.setdefault("checkpoints", self._history.problem)
        return {name: problem for name, problem in problems.items() if problem is not None}

    def metrics(self) -> "JobMetrics":
        """Its figures now. From another thread, those of the last second."""
        return self._observer.metrics()

    def diagnose(self) -> list[Finding]:
        """What is wrong with it, worst first. A healthy job has no findings."""
        from flowlet.observe.diagnosis import diagnose

        return diagnose(self._observer)

    @overload
    def table(self, table: NamedTable[K, V]) -> TableView[K, V]: ...
    @overload
    def table(self, table: str) -> TableView[Any, Any]: ...
    def table(self, table: NamedTable[Any, Any] | str) -> TableView[Any, Any]:
        """A view of the live values of a Table, or of the one with this name. It can be made before the job starts."""
        return TableView(self._tables, table)

    async def checkpoint(self) -> CheckpointInfo:
        """Takes a checkpoint now. Raises CheckpointError if it fails, and the job goes on."""
        self._require_checkpoints()
        while self._active and (run := self._run) is not None and run.coordinator is not None:
            try:
                return await run.coordinator.checkpoint()
            except CheckpointError:
                if not run.coordinator.halted:
                    raise
            await self._changes.until(lambda: self._run is not run or not self._active)
        if self._status is JobStatus.FINISHED and self._history.last is not None:
            return self._history.last  # A short input can end before its caller gets here.
        raise JobError(
            f"the job {self.name!r} cannot take a checkpoint: its status is {self._status}"
        ) from self._failure

    async def savepoint(self, path: str | Path) -> None:
        """Writes a folder from which a job can start anywhere. Reading pauses until the channels are empty.

        A job that is not running saves the last checkpoint in its directory.
        """
        directory = require_path(self._require_checkpoints().directory, "Checkpoints")
        target = require_path(path, "savepoint")
        while self._active:
            run = self._run
            if run is not None and run.saver is not None and await run.saver.save(target):
                return
            await self._changes.until(lambda: self._run is not run or not self._active)  # noqa: B023 (awaited at once)
        if self._status is JobStatus.STARTING:
            raise JobError(f"the job {self.name!r} cannot take a savepoint while it is starting")
        await run_blocking(save_directory, directory, target)

    async def stop(self, drain: bool = False, timeout: Duration = 10) -> None:
        """Stops reading, empties the channels, checkpoints and commits. Open windows stay open for the next start.

        Past `timeout` it checkpoints what is still in flight. `drain` also fires all windows and finishes the
        job. Raises the job's failure, if it fails while it stops.
        """
        seconds = to_seconds(timeout, "stop's timeout")
        if self._task is None or self._task.done():
            return
        if self._status in (JobStatus.STARTING, JobStatus.RESTARTING):
            self._abort()
        self._lifecycle.move_to(JobStatus.STOPPING)
        self._stop.make(drain, seconds)
        await self.wait()

    async def wait(self) -> None:
        """Waits until the job has finished or stopped, and raises its failure."""
        if self._task is None:
            raise JobError(f"the job {self.name!r} has not been started: use `async with job`")
        await asyncio.wait([self._task])
        if self._failure is not None:
            self._failure_seen = True
            raise self._failure

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For `FastAPI(lifespan=job.lifespan)`."""
        async with self:
            yield

    async def __aenter__(self) -> Self:
        if self._task is not None and not self._task.done():
            raise JobError(f"the job {self.name!r} is already running")
        self._failure, self._failure_seen = None, False
        self._stop, self._run = StopRequest(), None
        self._tables.open()
        try:
            self._lifecycle.begin()
        except StepError as refusal:
            self._end(JobStatus.FAILED, refusal)
            raise
        self._scope = anyio.CancelScope()
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # A task of its own, so that a failure never cancels the program around the job.
        self._task = asyncio.create_task(self._supervise(self._scope, started), name=f"flowlet {self.name}")
        self._task.add_done_callback(self._end_if_cancelled)
        try:
            await asyncio.wait([started, self._task], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            await self._abort_and_join()
            raise
        if not started.done():
            await self.wait()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        seen = self._failure_seen
        try:
            with suppress(Exception):  # It is the job's failure, which follows.
                await self.stop()
        except BaseException:
            await self._abort_and_join()
            raise
        if self._failure is not None and error is None and not seen:
            raise self._failure

    @property
    def _status(self) -> JobStatus:
        return self._lifecycle.status

    @property
    def _history(self) -> History:
        return self._observer.history

    @property
    def _active(self) -> bool:
        return self._status in (JobStatus.RUNNING, JobStatus.RESTARTING, JobStatus.STOPPING)

    def _require_checkpoints(self) -> Checkpoints:
        if self._checkpoints is None:
            raise JobError(f"the job {self.name!r} has no checkpoints: give it checkpoints=Checkpoints(directory)")
        return self._checkpoints

    def _abort(self) -> None:
        """Ends the job as a crash would, but releases everything."""
        if self._scope is not None:
            self._scope.cancel()

    async def _abort_and_join(self) -> None:
        self._abort()
        if self._task is not None and not self._task.done():
            self._lifecycle.move_to(JobStatus.STOPPING)
        with anyio.CancelScope(shield=True):
            while self._task is not None and not self._task.done():
                with suppress(asyncio.CancelledError):  # The caller is being cancelled, and raises it next.
                    await asyncio.wait([self._task])

    async def _supervise(self, scope: anyio.CancelScope, started: asyncio.Future[None]) -> None:
        outcome, failure = JobStatus.STOPPED, None
        try:
            with scope:
                async with self._reporting.running(lambda: outcome), AsyncExitStack() as stack:
                    store, restarts = None, Restarts(self._restart)
                    stack.enter_context(restarts.until_the_loop_ends())
                    if self._checkpoints is not None:
                        holding = open_store(self._checkpoints, self.name, self._from_savepoint, self._log)
                        store = await stack.enter_async_context(holding)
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
        if task is self._task and task.cancelled() and self._failure is None:
            self._end(JobStatus.FAILED, self._cancellation())

    def _cancellation(self) -> FlowletError:
        return JobError(f"the task of the job {self.name!r} was cancelled")

    def _end(self, outcome: JobStatus, failure: BaseException | None) -> None:
        self._failure = failure
        self._stop.close()
        self._lifecycle.end(outcome, failure)
        self._tables.close(failure)
        self._changes.notify()

    async def _run_to_the_end(self, store: Store | None, restarts: Restarts, started: asyncio.Future[None]) -> Run:
        """Makes one run after another: with the stored layout, with the flow's own, and after each failure."""

        def on_started() -> None:
            self._tables.attach(run.execution)
            if not started.done():
                started.set_result(None)
            if self._status in (JobStatus.STARTING, JobStatus.RESTARTING):
                self._lifecycle.move_to(JobStatus.RUNNING)

        clock = self._environment.clock
        while True:
            run = self._run = await self._prepare_run(store)
            self._observer.execution = run.execution
            self._changes.notify()
            began = clock.stopwatch()
            try:
                try:
                    await run.execute(on_started)
                finally:
                    self._tables.detach()
                if not run.superseded:
                    return run
            except Exception as error:
                running = started.done() and not self._stop.made
                pause = restarts.pause_after(error, clock.stopwatch() - began) if running else None
                if pause is None:
                    raise
                self._log.error("restarts in %g s, because %s", pause, error, exc_info=error)
                self._lifecycle.move_to(JobStatus.RESTARTING, error)
                self._history.restarts += 1
                await clock.sleep(pause)

    async def _prepare_run(self, store: Store | None) -> Run:
        storage = None
        if store is not None and self._checkpoints is not None:
            storage = CheckpointWriter(store, self._plan, self._drop_state), self._checkpoints
            await migrate(storage[0], self._environment.clock, self._log)
        return Run(self._plan, self._environment, storage, self._history, self._stop)


def _as_flowlet_error(error: Exception) -> FlowletError:
    if isinstance(error, FlowletError):
        return error
    wrapped = JobError(f"the job failed: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
