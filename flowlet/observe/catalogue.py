"""Every metric that reporters send. A test compares docs/reference/metrics.md with it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from flowlet.core.status import JobStatus

from .instruments import UserMetric
from .metrics import JobMetrics

Scope = Literal["job", "status", "phase", "step", "subtask", "split", "worker", "exchange", "user"]
MetricKind = Literal["counter", "gauge", "histogram"]


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    kind: MetricKind
    unit: str
    scope: Scope
    meaning: str
    # From a subject of its scope. None if that has no such figure.
    _read: Callable[[Any], float | None] = field(default=lambda subject: None, repr=False, compare=False)


def subjects(metrics: JobMetrics, scope: Scope) -> Iterator[tuple[dict[str, str], object]]:
    """What a scope's metrics are read from, each with its labels."""
    # Not "job", which Prometheus keeps for the scrape's own name.
    job = {"job_name": metrics.name}
    if scope == "job":
        yield job, metrics
    elif scope == "status":
        yield from ((job | {"status": status.value}, status is metrics.status) for status in JobStatus)
    elif scope == "phase":
        for phase, seconds in metrics.checkpoints.phases.items():
            if phase != "upload" or metrics.checkpoints.remote is not None:
                yield job | {"phase": phase}, seconds
    elif scope == "worker":
        yield from ((job | {"worker": str(worker.index)}, worker) for worker in metrics.workers)
    elif scope == "exchange":
        yield from ((job | {"exchange": exchange.name}, exchange) for exchange in metrics.exchanges)
    else:
        for name, step in metrics.steps.items():
            labels = job | {"step": name}
            if scope == "step":
                yield labels, step
            elif scope == "subtask":
                yield from ((labels | {"subtask": str(subtask.index)}, subtask) for subtask in step.subtasks)
            else:
                yield from ((labels | {"split": split.name}, split) for split in step.splits)


def _at(path: str, divisor: int = 1) -> Callable[[Any], float | None]:
    """Reads a dotted path, any part of which may be None."""
    getters = [attrgetter(part) for part in path.split(".")]

    def read(subject: Any) -> float | None:
        for get in getters:
            if (subject := get(subject)) is None:
                return None
        figure: float = subject + 0 if divisor == 1 else subject / divisor  # A bool becomes an int.
        return figure

    return read


def _counter(scope: Scope, name: str, unit: str, meaning: str, path: str = "") -> Metric:
    return Metric(name, "counter", unit, scope, meaning, _at(path or name))


def _gauge(scope: Scope, name: str, unit: str, meaning: str, path: str = "") -> Metric:
    return Metric(name, "gauge", unit, scope, meaning, _at(path or name, 1000 if path.endswith("_ms") else 1))


