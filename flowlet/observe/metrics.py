"""A job's figures at one moment."""

from dataclasses import asdict, dataclass, fields

from flowlet.checkpoint.history import CheckpointInfo, History
from flowlet.core.counters import Counters
from flowlet.core.times import END_OF_TIME, START_OF_TIME
from flowlet.plan.planner import Plan
from flowlet.runtime.network import Environment, Network


@dataclass(frozen=True)
class StepMetrics:
    """Totals over a step's subtasks, since the job started."""

    kind: str
    records_in: int
    records_out: int
    late: int
    failed: int
    dead_lettered: int
    queued: int
    """Records in the channels that lead to it."""
    watermark_ms: int | None
    backlog: int | None
    """What a source says it has left to read, in its own unit."""


@dataclass(frozen=True)
class CheckpointMetrics:
    completed: int
    failed: int
    last: CheckpointInfo | None
    resumed_from: int | None
    restored_records: int


@dataclass(frozen=True)
class JobMetrics:
    steps: dict[str, StepMetrics]
    checkpoints: CheckpointMetrics
    restarts: int


def collect_metrics(plan: Plan, environment: Environment, network: Network | None, history: History) -> JobMetrics:
    steps = {name: _step_metrics(name, step.node.kind, environment, network) for name, step in plan.steps.items()}
    checkpoints = CheckpointMetrics(
        history.completed, history.failed, history.last, history.resumed_from, history.restored_records
    )
    return JobMetrics(steps, checkpoints, history.restarts)


def _step_metrics(name: str, kind: str, environment: Environment, network: Network | None) -> StepMetrics:
    subtasks = [asdict(counters) for (step, _), counters in environment.counters.items() if step == name]
    totals = {counter.name: sum(subtask[counter.name] for subtask in subtasks) for counter in fields(Counters)}
    if network is None:
        return StepMetrics(kind, **totals, queued=0, watermark_ms=None, backlog=None)
    reader = network.readers.get(name)
    watermark = min(operator.outputs.watermark for operator in network.operators[name])
    return StepMetrics(
        kind,
        **totals,
        queued=sum(c.queued for c in network.channels.values() if c.id.receiver == name),
        watermark_ms=watermark if START_OF_TIME < watermark < END_OF_TIME else None,
        backlog=sum(reader.backlog.values()) if reader and reader.backlog else None,
    )
