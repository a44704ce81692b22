"""What happened between two snapshots of one job."""

from dataclasses import dataclass

from .metrics import Figures, JobMetrics, StepMetrics


@dataclass(frozen=True, slots=True)
class Rates:
    """Records a second, and shares of the time from 0 to 1."""

    records_in: float
    records_out: float
    late: float
    failed: float
    busy: float
    idle: float
    backpressured: float
    loop: float


@dataclass(frozen=True, slots=True)
class StepRates(Rates):
    """Subtasks take turns on one loop, so a step is as busy as its busiest one or as their share of the loop.

    With several workers, that is the loop of which it has the greatest share.
    """

    subtasks: tuple[Rates, ...]


def rates(earlier: JobMetrics, later: JobMetrics) -> dict[str, StepRates]:
    """By step. If no time has passed, every step is idle."""
    seconds = later.uptime_seconds - earlier.uptime_seconds
    per_second = 1 / seconds if seconds > 0 else 0.0
    return {name: _step_rates(earlier.steps[name], step, per_second) for name, step in later.steps.items()}


def _step_rates(before: StepMetrics, after: StepMetrics, per_second: float) -> StepRates:
    subtasks = tuple(_rates(*pair, per_second) for pair in zip(before.subtasks, after.subtasks))
    whole = _rates(before, after, per_second)
    loops = dict.fromkeys((subtask.worker for subtask in after.subtasks), 0.0)
    for subtask, its in zip(after.subtasks, subtasks):
        loops[subtask.worker] += its.loop
    loop = whole.loop if len(loops) == 1 else min(1.0, max(loops.values()))
    busy = max(loop, *(subtask.busy for subtask in subtasks))
    backpressured = min(1 - busy, max(subtask.backpressured for subtask in subtasks))
    counts = whole.records_in, whole.records_out, whole.late, whole.failed
    return StepRates(*counts, busy, max(0.0, 1 - busy - backpressured), backpressured, loop, subtasks)


def _rates(before: Figures, after: Figures, per_second: float) -> Rates:
    busy = min(1.0, (after.busy_seconds - before.busy_seconds) * per_second)
    backpressured = min(1 - busy, (after.backpressured_seconds - before.backpressured_seconds) * per_second)
    return Rates(
        (after.records_in - before.records_in) * per_second,
        (after.records_out - before.records_out) * per_second,
        (after.late - before.late) * per_second,
        (after.failed - before.failed) * per_second,
        busy,
        max(0.0, 1 - busy - backpressured),
        backpressured,
        min(1.0, (after.loop_seconds - before.loop_seconds) * per_second),
    )


def sample_before(seconds: float, now: JobMetrics, samples: list[JobMetrics]) -> JobMetrics:
    """The newest sample at least so much older than `now`, or else the oldest, or else `now`."""
    older = (sample for sample in reversed(samples) if now.uptime_seconds - sample.uptime_seconds >= seconds)
    return next(older, samples[0] if samples else now)