# fmt: off
CATALOGUE: tuple[Metric, ...] = (
    _counter("subtask", "records_in", "records", "Records taken."),
    _counter("subtask", "records_out", "records", "Records emitted, or for a sink written."),
    _counter("subtask", "records_late", "records", "Records that came behind the watermark.", "late"),
    _counter("subtask", "records_failed", "records", "Records that raised an error.", "failed"),
    _counter("subtask", "records_dead_lettered", "records", "Failed records sent to the dead letters.",
             "dead_lettered"),
    _counter("subtask", "busy_seconds", "seconds", "Time running its own code, or waiting for a call of the user's."),
    _counter("subtask", "idle_seconds", "seconds", "Time neither busy nor backpressured."),
    _counter("subtask", "backpressured_seconds", "seconds", "Time without room in an output channel."),
    _counter("subtask", "loop_seconds", "seconds", "Time holding the event loop."),
    _counter("subtask", "long_holds", "", "Times that it held the event loop for more than 50 ms."),
    _gauge("subtask", "longest_hold_seconds", "seconds", "The longest that it has held the event loop."),
    _gauge("subtask", "calls_in_flight", "", "Async calls, writes or commits that it waits for.", "calls"),
    _gauge("subtask", "queued_records", "records", "Records in its input channels.", "queued"),
    _gauge("subtask", "channel_capacity_records", "records", "What its input channels hold together.", "capacity"),
    _gauge("subtask", "channel_fill_ratio", "0 to 1", "The fill of its fullest input channel.", "fill"),
    _gauge("subtask", "watermark_timestamp_seconds", "epoch seconds", "The watermark that it has passed on.",
           "watermark_ms"),
    _gauge("subtask", "state_keys", "entries", "Entries of keyed state in memory, estimated."),
    _gauge("subtask", "state_bytes", "bytes", "The memory that they take, estimated."),
    _gauge("subtask", "state_on_disk", "0 or 1", "Whether further entries are only in the store."),

    _gauge("step", "watermark_lag_seconds", "seconds", "How far its watermark is behind the clock."),
    _gauge("step", "source_backlog", "the source's", "Source lag: what is left to read.", "backlog"),
    _gauge("step", "outbox_bytes", "bytes", "A transactional sink's output that is not yet published.",
           "outbox.bytes"),
    _gauge("step", "outbox_transactions", "", "Its sealed transactions that are not yet published.",
           "outbox.transactions"),
    Metric("step_unhealthy", "gauge", "0 or 1", "step", "Whether its connector reports a problem.",
           lambda step: int(step.problem is not None)),

    _gauge("split", "split_backlog", "the source's", "What is left to read of a file or partition.", "backlog"),
    _gauge("split", "split_watermark_timestamp_seconds", "epoch seconds", "Its own watermark.", "watermark_ms"),
    _gauge("split", "split_idle", "0 or 1", "Whether the watermark has stopped waiting for it.", "idle"),

    _counter("job", "checkpoints_completed", "", "Checkpoints completed.", "checkpoints.completed"),
    _counter("job", "checkpoints_failed", "", "Checkpoints that failed or timed out.", "checkpoints.failed"),
    _gauge("job", "checkpoint_timestamp_seconds", "epoch seconds", "When the last checkpoint completed.",
           "checkpoints.last_completed_ms"),
    _gauge("job", "checkpoint_duration_seconds", "seconds", "How long it took.", "checkpoints.last.duration"),
    Metric("checkpoint_phase_seconds", "gauge", "seconds", "phase",
           "Its time in each phase: queue, align, encode, write and, with a remote, upload.", float),
    _gauge("job", "checkpoint_state_bytes", "bytes", "The state that it wrote.", "checkpoints.last.state_bytes"),
    _gauge("job", "checkpoint_in_flight_bytes", "bytes", "The records in flight that it wrote.",
           "checkpoints.last.in_flight_bytes"),
    _gauge("job", "checkpoint_in_flight_records", "records", "The records in flight that it holds.",
           "checkpoints.last.in_flight_records"),
    _gauge("job", "store_bytes", "bytes", "What the store takes on disk.", "checkpoints.store_bytes"),

    _counter("job", "remote_uploaded_bytes", "bytes", "What it has uploaded to its remote.",
             "checkpoints.remote.uploaded_bytes"),
    _gauge("job", "remote_backlog_bytes", "bytes", "What waits for an upload, estimated.",
           "checkpoints.remote.backlog_bytes"),
    _gauge("job", "remote_stored_bytes", "bytes", "What the remote holds.", "checkpoints.remote.stored_bytes"),
    _gauge("job", "remote_download_bytes", "bytes", "What the start has to download in all.",
           "checkpoints.remote.download_bytes"),
    _gauge("job", "remote_downloaded_bytes", "bytes", "How much of that it has.",
           "checkpoints.remote.downloaded_bytes"),

    Metric("status", "gauge", "0 or 1", "status", "1 for the status that the job has.", int),
    _gauge("job", "uptime_seconds", "seconds", "Time since the job started."),
    _counter("job", "restarts", "", "Restarts after a failure."),

    _gauge("job", "loop_lag_seconds", "seconds", "The most that the event loop was late within the last second.",
           "process.loop_lag_seconds"),
    _gauge("job", "longest_loop_lag_seconds", "seconds", "The most that it has been late.",
           "process.longest_loop_lag_seconds"),
    _counter("job", "gc_collections", "", "Garbage collections in the process.", "process.gc_collections"),
    _counter("job", "gc_pause_seconds", "seconds", "Time spent in them.", "process.gc_seconds"),
    _gauge("job", "longest_gc_pause_seconds", "seconds", "The longest of them.", "process.longest_gc_pause_seconds"),
    _counter("job", "cpu_seconds", "seconds", "CPU time of the process, over all threads.", "process.cpu_seconds"),
    _gauge("job", "memory_bytes", "bytes", "Resident memory of the process, on Linux.", "process.memory_bytes"),

    Metric("worker_missing", "gauge", "0 or 1", "worker", "Whether it has died, is silent or restarts.",
           lambda worker: int(worker.problem is not None)),
    _counter("worker", "worker_restarts", "", "Its restarts, within its process or in a new one.", "restarts"),
    _counter("worker", "worker_records_read", "records", "Records that its sources have read.", "records_read"),
    _counter("worker", "worker_loop_seconds", "seconds", "Time that its steps and exchanges held its event loop.",
             "loop_seconds"),
    _counter("worker", "worker_cpu_seconds", "seconds", "CPU time of its process.", "process.cpu_seconds"),
    _gauge("worker", "worker_memory_bytes", "bytes", "Resident memory of its process.", "process.memory_bytes"),
    _gauge("worker", "worker_loop_lag_seconds", "seconds", "The most that its event loop was recently late.",
           "process.loop_lag_seconds"),
    _gauge("worker", "worker_state_bytes", "bytes", "Its keyed state in memory, estimated.", "state_bytes"),
    _gauge("worker", "worker_waiting_bytes", "bytes", "What it keeps for other workers.", "waiting_bytes"),
    _gauge("worker", "worker_checkpoint_timestamp_seconds", "epoch seconds", "When its last checkpoint completed.",
           "last_checkpoint_ms"),

    _counter("exchange", "exchange_sent_records", "records", "Records or partial results sent to other workers.",
             "records_sent"),
    _counter("exchange", "exchange_sent_bytes", "bytes", "What those have acknowledged.", "bytes_sent"),
    _gauge("exchange", "exchange_waiting_bytes", "bytes", "What they have yet to acknowledge.", "waiting_bytes"),
    _gauge("exchange", "exchange_limit_bytes", "bytes", "The limits of all pairs of workers together.", "limit_bytes"),
    _gauge("exchange", "exchange_fill_ratio", "0 to 1", "The fill of the pair that is nearest to its limit.", "fill"),
    _counter("exchange", "exchange_loop_seconds", "seconds", "Time that it held the workers' event loops.",
             "loop_seconds"),
    Metric("exchange_unreachable_workers", "gauge", "", "exchange", "Workers from which another cannot fetch.",
           lambda exchange: len(exchange.unreachable)),
)
# fmt: on


