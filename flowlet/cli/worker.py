"""Runs one job as the whole process."""

import asyncio
import sys
import time
from contextlib import AbstractAsyncContextManager, suppress

import click

from flowlet.core.errors import FlowletError
from flowlet.core.heap import tune_collector
from flowlet.core.log import Log
from flowlet.core.masking import masked_traceback
from flowlet.job.job import Job

from .logs import WorkerLog
from .signals import handle_signals
from .summary import download_under_way, progress_line, summary

_PROGRESS_SECONDS = 10.0


async def work(
    job: Job,
    handler: WorkerLog,
    server: AbstractAsyncContextManager[None],
    *,
    stop_timeout: float,
    drain: bool,
    progress: bool,
) -> bool:
    """Returns whether the job finished or stopped without a failure. `server` is up for all of the job's life."""
    loop, signalled, log = asyncio.get_running_loop(), asyncio.Event(), Log(job.name)

    def on_signal() -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(signalled.set)

    async def stop_when_signalled() -> None:
        await signalled.wait()
        with suppress(FlowletError):  # `wait` raises it too.
            await job.stop(drain, stop_timeout)

    handle_signals(on_signal, stop_timeout)
    tune_collector()
    # Begun before the job, so that a signal also ends a start that waits for a lock or a server.
    helpers = [asyncio.create_task(stop_when_signalled())]
    if progress:
        helpers.append(asyncio.create_task(_show_progress(job, log)))
    began, started, succeeded = time.monotonic(), False, True
    try:
        async with server, job:
            started = True
            await job.wait()
    except FlowletError as error:
        succeeded = False
        # An error with a secret reaches the handler only as text. A job that has started logs its own.
        if error is not handler.last_error and not (started and masked_traceback(error)):
            log.error("%s", error, exc_info=error)
    finally:
        for helper in helpers:
            helper.cancel()
        await asyncio.wait(helpers)
    if started and handler.as_json:
        log.info("%s", summary(job, time.monotonic() - began))
    elif started:
        click.echo(summary(job, time.monotonic() - began), err=True)
    return succeeded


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
                log.info("%s: %s", job.status, progress_line(metrics))
