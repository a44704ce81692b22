"""A job of several workers: their own findings as one list, and a worker that is missing or has most of the work."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median

from flowlet.core.status import Finding, JobStatus
from flowlet.plan.planner import Step

from ..folding import exchanges_of
from . import of_event_time, of_one_process
from .case import Case, Harm, Ranked
from .failures import dying_workers, failed
from .given_up import records_given_up
from .keys import SPLIT_THE_KEY, TopKey
from .span import Span
from .wording import duration, listed, percent

_BEATS = 5
# A worker that has time to spare holds nothing back, however little the others do.
_SATURATED = 0.7
_TIMES_THE_OTHERS = 3

_LIGHTER_RECORDS = (
    "Records are pickled on their way to another worker. Drop large fields before this step, filter earlier, and "
    "use plain data that pickles quickly."
)


def in_one_worker(case: Case) -> list[Ranked]:
    """What it finds in the steps of an exchange is said of the user's step behind that."""
    ends = {end.name: each for each in exchanges_of(case.observer.plan) for end in (each.send, each.receive)}
    ranked: list[Ranked] = []
    for harm, found in of_one_process(case):
        if (exchange := ends.get(found.step)) is not None:
            if harm >= Harm.BLOCKS_LOOP and not (exchange.combined and found.step == exchange.send.name):
                problem = f"passing its input from {exchange.sender.name!r} between the workers is slow"
                found = replace(found, problem=problem, advice=_LIGHTER_RECORDS)
            found = replace(found, step=exchange.receiver.name)
        if harm is not Harm.FAILED:  # That ends the whole job.
            ranked.append((harm, found))
    return ranked


def in_the_cluster(
    case: Case, own: Sequence[list[Ranked]], hot_keys: Sequence[Mapping[str, TopKey]], missing: Mapping[int, str | None]
) -> list[Ranked]:
    """`own` and `hot_keys` are by worker, and `missing` has the problems of those that are not at work."""
    at_work = case.running or case.now.status is JobStatus.STOPPING
    return [
        *failed(case),
        *dying_workers(case),
        *(_missing(case, missing, own) if at_work else ()),
        *_merged(own),
        *records_given_up(case),
        # While one is missing the others wait for it, and seem to have little to do and to be behind.
        *(() if missing else (*of_event_time(case), *_skewed(case, hot_keys))),
    ]


def _merged(own: Sequence[list[Ranked]]) -> Iterator[Ranked]:
    """Figures differ from worker to worker, so the first stands for all with the same harm in the same step."""
    alike: defaultdict[tuple[Harm, str], list[tuple[int, Finding]]] = defaultdict(list)
    for worker, ranked in enumerate(own):
        for harm, found in ranked:
            alike[harm, found.step].append((worker, found))
    for (harm, _), findings in alike.items():
        first = findings[0][0]
        others = sorted({worker for worker, _ in findings} - {first})
        where = f"In worker {first}{f', and likewise in {_workers(others)}' if others else ''}: " if own[1:] else ""
        yield from ((harm, replace(f, evidence=where + f.evidence)) for worker, f in findings if worker == first)


def _workers(indices: Sequence[int]) -> str:
    return f"worker{'s' if indices[1:] else ''} {listed(indices)}"


def _missing(case: Case, problems: Mapping[int, str | None], own: Sequence[list[Ranked]]) -> Iterator[Ranked]:
    # One that restarts within its process says so itself, with the step to blame.
    workers = case.now.workers
    silent = {worker.index for worker in workers if worker.status is JobStatus.UNHEALTHY}
    absent = [index for index in problems if index in silent or all(harm > Harm.RESTARTS for harm, _ in own[index])]
    if not absent:
        return
    first = absent[0]
    place = f" (process {workers[first].pid} on {workers[first].host})" if workers and workers[first].pid else ""
    yield (
        Harm.UNREACHABLE,
        Finding(
            "",
            f"{_workers(absent)} {'are' if absent[1:] else 'is'} missing",
            f"Worker {first}{place}: {problems[first]}. Its keys and splits stand still, "
            "and the other workers go on until what they have for it reaches its limit.",
            "A worker that has died comes back by itself: if it does not, see the log. One that does not answer is "
            "stopped, swapping, cut off, or in a call that blocks its event loop, which `py-spy dump` shows. "
            "With restarts allowed, it is replaced once its process is killed.",
        ),
    )


def _skewed(case: Case, hot_keys: Sequence[Mapping[str, TopKey]]) -> Iterator[Ranked]:
    if not (case.running and case.now.workers and case.has_run(_BEATS)):
        return
    span = case.last(_BEATS)
    pairs = zip(span.first.workers, span.last.workers)
    loads = [(after.loop_seconds - before.loop_seconds) / span.seconds for before, after in pairs]
    busiest = loads.index(max(loads))
    usual = median(loads[:busiest] + loads[busiest + 1 :])
    if loads[busiest] < max(_SATURATED, _TIMES_THE_OTHERS * usual):
        return
    step = case.steps[max(span.last.steps, key=lambda name: _by_worker(span, name, "loop_seconds")[busiest])]
    records = _by_worker(span, step.name, "records_out" if step.is_source else "records_in")
    share = records[busiest] / (sum(records) or 1)
    evidence = (
        f"Its steps held its event loop {percent(loads[busiest])} of the last {duration(span.seconds)}, and those of "
        f"the other workers {percent(usual)}. Most of that is this step, of whose records it got {percent(share)}, "
        f"where {percent(1 / len(loads))} would be even."
    )
    top = next((each[step.name] for each in hot_keys if step.name in each), None)
    if top is not None and step.divided == "by key":
        evidence, advice = f"{evidence} {top.evidence}", SPLIT_THE_KEY.replace("parallelism=", "number of workers")
    else:
        advice = _spread(step, even=share < 1.25 / len(loads))
    yield Harm.HOLDS_BACK, Finding(step.name, f"worker {busiest} has most of the work", evidence, advice)


def _by_worker(span: Span, step: str, figure: str) -> list[float]:
    gains = [0.0] * len(span.last.workers)
    for before, after in zip(span.first.steps[step].subtasks, span.last.steps[step].subtasks):
        gains[after.worker] += getattr(after, figure) - getattr(before, figure)
    return gains


def _spread(step: Step, even: bool) -> str:
    if even:
        return "Its records are dearer than the others', or its core is slower. Look at what else its machine runs."
    if step.divided == "by key":
        return "Its keys fall unevenly on the workers. key_by something with more values."
    if step.node.connector is not None and step.divided is None:
        return "Its connector is not divisible, so it runs in one worker. Use one that is, such as Kafka's."
    if step.is_source:
        return "Each split is read by one worker. Give the source more files or partitions, of about equal size."
    return (
        "It runs where its input is, or in one worker if it has a window or state without keys. Put rebalance() "
        "before it, or key_by if it needs order or state."
    )
