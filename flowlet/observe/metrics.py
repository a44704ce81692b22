"""A job's figures at one moment. Counts and seconds are totals since the job started, across its restarts."""

from dataclasses import dataclass

from flowlet.checkpoint.history import CheckpointInfo, CheckpointRecord, Phase
from flowlet.core.status import JobStatus

from .instruments import UserMetric


@dataclass(frozen=True, slots=True)
class Figures:
    """What a subtask has, and a step too. For a subtask, busy, idle and backpressured add up to the uptime."""

    records_in: int
    records_out: int
    late: int
    failed: int
    dead_lettered: int
    busy_seconds: float
    """Running its own code, or waiting for at least one call of the user's: an async function, a write, a commit."""
    idle_seconds: float
    """The rest: waiting for input, for its turn on the event loop, or for the other steps of its chain."""
    backpressured_seconds: float
    """Without room in an output channel. The steps of one chain have the same."""
    loop_seconds: float
    """Holding the event loop, coroutines included, without the steps chained after it.

    Past 500 calls a second an async subtask times one call in 61, so a rare blocking call may show only as loop lag.
    """
    longest_hold_seconds: float
    """The longest that it held the event loop at a stretch. A garbage collection in that stretch counts."""
    recent_hold_seconds: float
    """The same, since the sample before this one."""
    long_holds: int
    """How often it held the event loop for more than 50 ms."""
    calls: int
    """Calls of the user's that it waits for now."""
    queued: int
    """Records in the channels that lead to it. A chained step has no channels."""
    capacity: int
    """Of those channels together."""
    fill: float
    """Of the fullest of those channels, from 0 to 1. One that gives its sender no credit counts as 1."""
    watermark_ms: int | None
    """The one that it has passed on."""
    state_keys: int
    """An estimate of its entries in memory: one for each key of each value, window and timer."""
    state_bytes: int
    """An estimate of the memory that they take."""
    state_on_disk: bool
    """Whether further entries are only in the store."""


@dataclass(frozen=True, slots=True)
class SubtaskMetrics(Figures):
    index: int
    """In a cluster it counts on from one worker to the next."""
    worker: int = 0


@dataclass(frozen=True, slots=True)
class SplitMetrics:
    """A file, a partition or another unfinished part of a source."""

    name: str
    watermark_ms: int | None
    idle: bool
    """Whether the source's watermark has stopped waiting for it."""
    backlog: int | None
    quiet_seconds: float | None
    """Since it last gave records or had a backlog. None without event time."""


@dataclass(frozen=True, slots=True)
class OutboxMetrics:
    """A transactional sink's output that is not yet confirmed as published."""

    bytes: int
    limit_bytes: int
    """At this size the sink takes no more."""
    transactions: int
    """Those that a checkpoint has sealed."""


@dataclass(frozen=True, slots=True)
class StepMetrics(Figures):
    """Sums over its subtasks, seconds too; but the greatest hold and fill, and the least watermark."""

    kind: str
    chain: str
    """The step that heads its chain, which may be itself."""
    subtasks: tuple[SubtaskMetrics, ...]
    watermark_lag_seconds: float | None
    """How far its watermark is behind the clock."""
    backlog: int | None
    """What a source says it has left to read, in its own unit."""
    splits: tuple[SplitMetrics, ...]
    """At most 256: active ones before idle ones, and the lowest watermark first."""
    outbox: OutboxMetrics | None
    problem: str | None
    """What its connector says is wrong."""


@dataclass(frozen=True, slots=True)
class ChannelMetrics:
    sender: str | None
    """None for the channel in which a source reads ahead."""
    sender_subtask: int
    port: str
    receiver: str
    receiver_subtask: int
    queued: int
    capacity: int
    fill: float
    watermark_ms: int | None
    """As far as the receiver has seen."""
    idle: bool


