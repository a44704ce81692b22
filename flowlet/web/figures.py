"""A job and its steps as the API shows them now. Fields are listed by name, since each is a promise."""

import math
from dataclasses import asdict
from operator import attrgetter
from typing import Any

from flowlet.core.status import JobStatus
from flowlet.job.control import JobControl
from flowlet.observe.folding import Exchange, exchanges_of, last_steps, users_steps
from flowlet.observe.metrics import CheckpointMetrics, JobMetrics, StepMetrics
from flowlet.observe.rates import Rates, rates, sample_before
from flowlet.operators.outputs import MAIN
from flowlet.plan.planner import Edge, Plan

from .responses import to_id

Json = dict[str, Any]

RATE_SECONDS = 5
LIVE = (JobStatus.RUNNING, JobStatus.UNHEALTHY, JobStatus.STOPPING)

_RATES = ("records_in", "records_out", "late", "failed", "busy", "idle", "backpressured")
_FIGURES = (
    *("records_in", "records_out", "late", "failed", "dead_lettered", "calls", "longest_hold_seconds"),
    *("queued", "capacity", "fill", "watermark_ms", "state_keys", "state_bytes"),
)
_WORKER = (
    *("index", "status", "problem", "host", "pid", "restarts"),
    *("records_read", "state_bytes", "waiting_bytes", "last_checkpoint_ms"),
)
_CPU = "process.cpu_seconds"
_EXCHANGE = (
    *("name", "sender", "receiver", "combined", "records_sent", "bytes_sent"),
    *("waiting_bytes", "limit_bytes", "fill", "unreachable"),
)
_REMOTE = ("url", "uploaded_bytes", "backlog_bytes", "stored_bytes", "downloaded_bytes", "download_bytes", "problem")


def pick(source: object, *names: str) -> Json:
    return {name: getattr(source, name) for name in names}


class Present:
    """One snapshot of a job, with the rates that led up to it."""

    def __init__(self, job: JobControl) -> None:
        self._job = job
        self._now = now = job.metrics(channels=False)
        self._history = job.history()
        self._event = self._history.timeline[-1] if self._history.timeline else None
        self._earlier = sample_before(RATE_SECONDS, now, self._history.samples)
        self._rates = rates(self._earlier, now) if job.status in LIVE else None

    def summary(self) -> Json:
        job, now = self._job, self._now
        steps, plan = now.steps.values(), job.plan
        skipping = [step for name, step in now.steps.items() if plan.steps[name].node.on_error == "skip"]
        return {
            "id": to_id(job.name),
            "status": job.status,
            **pick(now, "name", "time_ms", "uptime_seconds", "restarts"),
            "workers": job.plan.graph.share.workers,
            "status_since_ms": self._event and self._event.time_ms,
            "status_reason": self._event and self._event.cause,
            "timed_out": self._event is not None and self._event.timed_out,
            "progress": self._progress(),
            "findings": [pick(finding, "step", "problem", "evidence", "advice") for finding in job.diagnose()],
            **throughput(job.plan, now),
            "late": sum(step.late for step in steps),
            "dead_lettered": sum(step.dead_lettered for step in steps),
            "skipped": sum(step.failed for step in skipping),
            "exceptions": len(self._history.exceptions),
            "state_bytes": sum(step.state_bytes for step in steps),
            "watermark_lag_seconds": greatest_lag(now),
            "rates": self._job_rates(),
            "checkpoints": None if job.settings.checkpoints is None else _checkpoints(now.checkpoints),
        }

    def graph(self) -> Json:
        steps = users_steps(self._job.plan)
        crossings = {each.receive: each for each in exchanges_of(self._job.plan)}
        edges = [_edge(edge, crossings.get(edge.sender)) for step in steps.values() for edge in step.inputs]
        return {"steps": [self._step(name) for name in steps], "edges": edges}

    def workers(self) -> Json:
        earlier, now = self._earlier, self._now
        seconds = now.uptime_seconds - earlier.uptime_seconds if self._rates else 0

        def per_second(before: object, after: object, **paths: str) -> Json | None:
            gains = {name: attrgetter(path)(after) - attrgetter(path)(before) for name, path in paths.items()}
            return {name: gain / seconds for name, gain in gains.items()} if seconds else None

        workers = [
            pick(each, *_WORKER)
            | pick(each.process, "memory_bytes", "loop_lag_seconds")
            | {"rates": per_second(then, each, records_read="records_read", busy="loop_seconds", cpu=_CPU)}
            for then, each in zip(earlier.workers, now.workers)
        ]
        exchanges = [
            pick(each, *_EXCHANGE)
            | {"from": to_id(each.sender), "to": to_id(each.receiver)}
            | {"rates": per_second(then, each, records_sent="records_sent", bytes_sent="bytes_sent")}
            for then, each in zip(earlier.exchanges, now.exchanges)
        ]
        return {"workers": workers, "exchanges": exchanges}

    def step_in_full(self, name: str) -> Json:
        step = self._now.steps[name]
        by_index = dict(enumerate(self._rates[name].subtasks)) if self._rates else {}
        return self._step(name) | {
            "subtasks": [
                pick(each, "index", "worker", *_FIGURES) | {"rates": _rates(by_index.get(each.index))}
                for each in step.subtasks
            ],
            # Not under "name", which is never masked: a split may be a URL.
            "splits": [{"split": each.name, **pick(each, "watermark_ms", "idle", "backlog")} for each in step.splits],
            "outbox": step.outbox and pick(step.outbox, "bytes", "limit_bytes", "transactions"),
        }

    def user_metrics(self) -> list[Json]:
        return [
            pick(metric, "name", "kind", "help", "labels", "value", "rate")
            | {"count": metric.buckets[-1][1] if metric.buckets else None}
            for metric in self._now.user
        ]

    def _step(self, name: str) -> Json:
        step = self._now.steps[name]
        return {
            "id": to_id(name),
            "name": name,
            "task": to_id(step.chain),
            "parallelism": self._job.plan.steps[name].parallelism,
            "workers": self._job.plan.steps[name].node.workers,
            **pick(step, "kind", *_FIGURES, "watermark_lag_seconds", "backlog", "problem"),
            "rates": _rates(self._rates[name] if self._rates else None),
        }

    def _progress(self) -> Json | None:
        """Of a stop or a savepoint. Both wait until no record is on its way."""
        saving = next((each for each in self._history.savepoints if each.duration is None), None)
        if self._job.status is JobStatus.STOPPING and self._event is not None:
            left = self._job.stop_request.seconds_left
            action, since_ms, seconds_left = "stop", self._event.time_ms, max(0.0, left) if left < math.inf else None
        elif saving is not None:
            action, since_ms, seconds_left = "savepoint", saving.time_ms, None
        else:
            return None
        waiting = {name: records for name, step in self._now.steps.items() if (records := _on_their_way(step))}
        return {
            "action": action,
            "started_ms": since_ms,
            "seconds_left": seconds_left,
            "in_flight_records": sum(waiting.values()),
            # Of the steps that have much before them, the last holds the others back.
            "waits_for": next((name for name in reversed(waiting) if 2 * waiting[name] >= max(waiting.values())), None),
        }

    def _job_rates(self) -> Json | None:
        return self._rates and job_rates(self._job.plan, self._earlier, self._now)


