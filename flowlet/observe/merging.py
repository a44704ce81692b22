"""Adds figures up: those of a worker's processes one after another, and those of all workers side by side."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from heapq import nsmallest
from typing import Any, TypeVar

from flowlet.checkpoint.history import CheckpointInfo
from flowlet.plan.planner import Plan

from .collect import GREATEST, MOST_SPLITS, SUMMED
from .instruments import UserMetric
from .metrics import (
    CheckpointMetrics,
    ExchangeMetrics,
    JobMetrics,
    ProcessMetrics,
    RemoteMetrics,
    StepMetrics,
    SubtaskMetrics,
)

T = TypeVar("T")

_TOTALS = (
    *("records_in", "records_out", "late", "failed", "dead_lettered", "long_holds"),
    *("busy_seconds", "idle_seconds", "backpressured_seconds", "loop_seconds"),
)
_PROCESS_TOTALS = ("cpu_seconds", "gc_collections", "gc_seconds")
_PROCESS_RECORDS = ("longest_loop_lag_seconds", "longest_gc_pause_seconds")
_EXCHANGE_TOTALS = ("records_sent", "bytes_sent", "loop_seconds")
_REMOTE_TOTALS = ("uploaded_bytes", "downloaded_bytes", "download_bytes")


def add(parts: Sequence[T], summed: Iterable[str], greatest: Iterable[str] = (), **given: Any) -> T:
    """Any other field is that of the first. A None is left out, unless all are."""
    for names, join in ((summed, sum), (greatest, max)):
        for name in names:
            known = [value for part in parts if (value := getattr(part, name)) is not None]
            given[name] = join(known) if known else None
    return replace(parts[0], **given)  # type: ignore[type-var]


def carry(now: JobMetrics, past: JobMetrics) -> JobMetrics:
    """With the totals of a process that has ended, which may have been of another layout."""
    process = add([now.process, past.process], _PROCESS_TOTALS, _PROCESS_RECORDS)
    sent = {each.name: each for each in past.exchanges}
    checkpoints, earlier = now.checkpoints, past.checkpoints
    resumed = checkpoints if earlier.resumed_from is None else earlier
    latest = earlier if checkpoints.last is None else checkpoints
    remotes = [each.remote for each in (checkpoints, earlier) if each.remote is not None]
    counted = [replace(each, rate=each.rate and 0.0) for each in past.user if each.kind != "gauge"]
    return replace(
        now,
        steps={name: _carry_step(step, past.steps.get(name)) for name, step in now.steps.items()},
        checkpoints=add(
            [checkpoints, earlier],
            ("completed", "failed"),
            remote=add(remotes, _REMOTE_TOTALS) if remotes else None,
            **{name: getattr(resumed, name) for name in ("resumed_from", "restored_records")},
            **{name: getattr(latest, name) for name in ("last", "phases", "last_completed_ms")},
        ),
        restarts=now.restarts + past.restarts,
        process=process,
        user=_merge_user([*now.user, *counted]),
        workers=(add([*now.workers, *past.workers], ("records_read", "loop_seconds"), ["last_checkpoint_ms"]),),
        exchanges=tuple(add([e, sent[e.name]], _EXCHANGE_TOTALS) if e.name in sent else e for e in now.exchanges),
    )


def carry_subtasks(subtasks: Sequence[SubtaskMetrics], others: Sequence[SubtaskMetrics]) -> tuple[SubtaskMetrics, ...]:
    """The totals of the others are dealt to them in turn."""
    turns = ([each, *others[index :: len(subtasks)]] for index, each in enumerate(subtasks))
    return tuple(add(parts, _TOTALS, ["longest_hold_seconds"]) if parts[1:] else parts[0] for parts in turns)


def _carry_step(now: StepMetrics, past: StepMetrics | None) -> StepMetrics:
    if past is None:
        return now
    return add([now, past], _TOTALS, ["longest_hold_seconds"], subtasks=carry_subtasks(now.subtasks, past.subtasks))


def merge(plan: Plan, parts: Sequence[JobMetrics]) -> JobMetrics:
    """Of all workers, in their order."""
    first = parts[0]
    if len(parts) == 1:
        return first
    return replace(
        first,
        steps={name: _merge_steps([each.steps[name] for each in parts], plan, name) for name in first.steps},
        checkpoints=_merge_checkpoints([each.checkpoints for each in parts]),
        restarts=sum(each.restarts for each in parts),
        process=merge_processes([each.process for each in parts]),
        user=_merge_user(_in_worker(user, index) for index, each in enumerate(parts) for user in each.user),
        exchanges=tuple(map(_merge_exchanges, zip(*[each.exchanges for each in parts]))),
    )


def merge_infos(infos: Sequence[CheckpointInfo]) -> CheckpointInfo:
    return add(infos, ("state_bytes", "in_flight_records", "in_flight_bytes"), ("id", "duration"))


def merge_processes(parts: Sequence[ProcessMetrics]) -> ProcessMetrics:
    recent = ("loop_lag_seconds", "recent_gc_pause_seconds")
    return add(parts, (*_PROCESS_TOTALS, "memory_bytes"), (*_PROCESS_RECORDS, *recent))


def merge_remotes(parts: Sequence[RemoteMetrics | None]) -> RemoteMetrics | None:
    remotes = [each for each in parts if each is not None]
    return add(remotes, (*_REMOTE_TOTALS, "backlog_bytes", "stored_bytes"), ["problem"]) if remotes else None


def _merge_steps(parts: Sequence[StepMetrics], plan: Plan, name: str) -> StepMetrics:
    if plan.steps[name].node.workers == 1:
        # The others may have combined records for it, or run it in an earlier layout.
        return reduce(_carry_step, [each for each in parts[1:] if each.records_in or each.records_out], parts[0])
    splits = {split.name: split for each in parts for split in each.splits}.values()
    outboxes = [each.outbox for each in parts if each.outbox is not None]
    return add(
        parts,
        (*SUMMED, "backlog"),
        (*GREATEST, "watermark_lag_seconds", "problem"),
        watermark_ms=min((each.watermark_ms for each in parts if each.watermark_ms is not None), default=None),
        subtasks=tuple(subtask for each in parts for subtask in each.subtasks),
        splits=tuple(nsmallest(MOST_SPLITS, splits, lambda s: (s.idle, s.watermark_ms is not None, s.watermark_ms))),
        outbox=add(outboxes, ("bytes", "limit_bytes", "transactions")) if outboxes else None,
    )


def _merge_checkpoints(parts: Sequence[CheckpointMetrics]) -> CheckpointMetrics:
    infos = [each.last for each in parts if each.last]
    attempts = [replace(each.under_way, worker=index) for index, each in enumerate(parts) if each.under_way]
    return add(
        parts,
        ("completed", "failed", "restored_records", "store_bytes"),
        ("resumed_from", "last_completed_ms", "problem"),
        last=merge_infos(infos) if infos else None,
        phases=max((each.phases for each in parts), key=lambda phases: sum(phases.values())),
        under_way=max(attempts, key=lambda attempt: attempt.duration, default=None),
        remote=merge_remotes([each.remote for each in parts]),
    )


def _merge_exchanges(parts: Sequence[ExchangeMetrics]) -> ExchangeMetrics:
    unreachable = tuple(sorted({peer for each in parts for peer in each.unreachable}))
    return add(parts, (*_EXCHANGE_TOTALS, "waiting_bytes", "limit_bytes"), ["fill"], unreachable=unreachable)


def _in_worker(metric: UserMetric, worker: int) -> UserMetric:
    """Only its user knows whether a gauge can be added up."""
    if metric.kind != "gauge":
        return metric
    label = "flowlet_worker" if "worker" in metric.labels else "worker"
    return replace(metric, labels=metric.labels | {label: str(worker)})


def _merge_user(metrics: Iterable[UserMetric]) -> tuple[UserMetric, ...]:
    series: defaultdict[tuple[str, ...], list[UserMetric]] = defaultdict(list)
    for metric in metrics:
        series[metric.name, *metric.labels.values()].append(metric)

    def total(parts: list[UserMetric]) -> UserMetric:
        by_bound = zip(*[each.buckets for each in parts])
        buckets = tuple((counts[0][0], sum(count for _, count in counts)) for counts in by_bound)
        return add(parts, ("value", "rate"), buckets=buckets)

    return tuple(total(parts) if parts[1:] else parts[0] for parts in series.values())
