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

    Cancelling the task that holds `async with job` stops the job, and cancelling it again ends the job as a crash
    would. No task, thread or lock is left in either case. Steps see none of the caller's context variables, except the
    context of `decimal`.

    `from_savepoint` fills the directory even if the start is then refused, so empty it before you try another.
    `drop_state` keeps the records that are queued for a step, if the flow has a place for them and they still load. A
    job that has finished stays finished even with `drop_state`.

    `rewind_to` must be in the past. It also acts on a finished job, after `from_savepoint` and in an empty directory,
    and the flow or the number of workers may change in the same start. It is durable with the first checkpoint. A
    rewind to 1970-01-01T00:00Z reads all that a broker has left, with no check for lost messages. A Concat reads both
    halves again, so its first must still be there. Give a KafkaSource in it `start=datetime`, or it repeats what the
    first half has too. An Inbox that is named in `drop_state` forgets its ids but keeps its queue, and Replies forgets
    its answers. A shared job is rewound when a process with the option comes to run it.

    In each process that has entered a `shared` job:

    - `status` is the job's. It is "starting" until this process has reached the job, and "restarting" while the job
      moves.
    - `stop()` and leaving the block end only this process's part. `stop(drain=True)` and `inbox.close()` finish the job
      for all. `checkpoint()` and `savepoint()` go to the job, and `lock_timeout` has no effect.
    - `metrics()`, `diagnose()` and `problems` are the job's, and up to two seconds old. They are empty while the
      running flow has other steps than this process's.
    - The dashboard shows the job from any process. Mounted in a service it has no stop or start, since those would
      reach only one process.
    - Reporters and resources work only in the process that runs the job.
    - If the job fails, its process logs that and leaves it to the others. Once none is left, it has failed in all.

    `help("flowlet.client")` says what happens when the job moves to another process, and during a deploy.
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
        """What is wrong with it, worst first. A healthy job has no findings.

        A finding's `step` is "checkpoints" for a fault of the store, and empty if no step is to blame. A job that has
        ended keeps its failure, the late and failed records of its last run, and blocking and skew as they last were.

        On a blocked loop or a loaded machine samples are further apart, so findings take longer to appear. Only on
        Linux is the time in which other processes had the cores not blamed on a step, and even there a worker that
        waits for a core can look skewed. A key's share is an estimate from about 500 recent records, and steps after
        `group_by` are not sampled. The advised `delay` depends on the order in which the splits happened to be read.
        While one of several workers is missing, late records, watermarks and skew are not judged.
        """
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

        See `Savepoints` for what it costs. The state of several workers needs a Cluster, or `flowlet state savepoint`.
        """
        await self._supervisor.savepoint(path)

    async def erase(self, key: object, steps: Collection[str] | None = None) -> list[str]:
        """Removes what all steps, or those named, keep for a key: state, windows, timers, rows and waiting records.

        Tables emit the deletion. Reading pauses until the channels are empty. Returns the steps that had the key,
        once that is durable. After an error, call it again.

        It also erases the records that were read before the call, and every `Inbox.send` that had returned. Windows,
        joins and other steps emit nothing. A table's deletion has the latest watermark as its time, so it can be late
        behind an idle source. A table that is made from tables, or a `lookup`, follows from the deletion and cannot be
        in `steps`. A `distinct` without `key_by` forgets the value that equals the key. All timers, and the maps, lists
        and window rows in memory, are looked through, so the pause grows with them. Calls that are made together share
        their checkpoints.

        It waits for exactly-once sinks, and raises JobError after the checkpoints' `timeout`, as while a sink is down.
        With several workers it is refused once a table's input has ended, and works after a start with one worker.
        """
        return await self._supervisor.erase(key, steps)

    async def stop(self, drain: bool = False, timeout: Duration = 10) -> None:
        """Stops reading, empties the channels, checkpoints and commits. Open windows stay open for the next start.

        Past `timeout` it checkpoints what is still in flight. `drain` also fires all windows and finishes the
        job. Raises the job's failure, if it fails while it stops.

        After the last checkpoint, commits get at least a second, and each `close` between one and ten. The next start
        publishes what is left, and completes a drain that timed out. A second call can only bring the deadline forward.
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