def throughput(plan: Plan, sample: JobMetrics) -> dict[str, int]:
    """What the sources have read, what the last steps have taken, and what any step has failed on.

    `delivered` is `records_out` without the dead letters, and without what a last step gave up.
    """
    last = {step.name: sample.steps[step.name] for step in last_steps(plan)}
    ends = last.keys() | {name for name, step in users_steps(plan).items() if not step.outputs}
    return {
        "records_in": sum(step.records_out for step in sample.steps.values() if step.kind == "source"),
        "records_out": sum(sample.steps[name].records_in for name in ends),
        "delivered": sum(max(0, step.records_in - step.failed) for step in last.values()),
        "failed": sum(step.failed for step in sample.steps.values()),
    }


def job_rates(plan: Plan, earlier: JobMetrics, later: JobMetrics) -> dict[str, float]:
    seconds = later.uptime_seconds - earlier.uptime_seconds
    per_second = 1 / seconds if seconds > 0 else 0.0
    before, after = throughput(plan, earlier), throughput(plan, later)
    waited = max(
        now.backpressured_seconds - then.backpressured_seconds
        for name, step in later.steps.items()
        if step.chain == name
        for then, now in zip(earlier.steps[name].subtasks, step.subtasks)
    )
    # A record counts as delivered when a sink takes it, and no longer once the write has failed.
    counts = {name: max(0, after[name] - before[name]) * per_second for name in after}
    return counts | {"backpressured": min(1.0, waited * per_second)}


def greatest_lag(sample: JobMetrics) -> float | None:
    lags = (step.watermark_lag_seconds for step in sample.steps.values())
    return max((lag for lag in lags if lag is not None), default=None)


def _on_their_way(step: StepMetrics) -> int:
    """An async step has taken more records than it has calls for. After a restart this is only about right."""
    is_async = step.calls and step.kind in ("map_async", "for_each")
    return step.queued + max(step.calls, step.records_in - step.records_out - step.failed if is_async else 0)


def _rates(found: Rates | None) -> Json | None:
    return None if found is None else pick(found, *_RATES)


def _edge(edge: Edge, exchange: Exchange | None) -> Json:
    """An exchange is one edge, from the step before it to the step behind it."""
    first, routed = (exchange.send.inputs[0], exchange.receive.inputs[0]) if exchange else (edge, edge)
    return {
        "from": to_id(first.sender.name),
        "to": to_id(edge.receiver.name),
        "port": None if first.tap.port == MAIN else first.tap.port,
        "routing": routed.routing,
        "chained": edge.chained and exchange is None,
        "exchange": exchange and exchange.name,
    }


def _checkpoints(metrics: CheckpointMetrics) -> Json:
    counts = pick(metrics, "completed", "failed", "last_completed_ms", "resumed_from", "store_bytes", "problem")
    return counts | {
        "last": metrics.last and asdict(metrics.last),
        "remote": metrics.remote and pick(metrics.remote, *_REMOTE),
    }