class Reading(NamedTuple):
    """One number. A histogram has several, whose names end in `_bucket`, `_sum` and `_count`."""

    name: str
    labels: dict[str, str]
    value: float
    metric: Metric
    increase: float | None = None
    """In a Report: what a counter or histogram has gained since the last one that succeeded."""


def readings(metrics: JobMetrics) -> Iterator[Reading]:
    found: dict[Scope, list[tuple[dict[str, str], Any]]] = {}
    for metric in CATALOGUE:
        if metric.scope not in found:
            found[metric.scope] = list(subjects(metrics, metric.scope))
        for labels, subject in found[metric.scope]:
            if (value := metric._read(subject)) is not None:
                yield Reading(metric.name, labels, value, metric)
    for user in metrics.user:
        yield from user_readings(metrics.name, user)


def user_readings(job: str, user: UserMetric) -> Iterator[Reading]:
    labels = {"job_name": job} | user.labels
    # The prefix keeps them apart from flowlet's own, present and future.
    name, meaning = f"user_{user.name}", user.help or user.name
    metric = Metric(name, "counter" if user.kind == "meter" else user.kind, "", "user", meaning)
    if user.kind == "histogram":
        for bound, count in user.buckets:
            yield Reading(f"{name}_bucket", labels | {"le": "+Inf" if bound == inf else repr(bound)}, count, metric)
        yield Reading(f"{name}_sum", labels, user.value, metric)
        yield Reading(f"{name}_count", labels, user.buckets[-1][1], metric)
    else:
        yield Reading(name, labels, user.value, metric)
    if user.rate is not None:
        rate = Metric(f"{name}_per_second", "gauge", "", "user", meaning)
        yield Reading(rate.name, labels, user.rate, rate)
