"""Reads the figures of steps, channels and checkpoints off a running job."""

from heapq import nsmallest
from itertools import islice
from pathlib import Path
from typing import Any

from flowlet.checkpoint.history import CheckpointHistory
from flowlet.core.counters import Counters
from flowlet.core.times import END_OF_TIME, START_OF_TIME
from flowlet.delivery.outbox import Outbox
from flowlet.operators.stats import OperatorStats
from flowlet.plan.planner import Plan, Step
from flowlet.remote.counters import RemoteCounters
from flowlet.runtime.channel import Channel
from flowlet.runtime.environment import Environment
from flowlet.runtime.execution import Execution
from flowlet.state.ledger import StateSize

from .metrics import (
    ChannelMetrics,
    CheckpointMetrics,
    OutboxMetrics,
    RemoteMetrics,
    SplitMetrics,
    StepMetrics,
    SubtaskMetrics,
)

MOST_SPLITS = 256

_COUNTED = (
    *("records_in", "records_out", "late", "failed", "dead_lettered", "long_holds", "calls"),
    *("busy_seconds", "idle_seconds", "loop_seconds"),
)
SUMMED = (*_COUNTED, "backpressured_seconds", "queued", "capacity", "state_keys", "state_bytes")
GREATEST = ("longest_hold_seconds", "recent_hold_seconds", "fill", "state_on_disk")


class StepReader:
    """For one snapshot."""

    def __init__(self, environment: Environment, execution: Execution | None, now_ms: int, uptime: float) -> None:
        operators = execution.operators if execution else {}
        self.stats = {name: [operator.stats() for operator in subtasks] for name, subtasks in operators.items()}
        self._counters = environment.counters
        self._execution = execution
        self._now_ms = now_ms
        self._uptime = uptime

    def steps(self, plan: Plan) -> dict[str, StepMetrics]:
        heads = {step.name: head.name for head in plan.heads for step in head.chain}
        return {name: self._step(step, heads[name]) for name, step in plan.steps.items()}

    def _step(self, step: Step, head: str) -> StepMetrics:
        name, execution, connector = step.name, self._execution, step.node.connector
        stats = self.stats.get(name, [])
        width = step.parallelism
        while (name, width) in self._counters:  # Restored records may have needed more subtasks for a while.
            width += 1
        subtasks = tuple(
            self._subtask(name, head, index, stats[index] if index < len(stats) else None) for index in range(width)
        )
        totals: dict[str, Any] = {field: sum([getattr(each, field) for each in subtasks]) for field in SUMMED}
        totals |= {field: max([getattr(each, field) for each in subtasks]) for field in GREATEST}
        watermark = _finite(min([each.output_watermark for each in stats], default=START_OF_TIME))
        reader, shared = (execution.readers.get(name), execution.shared[name]) if execution else (None, None)
        outbox = shared if isinstance(shared, Outbox) else None
        backlog = reader.progress.backlog if reader else {}
        return StepMetrics(
            **totals,
            watermark_ms=watermark,
            kind=step.node.kind,
            chain=head,
            subtasks=subtasks,
            watermark_lag_seconds=None if watermark is None else (self._now_ms - watermark) / 1000,
            backlog=sum(backlog.values()) if backlog else None,
            splits=self._splits(stats[0], backlog) if reader else (),
            outbox=OutboxMetrics(outbox.bytes, outbox.limit_bytes, len(outbox.transactions)) if outbox else None,
            problem=None if connector is None or execution is None else connector.problem,
        )

    def _subtask(self, step: str, head: str, index: int, stats: OperatorStats | None) -> SubtaskMetrics:
        counters = self._counters.get((step, index)) or Counters()
        backpressured = self._counters.get((head, index), counters).backpressured_seconds
        counters.book_idle(self._uptime - counters.busy_seconds - backpressured)
        channels = self._execution.channels_into(step, index) if self._execution and stats else []
        keys, size, on_disk, *_ = stats.state if stats else StateSize()
        return SubtaskMetrics(
            **{field: getattr(counters, field) for field in _COUNTED},
            backpressured_seconds=backpressured,
            longest_hold_seconds=max(counters.earlier_hold, counters.recent_hold),
            recent_hold_seconds=counters.recent_hold,
            queued=sum([channel.records for channel in channels]),
            capacity=sum([channel.capacity for channel in channels]),
            fill=max(map(_fill, channels), default=0.0),
            watermark_ms=_finite(stats.output_watermark) if stats else None,
            state_keys=keys,
            state_bytes=size,
            state_on_disk=on_disk,
            index=index,
        )

    def _splits(self, source: OperatorStats, backlog: dict[str, int]) -> tuple[SplitMetrics, ...]:
        if source.event_time is None:
            known = islice(backlog.items(), MOST_SPLITS)
            return tuple(SplitMetrics(name, None, False, amount, None) for name, amount in known)
        active_first = nsmallest(MOST_SPLITS, source.splits, lambda s: (s[1].idle_since_ms is not None, s[1].watermark))
        return tuple(
            SplitMetrics(
                name,
                _finite(split.watermark),
                split.idle_since_ms is not None,
                backlog.get(name),
                max(0, self._now_ms - split.last_heard.wall_ms) / 1000,
            )
            for name, split in active_first
        )


def channel_metrics(channel: Channel) -> ChannelMetrics:
    name = channel.id
    return ChannelMetrics(
        *(name.sender, name.sender_subtask, name.port, name.receiver, name.receiver_subtask),
        *(channel.queued, channel.capacity, _fill(channel), _finite(channel.watermark), channel.idle),
    )


def checkpoint_metrics(
    history: CheckpointHistory, store_file: Path | None, remote: RemoteCounters
) -> CheckpointMetrics:
    last, attempt = history.last_record, history.attempt
    if attempt is not None:
        attempt.enter()
    return CheckpointMetrics(
        completed=history.completed,
        failed=history.failed,
        last=history.last,
        resumed_from=history.resumed_from,
        restored_records=history.restored_records,
        phases=last.phases if last else {},
        last_completed_ms=last.started_ms + round(last.duration * 1000) if last else None,
        under_way=attempt.record() if attempt else None,
        problem=history.problem,
        store_bytes=None if store_file is None else _bytes_on_disk(store_file),
        remote=remote_metrics(remote),
    )


def remote_metrics(remote: RemoteCounters) -> RemoteMetrics | None:
    if remote.name is None:
        return None
    sizes = remote.uploaded_bytes, remote.backlog_bytes, remote.stored_bytes
    return RemoteMetrics(remote.name, *sizes, remote.downloaded_bytes, remote.download_bytes, remote.problem)


def _bytes_on_disk(path: Path) -> int | None:
    try:
        return path.stat().st_blocks * 512  # Not its length: the file is sparse.
    except OSError:
        return None


def _fill(channel: Channel) -> float:
    if not channel.credit:
        return 1.0
    return max(channel.queued / channel.capacity, channel.queued_bytes / channel.capacity_bytes)


def _finite(watermark: int) -> int | None:
    return watermark if START_OF_TIME < watermark < END_OF_TIME else None
