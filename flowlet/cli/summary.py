"""What the worker says of a job's figures in plain text."""

from flowlet.job.job import Job
from flowlet.observe.metrics import JobMetrics


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def columns(rows: list[list[str]]) -> list[str]:
    """Names on the left, and figures on the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    return ["  ".join([name.ljust(first), *map(str.rjust, figures, widths)]) for name, *figures in rows]


def progress_line(metrics: JobMetrics) -> str:
    read = sum(step.records_out for step in metrics.steps.values() if step.kind == "source")
    written = sum(step.records_out for step in metrics.steps.values() if step.kind == "sink")
    queued = sum(step.queued for step in metrics.steps.values())
    return f"{read:,} read, {written:,} written, {queued:,} queued"


def summary(job: Job, seconds: float) -> str:
    metrics = job.metrics()
    rows = [["step", "in", "out", "late", "failed"]]
    for name, step in metrics.steps.items():
        rows.append([printable(name), *(f"{n:,}" for n in (step.records_in, step.records_out, step.late, step.failed))])
    lines = columns(rows)
    checkpoints = metrics.checkpoints
    if checkpoints.resumed_from is not None:
        lines.append(
            f"resumed from checkpoint {checkpoints.resumed_from}, "
            f"which held {checkpoints.restored_records:,} records in flight"
        )
    if checkpoints.completed or checkpoints.failed:
        lines.append(f"checkpoints: {checkpoints.completed:,} completed, {checkpoints.failed:,} failed")
    if metrics.restarts:
        lines.append(f"restarts: {metrics.restarts:,}")
    return "\n  ".join([f"{printable(job.name)} {job.status} after {seconds:.1f} s", *lines])
