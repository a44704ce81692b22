"""The handle of a flow that runs on the caller's event loop."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypedDict, cast, overload

from flowlet.checkpoint.history import CheckpointInfo
from flowlet.checkpoint.options import Checkpoints
from flowlet.core.sizer import CAPACITY_BYTES
from flowlet.core.status import Finding, JobStatus
from flowlet.core.times import Duration
from flowlet.core.typevars import K, V
from flowlet.plan.graph import Described, graph_of

from .options import JobSettings
from .restart import Restart
from .views import NamedTable, TableView

if TYPE_CHECKING:
    from flowlet.observe.metrics import JobMetrics
    from flowlet.observe.reporter import Reporter

    from .lifetime import Lifetime
    from .supervisor import Supervisor


class JobOptions(TypedDict, total=False):
    checkpoints: Checkpoints | None
    restart: Restart | None
    from_savepoint: str | Path | None
    drop_state: Collection[str]
    batch_size: int
    capacity: int
    capacity_bytes: int
    chaining: bool
    reporters: "Sequence[Reporter]"
    shared: bool
    rewind_to: datetime | None


class Job:
    """Runs a flow inside `async with`. Building it checks the flow, and touches no event loop and no file.

    `batch_size` is the most records that move together. A channel's credit is `capacity` records and about
    `capacity_bytes` of memory, whichever is less, and one record always fits.
    `from_savepoint`, a path or a URL, fills an empty state directory. `drop_state` names steps whose stored state
    is given up, once. `reporters`, from `flowlet.metrics`, send its metrics while it runs.
    With `shared`, every process of this machine may enter it: one runs it, and the others' calls go there.
    `rewind_to` forgets state and watermarks and reads again from that time, once for each value. Sinks go on.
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
        capacity_bytes: int = CAPACITY_BYTES,
        chaining: bool = True,
        reporters: "Sequence[Reporter]" = (),
        shared: bool = False,
        rewind_to: datetime | None = None,
    ) -> None:
        # Not at the top: a program that only describes a flow need not wait for the metrics to load.
        from .supervisor import Supervisor

        settings = JobSettings(
            batch_size,
            capacity,
            capacity_bytes,
            chaining,
            checkpoints,
            restart,
            from_savepoint,
            drop_state,
            shared,
            rewind_to,
        )
        self._supervisor: Lifetime = Supervisor(graph_of(flow), settings, reporters)
        if shared:
            from .sharing.shared_job import SharedJob

            self._supervisor = SharedJob(supervisor_of(self))
        self.name = self._supervisor.name

    @property
    def status(self) -> JobStatus:
        """What it is doing now."""
        return self._supervisor.status

    @property
    def problems(self) -> dict[str, str]:
        """Why the job is unhealthy, by step. Failing checkpoints are under "checkpoints"."""
        return self._supervisor.problems

    def metrics(self) -> "JobMetrics":
        """Its figures now. From another thread, those of the last second."""
        return self._supervisor.metrics()

    def diagnose(self) -> list[Finding]:
        """What is wrong with it, worst first. A healthy job has no findings."""
        return self._supervisor.diagnose()

    @overload
    def table(self, table: NamedTable[K, V]) -> TableView[K, V]: ...
    @overload
    def table(self, table: str) -> TableView[Any, Any]: ...
    def table(self, table: NamedTable[Any, Any] | str) -> TableView[Any, Any]:
        """A view of the live values of a Table, or of the one with this name. It can be made before the job starts."""
        return self._supervisor.view(table)

    async def checkpoint(self) -> CheckpointInfo:
        """Takes a checkpoint now. Raises CheckpointError if it fails, and the job goes on."""
        return await self._supervisor.checkpoint()

    async def savepoint(self, path: str | Path) -> None:
        """Writes a folder, or a URL, from which a job can start anywhere. Reading pauses until the channels are empty.

        A job that is not running saves the last checkpoint of its directory, or of its remote if it has one.
        """
        await self._supervisor.savepoint(path)

    async def erase(self, key: object, steps: Collection[str] | None = None) -> list[str]:
        """Removes what all steps, or those named, keep for a key: state, windows, timers, rows and waiting records.

        Tables emit the deletion. Reading pauses until the channels are empty. Returns the steps that had the key,
        once that is durable. After an error, call it again.
        """
        return await self._supervisor.erase(key, steps)

    async def stop(self, drain: bool = False, timeout: Duration = 10) -> None:
        """Stops reading, empties the channels, checkpoints and commits. Open windows stay open for the next start.

        Past `timeout` it checkpoints what is still in flight. `drain` also fires all windows and finishes the
        job. Raises the job's failure, if it fails while it stops.
        """
        await self._supervisor.stop(drain, timeout)

    async def wait(self) -> None:
        """Waits until the job has finished or stopped, and raises its failure."""
        await self._supervisor.wait()

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For `FastAPI(lifespan=job.lifespan)`."""
        async with self:
            yield

    async def __aenter__(self) -> Self:
        await self._supervisor.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._supervisor.leave(self.stop, raising=error is None)


def control_of(job: Job) -> "Lifetime":
    """For flowlet's own packages. A method of Job would be a promise to users."""
    return job._supervisor


def supervisor_of(job: Job) -> "Supervisor":
    """Of a job that is no Cluster."""
    return cast("Supervisor", job._supervisor)