@dataclass(frozen=True, slots=True)
class RemoteMetrics:
    """Of the object store that the checkpoints go to."""

    url: str
    """For an obstore store, its type, bucket and prefix."""
    uploaded_bytes: int
    backlog_bytes: int
    """About what the directory has and the remote has not."""
    stored_bytes: int
    downloaded_bytes: int
    download_bytes: int
    """What the start has to download in all, which is 0 if the directory was up to date."""
    problem: str | None
    """Why what is outdated cannot be removed, if it cannot."""


@dataclass(frozen=True, slots=True)
class CheckpointMetrics:
    completed: int
    failed: int
    last: CheckpointInfo | None
    resumed_from: int | None
    restored_records: int
    phases: dict[Phase, float]
    """Seconds that `last` spent in each. Empty without one."""
    last_completed_ms: int | None
    under_way: CheckpointRecord | None
    problem: str | None
    """Why the latest attempt failed, if it did."""
    store_bytes: int | None
    """What the store's file takes on disk."""
    remote: RemoteMetrics | None = None
    """None without one, and until the start has reached it."""


@dataclass(frozen=True, slots=True)
class ProcessMetrics:
    """Of the whole process and its event loop, which the job may share. "Recent" is since the previous sample."""

    cpu_seconds: float
    """Since the job started, over all threads."""
    memory_bytes: int | None
    """Resident now. None where there is no /proc."""
    loop_lag_seconds: float
    """The most that a timer, set ten times a second, was recently late."""
    longest_loop_lag_seconds: float
    gc_collections: int
    gc_seconds: float
    recent_gc_pause_seconds: float
    longest_gc_pause_seconds: float


@dataclass(frozen=True, slots=True)
class WorkerMetrics:
    """One worker of a cluster. Its totals include those of the processes that it had before."""

    index: int
    status: JobStatus
    problem: str | None
    """Why it is not at work: it has died, is silent, or restarts. Its figures are then the last that it gave."""
    host: str | None
    pid: int | None
    restarts: int
    records_read: int
    """By its sources."""
    loop_seconds: float
    """For how long its steps and exchanges have held its event loop."""
    state_bytes: int
    waiting_bytes: int
    """What it keeps for other workers, on all exchanges."""
    last_checkpoint_ms: int | None
    process: ProcessMetrics


@dataclass(frozen=True, slots=True)
class ExchangeMetrics:
    """The way from one step to the next, where it leads from worker to worker."""

    name: str
    sender: str
    receiver: str
    combined: bool
    """Whether a window's partial results cross in place of its records."""
    records_sent: int
    """To other workers. Those that stay in their worker do not count."""
    bytes_sent: int
    """What other workers have acknowledged."""
    waiting_bytes: int
    """What they have yet to acknowledge."""
    limit_bytes: int
    """The limits of all pairs of workers together."""
    fill: float
    """Of the pair that is nearest to its limit, from 0 to 1. At 1 the sender takes no more input."""
    loop_seconds: float
    """For how long it has held the workers' event loops, without the decoding of what arrives."""
    unreachable: tuple[int, ...]
    """The workers from which another cannot fetch."""


@dataclass(frozen=True, slots=True)
class JobMetrics:
    """What `job.metrics()` gives.

    With several workers, counts and sizes are sums over their latest answers, which come about three times a second, or
    less often in a large job. What a killed worker counted since its last answer is missing. A worker that has been
    silent for 4 seconds makes the job unhealthy. A gauge of the user's gets the label `worker`, or `flowlet_worker` if
    it has that one already.
    """

    name: str
    status: JobStatus
    time_ms: int
    """By the job's clock. For rates use `uptime_seconds`, which never goes back."""
    uptime_seconds: float
    """It stands still once the job has ended."""
    steps: dict[str, StepMetrics]
    channels: tuple[ChannelMetrics, ...]
    """Empty for several workers, and in samples and reports: a wide shuffle has thousands."""
    checkpoints: CheckpointMetrics
    restarts: int
    process: ProcessMetrics
    user: tuple[UserMetric, ...]
    workers: tuple[WorkerMetrics, ...] = ()
    """Empty unless the job has several."""
    exchanges: tuple[ExchangeMetrics, ...] = ()
