"""One process's part in a shared job: it follows whichever process runs the job, and runs it when the lock is free."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from flowlet.checkpoint.history import CheckpointInfo
from flowlet.checkpoint.options import directory_of, require_place
from flowlet.core.peer import Unreachable
from flowlet.core.status import Finding, JobStatus
from flowlet.core.times import Duration, to_seconds
from flowlet.embedding.relay import RelayReceiver, note_gap
from flowlet.observe.metrics import JobMetrics
from flowlet.observe.observer import JobHistory, Observer
from flowlet.observe.process import ProcessFacts
from flowlet.store.base import Store
from flowlet.store.lock import holder_of, is_locked, lock_directory

from ..lifetime import Lifetime
from ..peer_tables import PeerRows
from ..restart import Restarts
from ..supervisor import Supervisor
from ..views import NamedTable, TableView, name_of
from .forwarder import InboxForwarder
from .link import Connection, Link
from .mirror import Mirror
from .service import Service, Session, Steps

# The others try the lock far more often than this.
_SUCCESSOR_SECONDS = 0.5
_REFRESH_SECONDS = 2.0
_WORKING = (JobStatus.RUNNING, JobStatus.UNHEALTHY, JobStatus.RESTARTING)


class _IdleObserver(Observer):
    """Its empty figures stand in while no process runs the job."""

    def begin(self) -> None:
        return

    def end(self) -> None:
        return


class SharedJob(Lifetime):
    """Owns the directory's lock, the socket and the link. Its `runner` is an ordinary job, and runs under that lock.

    Feeds follow its status too, so their subscriptions outlast a runner.
    """

    observer_type = _IdleObserver

    def __init__(self, runner: Supervisor) -> None:
        self._steps = Steps(runner.plan)
        super().__init__(runner.plan, runner.settings, (), self._steps.feeds)
        self.runner = runner
        self.link = Link(self.name, Path(self.require_checkpoints().directory))
        self._logged: Exception | None = None
        self._mirror = Mirror(())
        self._has_followed = False

    # What it says of the job

    @property
    def status(self) -> JobStatus:
        if self._status is not JobStatus.RUNNING:
            return self._status
        if self.link.ends_here:
            return self.runner.status
        if (connection := self.link.connection) is not None and connection.status in _WORKING:
            return connection.status
        return JobStatus.RESTARTING if self._has_followed else JobStatus.STARTING

    @property
    def problems(self) -> dict[str, str]:
        if self.link.ends_here:
            return self.runner.problems
        return self._mirror.figures.problems if self._mirror.figures else {}

    @property
    def finished_before(self) -> bool:
        return self.link.ends_here and self.runner.finished_before

    def process(self) -> ProcessFacts:
        elsewhere = self.link.connection is not None and not self.link.ends_here
        return (self._mirror.process if elsewhere else None) or super().process()

    def metrics(self, *, channels: bool = True) -> JobMetrics:
        if self.link.ends_here:
            return self.runner.metrics(channels=channels)
        return self._mirror.figures.metrics if self._mirror.figures else self.observer.metrics(channels=channels)

    def history(self) -> JobHistory:
        if self.link.ends_here:
            return self.runner.history()
        return (None if self.ended else self._mirror.history) or self.observer.history()

    def diagnose(self) -> list[Finding]:
        if self.link.ends_here:
            return self.runner.diagnose()
        return self._mirror.figures.findings if self._mirror.figures else []

    async def refresh(self) -> None:
        if not self.link.ends_here and (connection := self.link.connection) is not None:
            with suppress(Unreachable), anyio.move_on_after(_REFRESH_SECONDS):
                await self._mirror.refresh(connection)

    # Calls

    def view(self, table: NamedTable[Any, Any] | str) -> TableView[Any, Any]:
        name = name_of(table, self.name, self.runner.tables.watchers)
        return TableView(PeerRows(self.link, name, 1))

    async def checkpoint(self) -> CheckpointInfo:
        return await (self.runner.checkpoint() if self.link.ends_here else self.link.call("checkpoint"))

    async def savepoint(self, path: str | Path) -> None:
        """The runner takes it, and so has it on the timeline that all processes show."""
        place = require_place(path, "savepoint")
        if self.link.ends_here or not self.active:
            await self.runner.savepoint(place)
        else:
            await (await self.link.connected()).call("savepoint", place)

    async def write_savepoint(self, path: Path) -> set[str]:
        return await self.runner.write_savepoint(path)

    async def erase(self, key: Any, steps: Collection[str] | None) -> list[str]:
        """The flow that runs decides which steps there are."""
        return await (self.runner.erase(key, steps) if self.link.ends_here else self.link.erase(key, steps))

    async def stop(self, drain: bool = False, timeout: Duration = 10) -> None:
        """Only a drain concerns the other processes."""
        if drain and self._status is JobStatus.RUNNING and not self.link.ends_here:
            await self.link.call("drain", to_seconds(timeout, "stop's timeout"))
        await super().stop(drain, timeout)

    # Its life

    def opening(self) -> AbstractAsyncContextManager[Store | None]:
        return nullcontext()

    def storing_timeline(self, outcome: Callable[[], JobStatus]) -> AbstractContextManager[None]:
        """Its runner does, under the lock."""
        return nullcontext()

    def on_begin(self) -> None:
        for intake in self._steps.inboxes.values():
            intake.require_free()
        self._has_followed, self._mirror = False, Mirror(())
        self.link.directory = directory_of(self.require_checkpoints())
        self.link.open()
        for name, intake in self._steps.inboxes.items():
            intake.forward(InboxForwarder(self.link, name, self._steps.replies))

    def on_end(self, failure: BaseException | None) -> None:
        for intake in self._steps.inboxes.values():
            intake.forward(None)
            intake.follow(self._status, failure)
        self.link.refuse(f"its status in this process is {self._status}")
        self.link.close(failure)

    def log_failure(self, failure: Exception) -> None:
        if failure is not self._logged:
            self._logged = failure
            super().log_failure(failure)

    async def work(self, store: Store | None, restarts: Restarts, on_started: Callable[[], None]) -> bool:
        """A process whose runner fails goes on as a follower, and fails only when no other is left to run the job."""
        async with AsyncExitStack() as held:

            async def lock(on_wait: Callable[[], None]) -> None:
                await held.enter_async_context(lock_directory(self.link.directory, math.inf, on_wait))

            if not await self._follow(lock, on_started):
                return False
            try:
                return await self._run(on_started)
            except Exception as error:
                if self._status is not JobStatus.RUNNING:
                    raise
                failure = error
        self.log_failure(failure)
        self.link.ends_here = False
        self._note_gaps()
        if not await self._follow(self._until_abandoned, on_started):
            return False
        self.link.ends_here = True  # For its figures.
        raise failure

    async def _run(self, on_started: Callable[[], None]) -> bool:
        runner, request, service = self.runner, self.stop_request, Service(self.runner, self._steps)
        request.call_on_change(lambda: runner.ask_to_stop(request.drain, max(0.0, request.seconds_left)))
        if self._status is JobStatus.RUNNING:
            self.log.info("takes over in process %d", os.getpid())
        await runner.start()
        try:
            async with service.listening(self.link.directory):
                try:
                    self.link.ends_here = self._has_followed = True
                    self.link.use(Connection(self._steps.remembers, session=Session(service)))
                    on_started()
                    await runner.wait()
                except Exception as error:
                    self._logged = error  # By the runner.
                    raise
                finally:
                    await runner.abort_and_join()
        finally:
            await runner.abort_and_join()
            if runner.status is not JobStatus.FINISHED:
                self.link.use(None)
        return runner.status is JobStatus.FINISHED

    async def _follow(
        self, until: Callable[[Callable[[], None]], Awaitable[None]], on_started: Callable[[], None]
    ) -> bool:
        """Keeps the link up from the first time that `until` waits. False if a stop came first."""
        link, request = self.link, self.stop_request
        tasks: list[asyncio.Task[None]] = []

        async def announce() -> None:
            await link.until_tried()
            on_started()

        def on_wait() -> None:
            if not tasks:
                self.log.info("sends its calls to %s, which has the job", holder_of(self.link.directory))
                tasks.extend(map(asyncio.create_task, (link.keep(self._attend), announce())))

        try:
            with anyio.CancelScope() as waiting:
                request.call_on_change(waiting.cancel)
                if not request.made:
                    await until(on_wait)
                    # The last replies of the process before may be unread.
                    with anyio.move_on_after(_SUCCESSOR_SECONDS):
                        await link.changes.until(lambda: link.connection is None)
            if request.made:
                link.refuse("its status in this process is stopping")
                request.call_on_change(link.changes.notify)
                await link.changes.until(lambda: not link.calls or request.overdue)
        finally:
            for task in tasks:
                task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*tasks, return_exceptions=True)
        return not request.made

    async def _until_abandoned(self, on_wait: Callable[[], None]) -> None:
        on_wait()
        free = 0
        while free < 2:
            await asyncio.sleep(_SUCCESSOR_SECONDS)
            free = 0 if is_locked(self.link.directory) else free + 1

    async def _attend(self, connection: Connection) -> None:
        assert connection.caller is not None

        async def relay(name: str, receiver: RelayReceiver) -> None:
            with suppress(Unreachable):
                while True:
                    await receiver.deliver(*await connection.call("take", name))

        if self._has_followed:  # A subscriber may have come while there was no connection.
            self._note_gaps()
        receivers = {
            name: RelayReceiver(feed, partial(connection.caller.post, "want", name), self.log.for_step(name))
            for name, feed in self._steps.feeds.items()
        }
        relays = [asyncio.create_task(relay(*each)) for each in receivers.items()]
        self._mirror, self._has_followed = Mirror(self.plan.steps), True
        try:
            await self.link.follow(connection, self._mirror.note)
        finally:
            for task in relays:
                task.cancel()
            for receiver in receivers.values():
                receiver.close()
            if not self.stop_request.made:
                self._note_gaps()

    def _note_gaps(self) -> None:
        for feed in self._steps.feeds.values():
            note_gap(feed, "the job has moved to another process")
