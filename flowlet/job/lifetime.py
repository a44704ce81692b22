"""Starts and stops a job, whatever does its work."""

import asyncio
import decimal
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext, suppress
from contextvars import Context
from pathlib import Path
from typing import Any

import anyio

from flowlet.checkpoint.history import CheckpointInfo
from flowlet.checkpoint.options import Checkpoints, directory_of, require_place
from flowlet.checkpoint.savepoints import report_savepoint
from flowlet.core.conditions import Conditions
from flowlet.core.connector import Connector, learn_settings
from flowlet.core.errors import FlowletError, JobError, StepError
from flowlet.core.log import Log
from flowlet.core.status import ENDED, Finding, JobStatus
from flowlet.core.times import Duration, to_seconds
from flowlet.observe.metrics import JobMetrics
from flowlet.observe.observer import JobHistory, Observer
from flowlet.observe.process import ProcessFacts, process_facts
from flowlet.observe.reporter import Reporter
from flowlet.observe.reporting import Reporting
from flowlet.plan.erasure import Stages, erasable_key, stages_of_erasure
from flowlet.plan.planner import Plan
from flowlet.runtime.environment import Environment
from flowlet.store.base import Store
from flowlet.store.lmdb_file import FILE_NAME

from . import savepoints
from .directory import open_store
from .lifecycle import Lifecycle, StopRequest
from .options import JobSettings
from .restart import Restarts
from .views import NamedTable, TableView


