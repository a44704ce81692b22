"""What a cluster remembers of itself, which is what its workers have last told it."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter, is_
from typing import Protocol

from msgspec import structs

from flowlet.checkpoint.history import CheckpointHistory, CheckpointRecord
from flowlet.checkpoint.options import Checkpoints
from flowlet.core.errors import message_of
from flowlet.core.rejects import KEPT_REJECTS, Reject, shorten
from flowlet.core.status import Finding, JobStatus
from flowlet.core.times import END_OF_TIME, START_OF_TIME
from flowlet.operators.stats import Lateness, OperatorStats
from flowlet.plan.planner import Plan
from flowlet.remote.counters import RemoteCounters
from flowlet.runtime.environment import Environment
from flowlet.state.ledger import StateSize

from .collect import StepReader, checkpoint_metrics, remote_metrics
from .diagnosis import diagnose, in_order
from .diagnosis.case import Case
from .diagnosis.workers import in_the_cluster
from .dispatch import Dispatch, News, WorkerObserver, as_worker
from .feed import Feed
from .instruments import UserMetric
from .merging import merge, merge_processes, merge_remotes
from .metrics import JobMetrics, ProcessMetrics
from .observer import Incident, JobHistory, Observation, Observer
from .timeline import Event

# Each sample takes a call to every worker.
_MOST_CALLS_A_SECOND = 64
_NO_STATS = OperatorStats(START_OF_TIME, False, StateSize(), Lateness())
_NO_PROCESS = ProcessMetrics(0.0, None, 0.0, 0.0, 0, 0.0, 0.0, 0.0)
_TIME = attrgetter("time_ms")


class Local(Protocol):
    """A worker in this process."""

    observer: WorkerObserver

    @property
    def status(self) -> JobStatus: ...

    @property
    def problems(self) -> dict[str, str]: ...


class ClusterObserver(Observer):
    """Its figures are those of the user's steps over all workers, and reading them waits for no worker.

    A Watch brings it their dispatches. A job's only worker, if it runs in this process, is read directly.
    """

    def __init__(
        self, plan: Plan, environment: Environment, options: Checkpoints | None, status: Callable[[], JobStatus]
    ) -> None:
        super().__init__(plan, environment, options, status)
        self._forget()

    def _forget(self) -> None:
        self.feeds = self.new_feeds(self.plan.graph.share.workers)
        self._on_sample: Callable[[], None] | None = None
        self._local: Callable[[], Local | None] = lambda: None
        self._merged: tuple[list[JobMetrics], JobMetrics] | None = None
        self._rejects: dict[str, deque[Reject]] = {}
        # By its reason, the worker that a failure has ended.
        self._failed: dict[str | None, int | None] = {}

    def new_feeds(self, count: int) -> list[Feed]:
        steps = StepReader(self.environment, None, 0, 0.0).steps(self.plan)
        checkpoints = checkpoint_metrics(CheckpointHistory(), None, RemoteCounters())
        blank = JobMetrics(self.name, JobStatus.STARTING, 0, 0.0, steps, (), checkpoints, 0, _NO_PROCESS, ())
        return [Feed(index if count > 1 else None, as_worker(self.plan, blank, index)) for index in range(count)]

    # For the operator

    @property
    def problems(self) -> dict[str, str]:
        if (member := self._local()) is not None:
            return member.problems
        problems: dict[str, str] = {}
        for index, feed in enumerate(self.feeds if self._on_sample else ()):
            if (problem := feed.problem) is not None:
                problems[f"worker {index}"] = problem
            else:
                for name, problem in feed.own_problems.items():
                    problems.setdefault(name, problem if feed.index is None else f"in worker {index}: {problem}")
        return problems

    def status_for(self, own: JobStatus) -> JobStatus:
        """A job whose only worker restarts within this process is restarting, as a Job is."""
        member, at_work = self._local(), own in (JobStatus.RUNNING, JobStatus.UNHEALTHY)
        return JobStatus.RESTARTING if at_work and member and member.status is JobStatus.RESTARTING else own

    def history(self) -> JobHistory:
        self._read_local()
        rejects = [reject for kept in list(self._rejects.values()) for reject in list(kept)]
        attempts = sorted(self.checkpoints.recent, key=attrgetter("started_ms"))
        events, incidents = sorted(self.timeline.events, key=_TIME), sorted(self._exceptions, key=_TIME)
        savepoints = list(self.timeline.savepoints)
        return JobHistory(self.samples, attempts, events, incidents, sorted(rejects, key=_TIME), savepoints)

    def diagnose(self) -> list[Finding]:
        if (member := self._local()) is not None and self._status() is not JobStatus.FAILED:
            return diagnose(member.observer)
        examinations = [feed.examination for feed in self.feeds]
        findings, hot_keys = [each.findings for each in examinations], [each.hot_keys for each in examinations]
        at_work = self._on_sample is not None
        missing = {index: feed.problem for index, feed in enumerate(self.feeds) if at_work and feed.problem}
        return in_order(in_the_cluster(Case(self), findings, hot_keys, missing))

    def user_metrics(self) -> tuple[UserMetric, ...]:
        """A flow in this process may have counted for an earlier job."""
        return super().user_metrics() if len(self.feeds) == 1 else ()

    def worker_with(self, failure: BaseException) -> int | None:
        return self._failed.get(shorten(message_of(failure)))

    def sample(self) -> JobMetrics:
        sample = super().sample()
        if self._on_sample is not None:
            self._on_sample()
        return sample

    # What the job and its Watch tell it

    def begin(self) -> None:
        self._forget()
        super().begin()

    def watch(self, on_sample: Callable[[], None] | None) -> None:
        """While the workers are asked for dispatches."""
        self._on_sample = on_sample

    def read_directly(self, member: Callable[[], Local | None]) -> None:
        self._local = member

    def take(self, feed: Feed, dispatch: Dispatch) -> None:
        feed.take(dispatch)
        for news in dispatch.news:
            self._note(feed, news)

    def note_death(self, feed: Feed, failure: Exception) -> None:
        feed.note_death()
        self.note_status(JobStatus.RESTARTING, failure, feed.index)
        feed.restart, self._exceptions[-1] = self.timeline.events[-1], replace(self._exceptions[-1], died=True)

    def note_status(self, status: JobStatus, failure: BaseException | None, worker: int | None = None) -> None:
        self._read_local()
        if status is JobStatus.FAILED and failure is not None:
            worker = self.worker_with(failure)
        super().note_status(status, failure, worker)

    def _note(self, feed: Feed, news: News) -> None:
        """Of a worker's timeline only its restarts are the job's. The supervisor notes the rest itself."""
        match news:
            case CheckpointRecord():
                self.checkpoints.recent.append(replace(news, worker=feed.index))
            case Reject():
                self._rejects.setdefault(news.step, deque(maxlen=KEPT_REJECTS)).append(news)
            case Incident(restarted=True):
                self._exceptions.append(replace(news, worker=feed.index))
            case Event(status=JobStatus.FAILED):
                self._failed.setdefault(news.cause, feed.index)
            case Event(status=status) if status is (JobStatus.RUNNING if feed.restart else JobStatus.RESTARTING):
                self.timeline.add(structs.replace(news, worker=feed.index))
                feed.restart = None if feed.restart else news

    def _read_local(self, channels: bool = False) -> None:
        if (member := self._local()) is not None and not self._elsewhere:
            [feed] = self.feeds
            member.observer.borrow(self.remote)
            self.take(feed, member.observer.dispatch(feed.receipt, self.sample_seconds, channels, examined=False))

    def _read(self, channels: bool) -> Observation:
        self._read_local(channels)
        parts = [feed.metrics for feed in self.feeds]
        if self._merged is None or not all(map(is_, parts, self._merged[0])):
            self._merged = parts, merge(self.plan, parts)
        metrics, status = self._merged[1], self._status()
        if self._local() is None:
            remote = merge_remotes([remote_metrics(self.remote), metrics.checkpoints.remote])
            process = merge_processes([self.process.metrics(), metrics.process])
            metrics = replace(metrics, checkpoints=replace(metrics.checkpoints, remote=remote), process=process)
        workers = (
            tuple(feed.worker(None if self._on_sample else status) for feed in self.feeds) if len(parts) > 1 else ()
        )
        metrics = replace(
            metrics, status=status, time_ms=self.clock.now_ms(), uptime_seconds=self._uptime, workers=workers
        )
        preloading = any(feed.examination.preloading for feed in self.feeds)
        return Observation(metrics, {name: self._stats_of(name) for name in metrics.steps}, preloading)

    def _stats_of(self, name: str) -> list[OperatorStats]:
        """One for each subtask. Of a step that makes watermarks, the one that holds them back comes first."""
        step = self.plan.steps[name]
        known = [feed.examination.stats.get(name, []) for feed in self.feeds[: step.node.workers]]
        if step.node.makes_watermarks:
            stats = [each for own in known for each in own] or [_NO_STATS]
            return sorted(stats, key=lambda each: (each.output_watermark == END_OF_TIME, each.idle))
        return [each for own in known for each in (own + [_NO_STATS] * step.parallelism)[: step.parallelism]]

    def _count_subtasks(self) -> int:
        return sum(step.parallelism * step.node.workers for step in self.plan.steps.values())

    def _stretch(self, cost: float) -> float:
        return max(super()._stretch(cost), len(self.feeds) / _MOST_CALLS_A_SECOND)
