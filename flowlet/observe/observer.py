"""What a job remembers of itself. It outlives restarts and the job's end, and every history is bounded."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from flowlet.checkpoint.history import CheckpointHistory, CheckpointRecord
from flowlet.checkpoint.options import Checkpoints
from flowlet.core.clock import Clock
from flowlet.core.errors import StepError
from flowlet.core.rejects import Reject, shorten_error
from flowlet.core.results import ErrorInfo, describe_error
from flowlet.core.status import JobStatus
from flowlet.operators.stats import OperatorStats
from flowlet.plan.planner import Plan
from flowlet.remote.counters import RemoteCounters
from flowlet.runtime.environment import Environment
from flowlet.runtime.execution import Execution
from flowlet.store.lmdb_file import FILE_NAME

from .collect import StepReader, channel_metrics, checkpoint_metrics
from .instruments import UserMetric, read_instruments
from .metrics import JobMetrics
from .process import ProcessWatch
from .timeline import Event, SavepointEvent, Timeline

_PROBE_SECONDS = 0.1
# Three minutes of every sample, and before them an hour of every thirtieth.
_FINE_SAMPLES = 180
_COARSE_SAMPLES = 120
_COARSENESS = 30
# A very wide job keeps fewer samples, and every job only the first of its user's series.
_MOST_KEPT_SUBTASKS = 20_000
_FEWEST_SAMPLES = 20
_KEPT_USER_METRICS = 50
# A job so wide that a sample costs more than this share of the time is sampled less often.
_SHARE_OF_SAMPLING = 0.005
_KEPT_EXCEPTIONS = 50


@dataclass(frozen=True, slots=True)
class Incident:
    """An exception that made the job restart or fail."""

    time_ms: int
    step: str | None
    error: ErrorInfo
    """Its type is that of the cause, if a step is to blame."""
    restarted: bool
    worker: int | None = None
    died: bool = False
    """Whether that worker's process had to be replaced."""


class Observation(NamedTuple):
    metrics: JobMetrics
    stats: dict[str, list[OperatorStats]]
    """By step, one for each subtask of the present run or the last."""
    preloading: bool


class JobHistory(NamedTuple):
    """What has happened to a job. Each list has the oldest first."""

    samples: list[JobMetrics]
    checkpoints: list[CheckpointRecord]
    """The attempts that completed or failed."""
    timeline: list[Event]
    exceptions: list[Incident]
    dead_letters: list[Reject]
    """Up to 20 of each step's latest dead letters or skipped records."""
    savepoints: list[SavepointEvent]