class Lifetime(ABC):
    """Owns a job's status, its store and its task. It is the job's JobControl, and a subclass does the work.

    A failure never cancels the program around the job, and is raised by `wait`.
    """

    observer_type = Observer

    def __init__(
        self, plan: Plan, settings: JobSettings, reporters: Sequence[Reporter], connectors: Mapping[str, Connector]
    ) -> None:
        """`connectors` follow its status."""
        self.name = plan.graph.name
        self.settings = settings
        self.plan = plan
        for node in plan.graph.nodes:
            if node.connector is not None:
                learn_settings(self, node.connector)
        self.log = Log(self.name)
        self.environment = Environment(self.log, settings.batch_size, settings.capacity, settings.capacity_bytes)
        self.observer: Observer = self.observer_type(plan, self.environment, settings.checkpoints, lambda: self.status)
        self.stop_request = StopRequest()
        # Notified when a run is replaced or comes to work, and when the job ends.
        self.changes = Conditions()
        self.task: asyncio.Task[None] | None = None
        self.saving = anyio.Lock()  # A process can open a store only once.
        self.store_id: str | None = None
        self._reporting = Reporting(reporters, self.observer)
        self._lifecycle = Lifecycle(connectors, self.log, self.observer)
        self._failure: BaseException | None = None
        self._failure_seen = False
        self._scope: anyio.CancelScope | None = None

    @abstractmethod
    async def work(self, store: Store | None, restarts: Restarts, on_started: Callable[[], None]) -> bool:
        """Until the input ends, a stop or a failure. Says whether the job has finished."""

    @property
    @abstractmethod
    def problems(self) -> dict[str, str]: ...

    @property
    @abstractmethod
    def finished_before(self) -> bool:
        """Whether its latest start found a job that had finished, and so has nothing to read."""

    @abstractmethod
    async def checkpoint(self) -> CheckpointInfo: ...

    @abstractmethod
    async def write_savepoint(self, path: Path) -> set[str]:
        """Returns the steps that could not be compacted."""

    async def erase_in_stages(self, key: Any, stages: Stages) -> set[str] | None:
        """Returns the steps that had the key, or None if the job is not at work to the end of it."""
        raise NotImplementedError

    @abstractmethod
    def view(self, table: NamedTable[Any, Any] | str) -> TableView[Any, Any]: ...

    def opening(self) -> AbstractAsyncContextManager[Store | None]:
        if self.settings.checkpoints is None:
            return nullcontext()
        return open_store(self.name, self.settings, self.observer.remote, self.log)

    def storing_timeline(self, outcome: Callable[[], JobStatus]) -> AbstractContextManager[None]:
        if (options := self.settings.checkpoints) is None:
            return nullcontext()
        return self.observer.timeline.stored_in(directory_of(options), outcome)

    def on_begin(self) -> None:
        """The job is entered, perhaps once more."""
        return

    def on_end(self, failure: BaseException | None) -> None:
        return

    def log_failure(self, failure: Exception) -> None:
        self.log.error("%s", failure, exc_info=failure)

    @property
    def ended(self) -> bool:
        return self._status in ENDED

    @property
    def status(self) -> JobStatus:
        return JobStatus.UNHEALTHY if self._status is JobStatus.RUNNING and self.problems else self._status

    @property
    def finished_for_good(self) -> bool:
        """Without checkpoints, a job starts afresh. Once its directory has been emptied, only a start can tell."""
        if (options := self.settings.checkpoints) is None or self._status is not JobStatus.FINISHED:
            return False
        return (directory_of(options) / FILE_NAME).exists()

    def process(self) -> ProcessFacts:
        return process_facts()

    def metrics(self, *, channels: bool = True) -> JobMetrics:
        return self.observer.metrics(channels=channels)

    async def refresh(self) -> None:
        return

    def history(self) -> JobHistory:
        return self.observer.history()

    def diagnose(self) -> list[Finding]:
        from flowlet.observe.diagnosis import diagnose

        return diagnose(self.observer)

    async def savepoint(self, path: str | Path) -> None:
        directory = directory_of(self.require_checkpoints())
        place = require_place(path, "savepoint")
        with self.observer.timeline.saving(place):
            report_savepoint(self.log, place, await savepoints.save(place, self.write_savepoint, directory, self.log))

    async def erase(self, key: Any, steps: Collection[str] | None) -> list[str]:
        key, stages, options = erasable_key(key), stages_of_erasure(self.plan, steps), self.settings.checkpoints
        seconds = to_seconds(options.timeout if options else Checkpoints.timeout, "timeout")
        with anyio.move_on_after(seconds) as waiting:
            held = await self.erase_in_stages(key, stages)
        if waiting.cancelled_caught:
            raise JobError(f"erase timed out after {seconds:g} s with records in flight or unpublished: call it again")
        if held is None:
            raise JobError(
                f"the job {self.name!r} cannot erase a key: its status is {self.status}. Call it again when it runs"
            ) from self._failure
        names = [name for name in self.plan.steps if name in held]
        self.log.info("erased a key, which %d of its steps had", len(names))  # The key must not live on in the log.
        return names

    async def stop(self, drain: bool = False, timeout: Duration = 10) -> None:
        seconds = to_seconds(timeout, "stop's timeout")
        if self.ask_to_stop(drain, seconds):
            await self.wait()

    def ask_to_stop(self, drain: bool, seconds: float) -> bool:
        """Says whether there is anything to stop."""
        if self.task is None or self.task.done():
            return False
        if self._status in (JobStatus.STARTING, JobStatus.RESTARTING):
            self.abort()
        self._lifecycle.move_to(JobStatus.STOPPING)
        self.stop_request.make(drain, seconds)
        return True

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
        self.stop_request = StopRequest()
        self.on_begin()
        try:
            self._lifecycle.begin()
        except StepError as refusal:
            self._end(JobStatus.FAILED, refusal)
            raise
        self._scope = anyio.CancelScope()
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # A task of its own, so that a failure never cancels the program around the job.
        supervising = self._supervise(self._scope, started)
        self.task = asyncio.create_task(supervising, name=f"flowlet {self.name}", context=own_context())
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
    def active(self) -> bool:
        return self._status in (JobStatus.RUNNING, JobStatus.RESTARTING, JobStatus.STOPPING)

    def require_checkpoints(self) -> Checkpoints:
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
        def on_started() -> None:
            if not started.done():
                started.set_result(None)
            if self._status in (JobStatus.STARTING, JobStatus.RESTARTING):
                self._lifecycle.move_to(JobStatus.RUNNING)
            self.changes.notify()

        outcome, failure, restarts = JobStatus.STOPPED, None, Restarts(self.settings.restart)
        try:
            with scope, restarts.until_the_loop_ends():
                if self.saving.locked():  # A savepoint of the stopped job has its store open.
                    async with self.saving:
                        pass
                async with self._reporting.running(lambda: outcome), self.opening() as store:
                    with self.storing_timeline(lambda: outcome):
                        if await self.work(store, restarts, on_started):
                            outcome = JobStatus.FINISHED
        except asyncio.CancelledError:
            outcome, failure = JobStatus.FAILED, self._cancellation()
            raise
        except Exception as error:
            outcome, failure = JobStatus.FAILED, _as_flowlet_error(error)
            if started.done():
                self.log_failure(failure)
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
        self.stop_request.close()
        self._lifecycle.end(outcome, failure)
        self.on_end(failure)
        self.changes.notify()


def own_context() -> Context:
    """Steps serve every request, and must not carry the trace or the user of whichever started the job.

    The precision of Decimals is a context variable too, and results depend on it.
    """
    context = Context()
    context.run(decimal.setcontext, decimal.getcontext())
    return context


def _as_flowlet_error(error: Exception) -> FlowletError:
    if isinstance(error, FlowletError):
        return error
    wrapped = JobError(f"the job failed: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
