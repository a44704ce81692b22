"""Runs a job in this process, and restarts it."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from flowlet.checkpoint.budget import retry_pause
from flowlet.checkpoint.history import CheckpointInfo
from flowlet.checkpoint.migration import migrate
from flowlet.checkpoint.savepoints import write_savepoint
from flowlet.checkpoint.verdicts import Fit
from flowlet.checkpoint.writer import CheckpointWriter
from flowlet.core.errors import CheckpointError, JobError, StateError, StepError
from flowlet.core.status import JobStatus
from flowlet.core.threads import run_blocking
from flowlet.core.times import spell_ms
from flowlet.embedding.inbox import inboxes_in
from flowlet.observe.reporter import Reporter
from flowlet.operators.answers import KeepAnswers
from flowlet.plan.erasure import Stages
from flowlet.plan.graph import Graph
from flowlet.plan.planner import make_plan
from flowlet.store.base import RemoteFailure, Store

from . import savepoints
from .lifetime import Lifetime
from .live_rows import LiveRows
from .live_tables import LiveTables
from .options import JobSettings
from .restart import Restarts
from .run import Run
from .views import NamedTable, TableView, name_of


class Supervisor(Lifetime):
    """Makes one run after another on the caller's event loop. At most one is at work."""

    def __init__(self, graph: Graph, settings: JobSettings, reporters: Sequence[Reporter]) -> None:
        plan = make_plan(graph, chaining=settings.chaining)
        here = {name: step.node.connector for name, step in plan.steps.items() if step.here}
        super().__init__(plan, settings, reporters, {name: each for name, each in here.items() if each is not None})
        self.run: Run | None = None
        self.tables = LiveTables(self.plan)

    @property
    def problems(self) -> dict[str, str]:
        connectors = {name: step.node.connector for name, step in self.plan.steps.items()}
        problems = {name: connector.problem for name, connector in connectors.items() if connector is not None}
        problems.setdefault("checkpoints", self.observer.checkpoints.problem)
        return {name: problem for name, problem in problems.items() if problem is not None}

    @property
    def finished_before(self) -> bool:
        return self.run is not None and self.run.finished_before

    def view(self, table: NamedTable[Any, Any] | str) -> TableView[Any, Any]:
        return TableView(LiveRows(self.tables, name_of(table, self.name, self.tables.watchers)))

    def on_begin(self) -> None:
        self.run = None
        self.tables.open()

    def on_new_run(self, run: Run) -> None:
        """Before any of it has started."""

    def on_end(self, failure: BaseException | None) -> None:
        self.tables.close(failure)

    def log_failure(self, failure: Exception) -> None:
        super().log_failure(failure)
        has_inbox = any(inboxes_in(step.node.connector) for step in self.plan.steps.values())
        blames_a_record = isinstance(failure, StepError) and failure.record is not None
        if self.settings.checkpoints and blames_a_record and has_inbox:
            self.log.error(
                "an Inbox stores a record before the steps see it, so this one may fail every start. To set it aside, "
                'use Flow(..., on_error="dead_letter") and add flow.dead_letters.sink(...)'
            )

    async def checkpoint(self) -> CheckpointInfo:
        self.require_checkpoints()
        while self.active and (run := self.run) is not None and run.coordinator is not None:
            try:
                return await run.coordinator.checkpoint()
            except CheckpointError:
                if not run.coordinator.halted:
                    raise
            await self.changes.until(lambda: self.run is not run or not self.active)
        if self._status is JobStatus.FINISHED and self.observer.checkpoints.last is not None:
            return self.observer.checkpoints.last  # A short input can end before its caller gets here.
        raise JobError(
            f"the job {self.name!r} cannot take a checkpoint: its status is {self._status}"
        ) from self._failure

    async def write_savepoint(self, path: Path) -> set[str]:
        while self.active:
            run = self.run
            if run is not None and run.saver is not None and (uncompacted := await run.saver.save(path)) is not None:
                return uncompacted
            await self.changes.until(lambda: self.run is not run or not self.active)  # noqa: B023 (awaited at once)
        if self._status is JobStatus.STARTING:
            raise JobError(f"the job {self.name!r} cannot take a savepoint while it is starting")
        async with (
            self.saving,
            savepoints.last_checkpoint(self.require_checkpoints(), self.store_id, self.log) as image,
        ):
            return await run_blocking(write_savepoint, image, path)

    async def erase_in_stages(self, key: Any, stages: Stages) -> set[str] | None:
        """A restart goes back to the last checkpoint, so it begins again in each run."""
        held: set[str] = set()
        ended: Run | None = None

        def next_run() -> Run | None:
            run = self.run
            return run if run is not None and run is not ended and run.at_work and not run.temporary else None

        while True:
            await self.changes.until(lambda: not self.active or next_run() is not None)
            if not self.active or (ended := next_run()) is None:
                return None
            if await ended.eraser.erase(key, stages, held):
                return held

    async def work(self, store: Store | None, restarts: Restarts, on_started: Callable[[], None]) -> bool:
        """Makes one run after another: with the stored layout, with the flow's own, and after each failure."""

        clock, started = self.environment.clock, False

        def on_run_started() -> None:
            nonlocal started
            started = True
            self.tables.attach(run.execution)
            for task in run.execution.tasks:
                if isinstance(task.head, KeepAnswers):
                    task.head.report_to(run.coordinator)
            on_started()

        while True:
            run = self.run = await self._prepare_run(store)
            self.observer.follow(run.execution)
            self.on_new_run(run)
            self.changes.notify()
            began = clock.stopwatch()
            try:
                try:
                    await run.execute(on_run_started)
                finally:
                    self.tables.detach()
                if not run.superseded:
                    return run.finished
            except Exception as error:
                if store is not None and not isinstance(error, StateError | RemoteFailure):
                    await store.require_owner()  # A sink may be the first to meet the newer copy.
                running = started and not self.stop_request.made
                pause = restarts.pause_after(error, clock.stopwatch() - began) if running else None
                if pause is None:
                    raise
                self.log.error("restarts in %g s, because %s", pause, error, exc_info=error)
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
                    self.log.error("waits for its remote: %s", error)
                await self.environment.clock.sleep(retry_pause(failures))

    def _announce(self, fit: Fit) -> None:
        if self.plan.graph.share.worker:
            return  # The first worker says the same.
        if fit.rewind_ms is not None:
            self.log.info("rewinds to %s, and forgets its state and its watermarks", spell_ms(fit.rewind_ms))
        elif self.settings.rewind_ms is not None and self.run is None and self.plan.graph.share.workers == 1:
            self.log.info("has been rewound to %s before, and goes on", spell_ms(self.settings.rewind_ms))
        for verdict in fit.verdicts:
            if verdict.level is not None:
                getattr(self.log.for_step(verdict.step), verdict.level)("%s", verdict.reason)

    async def _prepare_run(self, store: Store | None) -> Run:
        writer = None
        if store is not None:
            settings = self.settings
            writer = CheckpointWriter(
                store, self.require_checkpoints(), self.plan, settings.drop_state, settings.rewind_ms
            )
            self._announce(writer.fit)
            self.store_id = writer.manifest["store_id"]
            await migrate(writer, self.environment.clock, self.log)
        return Run(self.plan, self.observer, writer, self.stop_request)
