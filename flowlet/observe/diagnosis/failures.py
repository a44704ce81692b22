"""A job that has failed or keeps restarting, and connectors that report a problem."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from flowlet.core.status import Finding, JobStatus

from ..observer import Incident
from .case import Case, Harm, Ranked
from .wording import counted, duration, instant

# A run has broken the loop once it has lasted this long, and several times as long as those before it.
_STABLE_BEATS = 30
_STABLE_FACTOR = 3
# Failures further apart than this are no loop.
_LOOP_BEATS = 600
# What the outside world causes, and a later attempt may not meet.
_PASSING = ("Connect", "Timeout", "BrokenPipe", "Operational", "Unavailable")


def failures(case: Case) -> Iterator[Ranked]:
    yield from failed(case)
    if (case.running or case.now.status is JobStatus.RESTARTING) and (row := _row(case, _restarts(case))):
        yield Harm.RESTARTS, _restarting(case, row)
    if case.running:
        for name, step in case.now.steps.items():
            if step.problem is not None:
                yield Harm.UNREACHABLE, _unreachable(case, name, step.problem)


def failed(case: Case) -> Iterator[Ranked]:
    if case.now.status is JobStatus.FAILED and case.history.exceptions:
        yield Harm.FAILED, _failed(case, case.history.exceptions[-1])


def dying_workers(case: Case) -> Iterator[Ranked]:
    """A worker cannot know of its earlier processes."""
    deaths = [each for each in _restarts(case) if each.died] if case.running else []
    for worker in dict.fromkeys(each.worker for each in deaths):
        if row := _row(case, [each for each in deaths if each.worker == worker]):
            lasted = duration((case.now.time_ms - row[0].time_ms) / 1000)
            evidence = f"Its process was replaced {len(row)} times in {lasted}, last because {row[-1].error.message}"
            advice = (
                "If it was killed by SIGKILL, it probably ran out of memory: each worker has a cache_bytes of its own. "
                "Otherwise see the log. Once Restart's attempts are used up, the job fails."
            )
            yield Harm.RESTARTS, Finding("", f"worker {worker or 0} keeps dying", evidence, advice)
            return


def _restarts(case: Case) -> list[Incident]:
    """Those of the job's earlier starts are still in its history."""
    restarts = [each for each in case.history.exceptions if each.restarted]
    return restarts[-case.now.restarts :] if case.now.restarts else []


def _failed(case: Case, incident: Incident) -> Finding:
    after = f", after {counted(case.now.restarts, 'restart')}" if case.now.restarts else ""
    after += "" if incident.worker is None else f", in worker {incident.worker}"
    if case.observer.checkpoint_options is None:
        then = "Without checkpoints=Checkpoints(directory), the next start begins from nothing."
    elif incident.error.type == "FencedError":
        then = "Do not start this copy again while the other runs: it would end that one in turn."
    else:
        then = "Then start the job again: it goes on from its last checkpoint."
    return Finding(
        incident.step or "",
        f"the job has failed with {incident.error.type}",
        f"At {instant(incident.time_ms)}{after}: {incident.error.message}",
        f"{_remedy(case, incident)} {then}",
    )


def _row(case: Case, restarts: list[Incident]) -> list[Incident]:
    """The restarts that belong to the present trouble."""
    row = restarts[-1:]
    for earlier in reversed(restarts[:-1]):
        if row[0].time_ms - earlier.time_ms > _LOOP_BEATS * case.beat * 1000:
            break
        row.insert(0, earlier)
    if case.now.status is JobStatus.RESTARTING:
        return row
    if len(row) < 2:
        return []
    starts = [event.time_ms for event in case.history.timeline if event.status is JobStatus.RUNNING]
    lasted_ms = [
        incident.time_ms - max((start for start in starts if start <= incident.time_ms), default=incident.time_ms)
        for _, incident in pairwise(row[-4:])
    ]
    stable_ms = max(_STABLE_BEATS * case.beat * 1000, _STABLE_FACTOR * max(lasted_ms))
    return row if case.now.time_ms - starts[-1] < stable_ms else []


def _restarting(case: Case, row: list[Incident]) -> Finding:
    last = row[-1]
    if len(row) == 1:
        evidence = f"At {instant(last.time_ms)}: {last.error.message}"
        return Finding(last.step or "", "the job has failed and waits to restart", evidence, _remedy(case, last))
    (step, kind), times = Counter((each.step, each.error.type) for each in reversed(row)).most_common(1)[0]
    usual = next(each for each in reversed(row) if (each.step, each.error.type) == (step, kind))
    alike = all(each.error.message == usual.error.message for each in row)
    return Finding(
        step or "",
        "the job is in a restart loop",
        f"It has restarted {len(row)} times in {duration((case.now.time_ms - row[0].time_ms) / 1000)}, "
        f"{'each time with the same error' if alike else f'{times} of them with {kind}, last'}: {usual.error.message}",
        f"{_remedy(case, usual)} Once Restart's attempts are used up, the job fails.",
    )


def _remedy(case: Case, incident: Incident) -> str:
    step = case.steps.get(incident.step or "")
    if step is None or incident.error.type in ("MarkerError", "StateError", "StepError"):
        return "Remove the cause that the error names. The log has its traceback."
    if step.node.connector is None and not any(word in incident.error.type for word in _PASSING):
        return (
            "A restart meets the same record again. Fix the function, or give the step "
            'on_error="dead_letter" and sink flow.dead_letters, or on_error="skip".'
        )
    if step.node.kind in ("sink", "map_async", "for_each"):
        return (
            "Check the service that the step calls. retry=Retry(attempts, backoff=) on the step rides out a short "
            'outage, and on_error="dead_letter" sets aside a record that is always refused.'
        )
    return (
        "Check what the step reads from. restart=Restart(attempts, backoff=) rides out an outage, and "
        'on_error="dead_letter" on the step sets aside input that is bad.'
    )


def _unreachable(case: Case, name: str, problem: str) -> Finding:
    span = case.last(float("inf"))
    well = [sample.uptime_seconds for sample in span.samples if sample.steps[name].problem is None]
    seconds = case.now.uptime_seconds - max(well, default=span.first.uptime_seconds)
    step = case.now.steps[name]
    if step.kind == "source":
        effect = "Its splits do not go idle meanwhile, so windows wait for it."
    elif step.outbox is not None:
        effect = "Its output waits in the outbox, and holds the job back once that is full."
    else:
        effect = "Records wait before it, and hold the job back once its queue is full."
    return Finding(
        name,
        f"the {step.kind}'s connector has a problem",
        f"For up to {duration(seconds)} it has reported: {problem}",
        f"Check its server, the network and the credentials. The job goes on by itself once they work. {effect}",
    )
