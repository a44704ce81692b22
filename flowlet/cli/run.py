"""`flowlet run`."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, Literal, get_args

import click
from click.core import ParameterSource

from flowlet.checkpoint.options import Checkpoints, Mode, Savepoints, require_place
from flowlet.core.errors import FlowError, MissingExtra
from flowlet.core.keys import KEY_GROUPS
from flowlet.core.log import Log
from flowlet.core.masking import mask_text
from flowlet.core.times import to_seconds
from flowlet.job.job import Job
from flowlet.job.restart import Restart
from flowlet.store.lock import remove_if_abandoned

from .logs import WorkerLog
from .reporters import FORMS, make_reporter
from .target import arguments_for, load_flow, loading, set_option
from .worker import work

# These flags go to Job as they are, and the others that `run` does not name go to Checkpoints.
_ON_STATE = ("from_savepoint", "drop_state", "rewind_to")
_JOB_OPTIONS = (*_ON_STATE, "batch_size", "capacity", "capacity_bytes", "chaining", "shared")
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_TEMPORARY = "flowlet-cache-"


def _default(owner: Callable[..., object], parameter: str) -> Any:
    return inspect.signature(owner).parameters[parameter].default


def _seconds(default: float) -> dict[str, Any]:
    return {"type": click.FloatRange(min=0), "metavar": "SECONDS", "default": default}


def _count(default: int) -> dict[str, Any]:
    return {"type": click.IntRange(min=1), "metavar": "N", "default": default}


def count_of_workers(context: click.Context, option: click.Parameter, given: str | None) -> int | str | None:
    return given if given in (None, "auto") else click.IntRange(1, KEY_GROUPS)(given, option, context)


def _moment_of(context: click.Context, option: click.Parameter, given: str | None) -> datetime | None:
    if given is None:
        return None
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(given)).tzinfo is not None:
            return moment
    raise click.BadParameter(f"{given!r} is not a time with its offset, such as 2026-03-01T00:00Z")


drop_state_option = click.option(
    "--drop-state", multiple=True, metavar="STEP", help="Give up this step's stored state. Repeatable."
)
rewind_option = click.option(
    "--rewind-to", metavar="TIME", callback=_moment_of, help="Forget state, and read again from then. Once."
)


@click.command()
@click.argument("target", metavar="FILE[:NAME]|MODULE[:NAME]")
@set_option
@click.option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keep checkpoints here, and resume from them. With --remote it is a cache, and may be left out.",
)
@click.option("--remote", metavar="URL", help="Keep checkpoints in an object store, such as s3://bucket/job.")
@click.option(
    "--workers",
    metavar="N|auto",
    callback=count_of_workers,
    help="Run on so many processes, or one for each core. State of another number is rescaled.",
)
@click.option("--ray", metavar="ADDRESS", help="Run the workers on this Ray cluster, such as auto.")
@click.option("--shared", is_flag=True, help="Let other processes reach its inboxes and tables through DIR.")
@click.option("--must-exist", is_flag=True, help="Refuse to start without a checkpoint or a savepoint.")
@click.option("--interval", **_seconds(_default(Checkpoints, "interval")), help="Time between checkpoints.")
@click.option(
    "--mode", type=click.Choice(get_args(Mode)), default=_default(Checkpoints, "mode"), help="Kind of checkpoint."
)
@click.option("--min-pause", **_seconds(_default(Checkpoints, "min_pause")), help="Least time after a checkpoint.")
@click.option(
    "--checkpoint-timeout", "timeout", **_seconds(_default(Checkpoints, "timeout")), help="A slower checkpoint fails."
)
@click.option("--lock-timeout", **_seconds(_default(Checkpoints, "lock_timeout")), help="Wait for a DIR in use.")
@click.option("--cache-bytes", **_count(_default(Checkpoints, "cache_bytes")), help="Keyed state to keep in memory.")
@click.option("--from-savepoint", metavar="DIR|URL", help="Start from it, if there is no checkpoint.")
@click.option("--savepoints", metavar="DIR|URL", help="Keep periodic savepoints here.")
@click.option("--savepoint-every", **_seconds(3600), help="Time between periodic savepoints.")
@click.option("--keep-savepoints", **_count(_default(Savepoints, "keep")), help="How many periodic ones to keep.")
@click.option("--restarts", type=click.IntRange(min=0), metavar="N", default=0, help="Failures in a row to ride out.")
@click.option("--restart-backoff", **_seconds(_default(Restart, "backoff")), help="The first pause before a restart.")
@drop_state_option
@rewind_option
@click.option("--batch-size", **_count(_default(Job, "batch_size")), help="Most records that move together.")
@click.option("--capacity", **_count(_default(Job, "capacity")), help="A channel's credit, in records.")
@click.option("--capacity-bytes", **_count(_default(Job, "capacity_bytes")), help="A channel's credit, in bytes.")
@click.option("--chaining/--no-chaining", default=True, help="Fuse consecutive steps into one task.")
@click.option("--stop-timeout", **_seconds(_default(Job.stop, "timeout")), help="Time for a stop to empty the queues.")
@click.option("--drain", is_flag=True, help="On a signal, also fire all windows and finish the job for good.")
@click.option("--http", type=click.IntRange(0, 65535), metavar="PORT", help="Serve the dashboard. 0 takes a free port.")
@click.option("--http-host", default="127.0.0.1", metavar="ADDRESS", help="Any but loopback needs a token.")
@click.option("--token", envvar="FLOWLET_TOKEN", show_envvar=True, help="Guards the dashboard, and allows its actions.")
@click.option("--tls-cert", type=_FILE, metavar="FILE", help="Serve HTTPS with this PEM certificate chain.")
@click.option("--tls-key", type=_FILE, metavar="FILE", help="Its private key, unless that is in the same file.")
@click.option(
    "--http-savepoints",
    type=click.Path(file_okay=False),
    metavar="DIR|URL",
    help="Keep savepoints asked for over HTTP here.",
)
@click.option("--stay-up", is_flag=True, help="Keep the dashboard up after the job has ended, to start it again.")
@click.option("--progress/--no-progress", default=True, help="A bar on a terminal, log lines elsewhere.")
@click.option(
    "--report",
    multiple=True,
    metavar="WHERE",
    help=f"Send metrics to {FORMS}. Repeatable. A URL may end in /PREFIX?TAG=VALUE.",
)
@click.option("--report-every", **_seconds(10), help="Time between reports.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", help="JSON is one object a line.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="With debug, tracebacks include the engine.",
)
def run(
    target: str,
    state: Path | None,
    workers: int | Literal["auto"] | None,
    ray: str | None,
    savepoints: str | None,
    savepoint_every: float,
    keep_savepoints: int,
    restarts: int,
    restart_backoff: float,
    stop_timeout: float,
    drain: bool,
    http: int | None,
    http_host: str,
    token: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    http_savepoints: str | None,
    stay_up: bool,
    progress: bool,
    report: tuple[str, ...],
    report_every: float,
    log_format: str,
    log_level: str,
    **options: Any,
) -> None:
    """Run a flow until its input ends or a signal stops it. NAME is a Flow or a function, by default `flow`.

    The process freezes the objects that exist at its start and raises the garbage collector's thresholds, which an
    embedded Job does not. With --remote and no --state, the cache is a temporary folder, so that must not be in memory
    if the state is large. --lock-timeout makes a standby only for the same directory: a start on another one takes the
    remote over at once.
    """
    job_options = {name: options.pop(name) for name in _JOB_OPTIONS}
    if state is None:
        refuse_without("--state DIR", {"shared"})
    if state is None and options["remote"] is not None:
        state = _temporary_state()
    if state is None:
        refuse_without("--state DIR", {*options, *_ON_STATE, "savepoints", "restarts"})
        refuse_without("--state DIR", {"http_savepoints"})
    if workers is None:
        refuse_without("--workers N", {"ray"})
    if http is None:
        refuse_without("--http PORT", {"http_host", "token", "tls_cert", "tls_key", "http_savepoints", "stay_up"})
    if tls_cert is None:
        refuse_without("--tls-cert FILE", {"tls_key"})
    if savepoints is None:
        refuse_without("--savepoints DIR", {"savepoint_every", "keep_savepoints"})
    if not restarts:
        refuse_without("--restarts N", {"restart_backoff"})
    if not report:
        refuse_without("--report WHERE", {"report_every"})
    try:
        to_seconds(stop_timeout, "--stop-timeout")
        periodic = None if savepoints is None else Savepoints(savepoints, every=savepoint_every, keep=keep_savepoints)
        restart = Restart(restarts, restart_backoff) if restarts else None
        checkpoints = None if state is None else Checkpoints(state, savepoints=periodic, **options)
        asked_for = None if http_savepoints is None else require_place(http_savepoints, "--http-savepoints")
    except FlowError as error:
        raise click.UsageError(str(error)) from error
    except MissingExtra as error:
        raise click.ClickException(str(error)) from error
    server = None
    if http is not None:
        try:
            from .http import Http
        except ImportError as error:
            raise click.ClickException(str(error)) from error
        server = Http(http, http_host, token, tls_cert, tls_key, asked_for, stop_timeout, stay_up)
    handler = WorkerLog(log_level, as_json=log_format == "json")
    try:
        arguments, reporters = arguments_for(target), [make_reporter(where, report_every) for where in report]
        job_options |= {"checkpoints": checkpoints, "restart": restart, "reporters": reporters}
        if workers is None:
            job = Job(load_flow(target), **job_options)
        else:
            from flowlet.cluster import Cluster

            with loading():
                job = Cluster(target, workers, ray, arguments=arguments, **job_options)
    except (FlowError, MissingExtra) as error:
        raise click.ClickException(mask_text(str(error))) from error
    except click.ClickException as error:
        raise type(error)(mask_text(error.message)) from error
    home = checkpoints and (checkpoints.remote or state)
    Log(job.name).info("starting %s", f"with state in {home}" if home else "without --state: nothing is recovered")
    if not asyncio.run(work(job, handler, server, stop_timeout=stop_timeout, drain=drain, progress=progress)):
        raise SystemExit(1)


def _temporary_state() -> Path:
    for left in Path(gettempdir()).glob(f"{_TEMPORARY}*"):
        remove_if_abandoned(left)
    folder = TemporaryDirectory(prefix=_TEMPORARY, ignore_cleanup_errors=True)
    return Path(click.get_current_context().with_resource(folder))


def refuse_without(needed: str, names: set[str]) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} needs {needed}")