class Observer:
    """Use it on the job's event loop. Only `metrics`, `observe` and `history` may be called from another thread.

    It samples by itself only on the real clock, so a test that replaces time sees no timer of its own, and
    calls `sample` when it wants one. Entering the job again starts afresh, but for timeline and exceptions.
    """

    def __init__(
        self, plan: Plan, environment: Environment, options: Checkpoints | None, status: Callable[[], JobStatus]
    ) -> None:
        self.name = plan.graph.name
        self.plan = plan
        self.environment = environment
        self.checkpoint_options = options
        self.execution: Execution | None = None
        """That of the present run, or of the last."""
        self.checkpoints = CheckpointHistory()
        self.remote = RemoteCounters()
        self.restarts = 0
        self.timeline = Timeline(environment)
        self._exceptions: deque[Incident] = deque(maxlen=_KEPT_EXCEPTIONS)
        self.sample_seconds = 1.0
        """Tests may shorten it before the job starts."""
        self._status = status
        affordable = max(_FEWEST_SAMPLES, _MOST_KEPT_SUBTASKS // self._count_subtasks())
        self._most_fine = min(_FINE_SAMPLES, affordable)
        self._store_file = None if options is None else Path(options.directory) / FILE_NAME
        self.process = ProcessWatch()
        self._fine: deque[JobMetrics] = deque()
        self._coarse: deque[JobMetrics] = deque(maxlen=min(_COARSE_SAMPLES, affordable))
        self._retired = 0
        self._latest: Observation | None = None
        self._started: float | None = None
        self._uptime = 0.0
        self._thread: int | None = None
        self._probe: asyncio.TimerHandle | None = None
        self._next_sample = 0.0

    @property
    def clock(self) -> Clock:
        return self.environment.clock

    @property
    def samples(self) -> list[JobMetrics]:
        """Oldest first: a coarse tail, then one a second. The first is taken at the start, and one at the end."""
        return [*self._coarse, *self._fine]

    def history(self) -> JobHistory:
        kept = [reject for rejects in list(self.environment.rejects.values()) for reject in list(rejects.kept)]
        kept.sort(key=lambda reject: reject.time_ms)
        events = list(self.timeline.events), list(self._exceptions)
        return JobHistory(self.samples, list(self.checkpoints.recent), *events, kept, list(self.timeline.savepoints))

    def metrics(self, *, channels: bool = True) -> JobMetrics:
        return self.observe(channels=channels).metrics

    def observe(self, *, channels: bool = False) -> Observation:
        """The figures now. Another thread gets the latest sample, since the job changes under its feet."""
        if self._latest is not None and self._elsewhere:
            return self._latest
        if self._started is not None:
            now = self.clock.stopwatch()
            self._uptime = now - self._started
            for counters in self.environment.counters.values():
                counters.book_wait(now)
        return self._read(channels)

    @property
    def _elsewhere(self) -> bool:
        return self._thread not in (None, threading.get_ident())

    def _read(self, channels: bool) -> Observation:
        now_ms, execution = self.clock.now_ms(), self.execution
        reader = StepReader(self.environment, execution, now_ms, self._uptime)
        metrics = JobMetrics(
            name=self.name,
            status=self._status(),
            time_ms=now_ms,
            uptime_seconds=self._uptime,
            steps=reader.steps(self.plan),
            channels=tuple(map(channel_metrics, execution.channels.values())) if execution and channels else (),
            checkpoints=checkpoint_metrics(self.checkpoints, self._store_file, self.remote),
            restarts=self.restarts,
            process=self.process.metrics(),
            user=self.user_metrics(),
        )
        return Observation(metrics, reader.stats, execution is not None and execution.preloading)

    def user_metrics(self) -> tuple[UserMetric, ...]:
        instruments = self.plan.graph.instruments
        return read_instruments(instruments, self.clock.stopwatch()) if instruments else ()

    def sample(self) -> JobMetrics:
        """Adds a snapshot to `samples`, and begins the next one's "recent"."""
        self._latest = self.observe()
        sample = self._latest.metrics
        self._fine.append(replace(sample, user=sample.user[:_KEPT_USER_METRICS]))
        if len(self._fine) > self._most_fine:
            oldest = self._fine.popleft()
            if self._retired % _COARSENESS == 0:
                self._coarse.append(oldest)
            self._retired += 1
        for counters in self.environment.counters.values():
            counters.forget_recent()
        self.process.forget_recent()
        return sample

    # What the job tells it

    def begin(self) -> None:
        self.environment.counters.clear()
        self.environment.rejects.clear()
        self._fine.clear()
        self._coarse.clear()
        self.execution, self.checkpoints, self.process = None, CheckpointHistory(), ProcessWatch()
        self.remote = RemoteCounters()
        self._retired = self.restarts = 0
        self._started = self.clock.stopwatch()
        self._try_to_sample()
        self._thread = threading.get_ident()
        if type(self.clock) is Clock:
            self.process.start()
            self._next_sample = time.perf_counter() + self.sample_seconds
            self._set_probe()

    def follow(self, execution: Execution) -> None:
        self.execution = execution

    def note_restart(self) -> None:
        self.restarts += 1

    def note_status(self, status: JobStatus, failure: BaseException | None, worker: int | None = None) -> None:
        self.timeline.note_status(status, failure, worker)
        if failure is not None:
            step, error = None, describe_error(failure)
            if isinstance(failure, StepError):
                step, error = failure.step, replace(error, type=type(failure.__cause__ or failure).__name__)
            now_ms, restarted = self.timeline.events[-1].time_ms, status is JobStatus.RESTARTING
            self._exceptions.append(Incident(now_ms, step, shorten_error(error), restarted, worker))

    def end(self) -> None:
        if self._probe is not None:
            self._probe.cancel()
        self.process.stop()
        self._try_to_sample()
        self._started = self._thread = self._probe = None

    def _count_subtasks(self) -> int:
        return sum(step.parallelism for step in self.plan.steps.values())

    def _stretch(self, cost: float) -> float:
        return max(1.0, cost / _SHARE_OF_SAMPLING)

    def _set_probe(self) -> None:
        delay = min(_PROBE_SECONDS, self.sample_seconds)
        self._probe = asyncio.get_running_loop().call_later(delay, self._on_probe, time.perf_counter() + delay)

    def _on_probe(self, due: float) -> None:
        now = time.perf_counter()
        self.process.note_lag(now - due)
        if now >= self._next_sample:
            cpu = time.thread_time()
            self._try_to_sample()
            cost = time.thread_time() - cpu
            self._next_sample = now + self.sample_seconds * self._stretch(cost) - _PROBE_SECONDS / 2
        self._set_probe()

    def _try_to_sample(self) -> None:
        try:
            self.sample()
        except Exception:  # A connector's `problem` and a key's hash are the user's code.
            self.environment.log.exception("could not sample its metrics")
