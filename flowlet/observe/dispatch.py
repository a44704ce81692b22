"""What one of a cluster's workers tells its supervisor of itself."""

import os
import socket
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from uuid import uuid4

from flowlet.checkpoint.history import CheckpointRecord
from flowlet.core.rejects import Reject
from flowlet.core.status import JobStatus
from flowlet.operators.stats import OperatorStats
from flowlet.plan.planner import Plan
from flowlet.remote.counters import RemoteCounters
from flowlet.runtime.execution import Execution
from flowlet.state.ledger import StateSize

from .diagnosis.case import Case, Ranked
from .diagnosis.keys import TopKey, top_key
from .diagnosis.workers import in_one_worker
from .folding import exchanges_of, fold, users_steps
from .merging import add
from .metrics import ExchangeMetrics, JobMetrics, WorkerMetrics
from .observer import Incident, Observer
from .timeline import Event

News = CheckpointRecord | Event | Incident | Reject

_SHARE_OF_DIAGNOSING = 0.005


@dataclass
class Examination:
    """A worker's own findings, and what the rules for the whole job need to know of it."""

    findings: list[Ranked] = field(default_factory=list)
    stats: dict[str, list[OperatorStats]] = field(default_factory=dict)
    hot_keys: dict[str, TopKey] = field(default_factory=dict)
    preloading: bool = False


class Dispatch(NamedTuple):
    # It changes with the worker's process, whose totals begin at zero.
    life: str
    # The next call gives it back. Until then the news is repeated, so a reply that is lost loses nothing.
    receipt: str
    metrics: JobMetrics
    news: list[News]
    # None if the last one still holds.
    examination: Examination | None


def as_worker(plan: Plan, metrics: JobMetrics, worker: int) -> JobMetrics:
    """Of a worker's engine, whose exchanges have sent nothing yet."""
    steps = metrics.steps
    itself = WorkerMetrics(
        *(worker, metrics.status, None, None, None, metrics.restarts),
        records_read=sum(step.records_out for step in steps.values() if step.kind == "source"),
        loop_seconds=sum(step.loop_seconds for step in steps.values()),
        state_bytes=sum(step.state_bytes for step in steps.values()),
        waiting_bytes=0,
        last_checkpoint_ms=metrics.checkpoints.last_completed_ms,
        process=metrics.process,
    )
    exchanges = []
    for each in exchanges_of(plan):
        on_loop = steps[each.receive.name].loop_seconds + (0 if each.combined else steps[each.send.name].loop_seconds)
        names = each.name, each.sender.name, each.receiver.name
        exchanges.append(ExchangeMetrics(*names, each.combined, 0, 0, 0, 0, 0.0, on_loop, ()))
    return replace(metrics, steps=fold(plan, steps, worker), workers=(itself,), exchanges=tuple(exchanges))


class WorkerObserver(Observer):
    """Its own figures are those of the divided plan. Those that it dispatches are of the user's steps."""

    def begin(self) -> None:
        self._life, self._receipt = uuid4().hex, ""
        # By their ids, which they keep while they are held here.
        self._known: dict[int, News] = {}
        self._offered = self._known
        # What the exchanges of earlier runs have sent.
        self._records_sent: Counter[str] = Counter()
        self._bytes_sent: Counter[str] = Counter()
        self._examined: tuple[JobStatus | None, float] = None, 0.0
        super().begin()

    def follow(self, execution: Execution) -> None:
        for end in self.execution.exchanges.outgoing.values() if self.execution else ():
            self._records_sent[end.step] += end.sent_records
            self._bytes_sent[end.step] += end.sent_bytes
        super().follow(execution)

    def borrow(self, remote: RemoteCounters) -> None:
        """Those of a store that its supervisor has opened."""
        self.remote = remote

    def dispatch(self, receipt: str, sample_seconds: float, channels: bool = False, examined: bool = True) -> Dispatch:
        self.sample_seconds = sample_seconds
        if receipt == self._receipt:
            self._known = self._offered
        history = self.history()
        happened: list[News] = [*history.checkpoints, *history.timeline, *history.exceptions, *history.dead_letters]
        self._receipt, self._offered = uuid4().hex, {id(each): each for each in happened}
        news = [each for each in happened if id(each) not in self._known]
        metrics = self.metrics(channels=channels)
        if history.samples:  # The supervisor's samples fall between the worker's, and must miss no peak.
            recent = ("loop_lag_seconds", "recent_gc_pause_seconds")
            metrics = replace(metrics, process=add([metrics.process, history.samples[-1].process], (), recent))
        metrics = self._with_exchanges(as_worker(self.plan, metrics, self.plan.graph.share.worker))
        return Dispatch(self._life, self._receipt, metrics, news, self._examine(metrics.status) if examined else None)

    def _with_exchanges(self, metrics: JobMetrics) -> JobMetrics:
        ends = self.execution.exchanges if self.execution else None
        outgoing, incoming = (ends.outgoing.values(), ends.incoming.values()) if ends else ((), ())
        exchanges = []
        for exchange, figures in zip(exchanges_of(self.plan), metrics.exchanges):
            step = exchange.send.name
            own = [end for end in outgoing if end.step == step]
            figures = replace(
                figures,
                records_sent=self._records_sent[step] + sum(end.sent_records for end in own),
                bytes_sent=self._bytes_sent[step] + sum(end.sent_bytes for end in own),
                waiting_bytes=sum(end.bytes for end in own),
                limit_bytes=sum(end.limit_bytes for end in own),
                fill=min(1.0, max((end.bytes / end.limit_bytes for end in own), default=0.0)),
                unreachable=tuple(end.peer for end in incoming if end.step == step and end.unreachable),
            )
            exchanges.append(figures)
        waiting = sum(each.waiting_bytes for each in exchanges)
        itself = replace(metrics.workers[0], host=socket.gethostname(), pid=os.getpid(), waiting_bytes=waiting)
        return replace(metrics, workers=(itself,), exchanges=tuple(exchanges))

    def _examine(self, status: JobStatus) -> Examination | None:
        """Once for each sample, unless that would cost too much, and whenever its status has changed."""
        before, due = self._examined
        if status is before and time.perf_counter() < due:
            return None
        cpu, case, steps = time.thread_time(), Case(self), users_steps(self.plan)
        tops = {name: top_key(case, name) for name, step in steps.items() if step.divided == "by key"}
        examination = Examination(
            in_one_worker(case),
            {name: list(map(_portable, case.stats(name))) for name in steps},
            {name: top for name, top in tops.items() if top is not None and top.hot},
            case.preloading,
        )
        pause = max(0.8 * self.sample_seconds, (time.thread_time() - cpu) / _SHARE_OF_DIAGNOSING)
        self._examined = status, time.perf_counter() + min(pause, 5 * self.sample_seconds)
        return examination


def _portable(stats: OperatorStats) -> OperatorStats:
    """Without the user's keys and functions."""
    rules = stats.event_time and stats.event_time._replace(selector=None, tz=None, format=None)
    return stats._replace(state=StateSize(), keys=None, event_time=rules, splits=())
