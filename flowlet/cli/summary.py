"""What the worker says of a job's figures in plain text."""

from flowlet.core.status import JobStatus
from flowlet.job.job import Job
from flowlet.observe.folding import last_steps
from flowlet.observe.metrics import JobMetrics, RemoteMetrics
from flowlet.plan.planner import Plan


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def columns(rows: list[list[str]]) -> list[str]:
    """Names on the left, and figures on the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    return ["  ".join([name.ljust(first), *map(str.rjust, figures, widths)]) for name, *figures in rows]


def download_under_way(metrics: JobMetrics) -> RemoteMetrics | None:
    remote = metrics.checkpoints.remote
    unfinished = remote is not None and remote.downloaded_bytes < remote.download_bytes
    return remote if unfinished and metrics.status is JobStatus.STARTING else None


def progress_line(plan: Plan, metrics: JobMetrics) -> str:
    if remote := download_under_way(metrics):
        return f"{remote.downloaded_bytes:,} of {remote.download_bytes:,} bytes downloaded"
    read = sum(step.records_out for step in metrics.steps.values() if step.kind == "source")
    written = sum(metrics.steps[step.name].records_out for step in last_steps(plan) if step.node.kind == "sink")
    queued = sum(step.queued for step in metrics.steps.values())
    failed = sum(step.failed for step in metrics.steps.values())
    return f"{read:,} read, {written:,} written, {queued:,} queued" + (f", {failed:,} failed" if failed else "")


def summary(job: Job, seconds: float) -> str:
    metrics = job.metrics()
    rows = [["step", "in", "out", "late", "failed"]]
    for name, step in metrics.steps.items():
        rows.append([printable(name), *(f"{n:,}" for n in (step.records_in, step.records_out, step.late, step.failed))])
    lines = columns(rows)
    if metrics.workers:
        read = sorted(worker.records_read for worker in metrics.workers)
        sent = sum(exchange.bytes_sent for exchange in metrics.exchanges)
        each = f"{read[0]:,}" if read[0] == read[-1] else f"{read[0]:,} to {read[-1]:,}"
        lines.append(f"workers: {len(read)}, which read {each} records each and exchanged {sent:,} bytes")
    checkpoints = metrics.checkpoints
    if checkpoints.resumed_from is not None:
        lines.append(
            f"resumed from checkpoint {checkpoints.resumed_from}, "
            f"which held {checkpoints.restored_records:,} records in flight"
        )
    if checkpoints.completed or checkpoints.failed:
        lines.append(f"checkpoints: {checkpoints.completed:,} completed, {checkpoints.failed:,} failed")
    if remote := checkpoints.remote:
        moved = f"{remote.downloaded_bytes:,} bytes downloaded, {remote.uploaded_bytes:,} uploaded"
        behind = f", about {remote.backlog_bytes:,} not uploaded" if remote.backlog_bytes else ""
        lines.append(f"remote: {moved}, {remote.stored_bytes:,} stored{behind}")
    if metrics.restarts:
        lines.append(f"restarts: {metrics.restarts:,}")
    return "\n  ".join([f"{printable(job.name)} {job.status} after {seconds:.1f} s", *lines])
