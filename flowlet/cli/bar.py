"""A progress bar for each source. Only a terminal imports this file, because rich is slow to load."""

import asyncio
import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from flowlet.core.status import JobStatus
from flowlet.job.job import Job
from flowlet.observe.metrics import StepMetrics

from .summary import printable

_REFRESH_SECONDS = 0.25


async def show_bars(job: Job) -> None:
    """Until it is cancelled."""
    # What user code prints passes through this console, and has to stay as it is.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    progress = Progress(
        TextColumn("{task.description}", style="bold", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TextColumn("{task.fields[records]:,} records"),
        TimeElapsedColumn(),
        TextColumn("{task.fields[status]}", style="yellow"),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    bars = {name: progress.add_task(printable(name), total=None, records=0, status="") for name in _sources(job)}
    largest = dict.fromkeys(bars, 0)
    with progress:
        console.show_cursor()  # A killed worker could not bring it back.
        while True:
            status = "" if job.status is JobStatus.RUNNING else job.status
            for name, source in _sources(job).items():
                # The unit of a backlog is the source's own, so the bar shows its share of the largest so far.
                backlog = source.backlog or 0
                total = largest[name] = max(largest[name], backlog)
                progress.update(
                    bars[name],
                    total=total or None,
                    completed=total - backlog,
                    records=source.records_out,
                    status=status,
                )
            progress.refresh()
            await asyncio.sleep(_REFRESH_SECONDS)


def _sources(job: Job) -> dict[str, StepMetrics]:
    return {name: step for name, step in job.metrics().steps.items() if step.kind == "source"}
