"""Runs one job as the whole process."""

import asyncio
import math
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING

import click

from flowlet.core.errors import FlowletError
from flowlet.core.heap import tune_collector
from flowlet.core.log import Log
from flowlet.core.masking import masked_traceback
from flowlet.core.status import JobStatus
from flowlet.job.job import Job, control_of

from .logs import WorkerLog
from .signals import handle_signals
from .summary import download_under_way, progress_line, summary

if TYPE_CHECKING:
    from .http import Http

_PROGRESS_SECONDS = 10.0
# Of the grace that a signal gives after the stop's timeout, what the dashboard's farewell may use.
_FAREWELL_SECONDS = 2.0


async def work(
    job: Job, handler: WorkerLog, http: "Http | None", *, stop_timeout: float, drain: bool, progress: bool
) -> bool:
    """Returns whether the job's last run finished or stopped without a failure. `http` is up for all of its runs."""
    loop, signalled, control = asyncio.get_running_loop(), asyncio.Event(), control_of(job)
    deadline = math.inf

    def on_signal() -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(signalled.set)

    async def stop_when_signalled() -> None:
        nonlocal deadline
        await signalled.wait()
        deadline = loop.time() + stop_timeout + _FAREWELL_SECONDS
        control.changes.notify()
        with suppress(FlowletError):  # `wait` raises it too.
            await job.stop(drain, stop_timeout)

    async def started_again() -> bool:
        """The dashboard starts it."""
        ended = control.task if control.ended else None
        if not signalled.is_set():
            Log(job.name).info("stays up for its dashboard, until a signal ends it")
        await control.changes.until(lambda: signalled.is_set() or control.task is not ended)
        return not signalled.is_set()

    handle_signals(on_signal, stop_timeout)
    tune_collector()
    async with AsyncExitStack() as stack:
        farewell = None if http is None else await stack.enter_async_context(http.serve(control, handler))
        # Begun before the job, so that a signal also ends a start that waits for a lock or a server.
        stack.callback(asyncio.create_task(stop_when_signalled()).cancel)
        stack.push_async_callback(control.abort_and_join)
        await _attend(job, handler, control.start, progress)
        while http is not None and http.stays_up and await started_again():
            await _attend(job, handler, None, progress)
        if farewell is not None:
            await farewell(max(0.0, deadline - loop.time()))
    return job.status is not JobStatus.FAILED


async def _attend(job: Job, handler: WorkerLog, start: Callable[[], Awaitable[None]] | None, progress: bool) -> None:
    """Sees one start through to its end, and sums it up. Without `start` the job has been started already."""
    log, began, started = Log(job.name), time.monotonic(), False
    showing = asyncio.create_task(_show_progress(job, log)) if progress else None
    try:
        if start is not None:
            await start()
        started = True
        await job.wait()
    except FlowletError as error:
        if start is None:  # It never ran if it went straight from its start to this failure.
            started = all(each.status is not JobStatus.STARTING for each in control_of(job).history().timeline[-2:])
        # An error with a secret reaches the handler only as text. A job that has started logs its own.
        if error is not handler.last_error and not (started and masked_traceback(error)):
            log.error("%s", error, exc_info=error)
    finally:
        if showing is not None:
            showing.cancel()
            await asyncio.wait([showing])
    if started and handler.as_json:
        log.info("%s", summary(job, time.monotonic() - began))
    elif started:
        click.echo(summary(job, time.monotonic() - began), err=True)


async def _show_progress(job: Job, log: Log) -> None:
    if sys.stderr.isatty():
        from .bar import show_bars

        await show_bars(job)
    else:
        while True:
            before = download_under_way(job.metrics())
            await asyncio.sleep(_PROGRESS_SECONDS)
            # A download logs its own progress, but only when an object arrives.
            if download_under_way(metrics := job.metrics()) in (None, before):
                log.info("%s: %s", job.status, progress_line(control_of(job).plan, metrics))
