"""Checkpoints that fail or are slow, the phase that makes them so, and a remote that grows."""

from collections.abc import Iterator
from itertools import takewhile

from flowlet.checkpoint.history import CheckpointRecord
from flowlet.checkpoint.options import Checkpoints
from flowlet.core.status import Finding, JobStatus
from flowlet.core.times import to_seconds

from ..metrics import RemoteMetrics
from .case import Case, Harm, Ranked
from .wording import counted, duration, size

_STORE = "checkpoints"
_SLOW_BEATS = 2
_REMEMBERED_BEATS = 30
_LARGE_BYTES = 8 << 20
_CHECK_THE_REMOTE = "Check the remote's server, the network, the credentials and their permission to write."


def checkpoint_trouble(case: Case, origins: list[str]) -> Iterator[Ranked]:
    """`origins` are the steps where backpressure starts."""
    options, figures = case.observer.checkpoint_options, case.now.checkpoints
    if case.now.status is JobStatus.RESTARTING and _remote_fails(case):
        advice = f"{_CHECK_THE_REMOTE} The job restarts by itself once its last checkpoint is there."
        yield Harm.NO_CHECKPOINTS, Finding(_STORE, "the restart waits for the remote", f"{figures.problem}.", advice)
    if options is None or not case.running:
        return
    records = case.history.checkpoints
    # In an outage nothing can be removed either, which is no fault of its own.
    if figures.remote is not None and figures.remote.problem is not None and not _remote_fails(case):
        yield Harm.WORSENS, _growing(figures.remote)
    if figures.problem is not None:
        yield Harm.NO_CHECKPOINTS, _failing(case, options, records, figures.problem, origins)
        return
    interval = 0 if options.interval is None else to_seconds(options.interval, "interval")
    limit = min(max(interval, _SLOW_BEATS * case.beat), to_seconds(options.timeout, "timeout"))
    for record in filter(None, [*records[-1:], figures.under_way]):
        age = (case.now.time_ms - record.started_ms) / 1000
        if record.duration < limit or age - record.duration > max(_REMEMBERED_BEATS * case.beat, 2 * interval):
            continue
        if record.duration * case.last(age / case.beat).had_core >= limit:
            step, cause, advice = _explain(case, options, record, origins)
            took = "has taken" if record.info is None else "took"
            against = f", against an interval of {duration(interval)}" if interval else ""
            evidence = (
                f"Checkpoint {record.id} {took} {duration(record.duration)}{against}. {cause} "
                "Exactly-once output waits that long, and a crash repeats that much more."
            )
            yield Harm.SLOW_CHECKPOINTS, Finding(step, "checkpoints are slow", evidence, advice)
            return


def _remote_fails(case: Case) -> bool:
    """Not by the phase: a restart uploads too, and so does any write once the backlog is large."""
    figures = case.now.checkpoints
    return figures.remote is not None and f" {figures.remote.url}: " in (figures.problem or "")


def _growing(remote: RemoteMetrics) -> Finding:
    return Finding(
        _STORE,
        "the remote grows, because what is outdated cannot be removed",
        f"It holds {size(remote.stored_bytes)}, and the last try failed: {remote.problem}.",
        "The job probably lacks the permission to delete under its prefix. Checkpoints go on, and it tries again "
        "within five minutes.",
    )


def _failing(
    case: Case, options: Checkpoints, records: list[CheckpointRecord], problem: str, origins: list[str]
) -> Finding:
    row = list(takewhile(lambda record: record.failure is not None, reversed(records)))
    completed_ms = case.now.checkpoints.last_completed_ms
    since = "none has completed"
    if completed_ms is not None:
        since = f"the last completed {duration(max(0, case.now.time_ms - completed_ms) / 1000)} ago"
    evidence = f"{counted(len(row), 'attempt')} in a row failed, and {since}: {problem}." if row else f"{problem}."
    waits = "Until one completes, no exactly-once output is published."
    if _remote_fails(case):
        advice = f"{_CHECK_THE_REMOTE} The job keeps its changes on its disk and tries again by itself. {waits}"
        return Finding(_STORE, "uploads to the remote fail", evidence, advice)
    if row and row[0].phase == "align":
        step, cause, advice = _explain(case, options, row[0], origins)
        return Finding(step, "checkpoints time out", f"{evidence} {cause}", f"{advice} {waits}")
    advice = (
        f"Check the free space, the quota and the permissions of {options.directory}. "
        f"The job keeps its changes and tries again by itself. {waits}"
    )
    return Finding(_STORE, "checkpoints fail", evidence, advice)


def _explain(case: Case, options: Checkpoints, record: CheckpointRecord, origins: list[str]) -> tuple[str, str, str]:
    """The step to blame, the evidence and the advice."""
    phase = max(record.phases, key=record.phases.__getitem__)
    spent, steps = duration(record.phases[phase]), case.now.steps
    if phase == "align":
        # The first step without a barrier is mostly a victim of one further down.
        queued = [name for name in steps if steps[name].fill >= 0.5]
        step = next(iter(origins or queued[::-1]), record.waits_for or _STORE)
        return (
            step,
            f"Its barriers waited {spent} behind queued records{'' if step == _STORE else f', held up by {step!r}'}.",
            f'Use Checkpoints(mode="unaligned") in place of "{options.mode}": it overtakes the queues. Or speed that '
            f"step up, or shorten the queues with Job(capacity=) (now {case.observer.environment.capacity}).",
        )
    if phase == "queue":
        return (
            _STORE,
            f"It waited {spent} for the store, which was moving state out of memory.",
            f"Raise Checkpoints(cache_bytes=) (now {size(options.cache_bytes)}), or use a faster disk.",
        )
    if phase == "upload" and (remote := case.now.checkpoints.remote) is not None:
        lacks = f", which is about {size(remote.backlog_bytes)} behind" if remote.backlog_bytes else ""
        return (
            _STORE,
            f"It waited {spent} for its upload to {remote.url}{lacks}.",
            "Check the remote's server and the network, and keep the bucket in the job's region. If uploads are "
            "large, keep large collections in ctx.list or ctx.map, which store only what changed.",
        )
    info = record.info or case.now.checkpoints.last
    state, in_flight = (info.state_bytes, info.in_flight_bytes) if info else (0, 0)
    amount = f" {size(state)} of state and {size(in_flight)} of records in flight" if record.info else ""
    if phase == "write" and state + in_flight < _LARGE_BYTES:
        return (
            _STORE,
            f"The disk took {spent} to write{amount or ' it'}.",
            f"Put {options.directory} on a faster local disk, or one that other programs do not keep busy.",
        )
    cause = f"It spent {spent} {'writing' if phase == 'write' else 'encoding, with steps paused,'}{amount}".rstrip(",")
    if in_flight > state:
        return (
            max(steps, key=lambda name: steps[name].queued),
            f"{cause}.",
            f"Shorten the queues with Job(capacity=) (now {case.observer.environment.capacity}) or capacity_bytes= "
            f"(now {size(case.observer.environment.capacity_bytes)}), or drop large fields from the records early.",
        )
    largest = max(steps, key=lambda name: steps[name].state_bytes)
    return (
        largest if steps[largest].state_bytes else _STORE,
        f"{cause}.",
        "A value that changes is stored whole. Keep large collections in ctx.list or ctx.map, which store only what "
        "changed, use plain data that pickles quickly, or raise Checkpoints(interval=).",
    )
