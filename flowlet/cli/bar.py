"""A progress bar for the download, then one for each source. Only a terminal imports it, since rich is slow to load."""

import asyncio
import sys
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from flowlet.core.status import JobStatus
from flowlet.job.job import Job
from flowlet.observe.metrics import JobMetrics, StepMetrics

from .summary import download_under_way, printable

_REFRESH_SECONDS = 0.25


async def show_bars(job: Job) -> None:
    """Until it is cancelled."""
    # What user code prints passes through this console, and has to stay as it is.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    progress = Progress(
        TextColumn("{task.description}", style="bold", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TextColumn("{task.fields[amount]}"),
        TimeElapsedColumn(),
        TextColumn("{task.fields[status]}", style="yellow"),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    blank: dict[str, Any] = {"total": None, "visible": False, "amount": "", "status": ""}
    download = progress.add_task("download", **blank)
    bars = {name: progress.add_task(printable(name), **blank) for name in _sources(job.metrics())}
    largest = dict.fromkeys(bars, 0)
    with progress:
        console.show_cursor()  # A killed worker could not bring it back.
        while True:
            status = "" if job.status is JobStatus.RUNNING else job.status
            remote = download_under_way(metrics := job.metrics())
            if remote is not None:
                done, size = remote.downloaded_bytes, remote.download_bytes
                progress.update(download, total=size, completed=done, amount=f"{decimal(done)} of {decimal(size)}")
            progress.update(download, visible=remote is not None)
            for name, source in _sources(metrics).items():
                # The unit of a backlog is the source's own, so the bar shows its share of the largest so far.
                backlog = source.backlog or 0
                total = largest[name] = max(largest[name], backlog)
                progress.update(
                    bars[name],
                    total=total or None,
                    completed=total - backlog,
                    visible=remote is None,
                    amount=f"{source.records_out:,} records",
                    status=status,
                )
            progress.refresh()
            await asyncio.sleep(_REFRESH_SECONDS)


def _sources(metrics: JobMetrics) -> dict[str, StepMetrics]:
    return {name: step for name, step in metrics.steps.items() if step.kind == "source"}
