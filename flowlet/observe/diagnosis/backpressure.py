"""The step where backpressure starts. The steps before it have full queues too, but only wait."""

from collections.abc import Iterator

from flowlet.core.status import Finding
from flowlet.plan.planner import Step

from .case import Case, Harm, Ranked
from .keys import SPLIT_THE_KEY, top_key
from .slow_calls import slow_calls, stuck_calls
from .span import Span
from .wording import duration, number, percent

_FEWEST_BEATS, _BEATS = 2, 3
# A queue that is not full counts too, if the step would need this long for it.
_BEATS_OF_WORK = 5
# Some step is always the slowest of a backfill. It is a fault when a record costs far more than the engine does.
_DEAR_SECONDS = 200e-6
_BEATS_OF_FALLING_BEHIND = 12
_SATURATED = 0.9


def backpressure(case: Case) -> Iterator[Ranked]:
    if not case.running or not case.has_run(_FEWEST_BEATS):
        return
    span = case.last(_BEATS)
    # Chains that are to blame, or that wait for one which is. Those further down come first.
    explained: set[str] = set()
    for head in reversed(case.observer.plan.heads):
        stalled = span.rates[head.name].backpressured >= 0.5
        receivers = {edge.receiver.name for step in head.chain for edge in step.outputs if not edge.chained}
        if stalled or (receivers & explained and span.gain(head.name, "backpressured_seconds")):
            if receivers & explained:
                explained.add(head.name)
            continue
        finding = _origin(case, span, head) if _behind(case, span, head) else stuck_calls(case, head)
        if finding is not None:
            explained.add(head.name)
            # A connector that has a problem is reported for that.
            if case.now.steps[finding.step].problem is None:
                yield Harm.HOLDS_BACK, finding


def _behind(case: Case, span: Span, head: Step) -> bool:
    if head.is_source:
        # A small read-ahead is emptied in every turn, so it may never look full.
        on_loop = sum(span.rates[step.name].loop for step in head.chain)
        if on_loop >= _SATURATED or (on_loop >= _SATURATED / 2 and _falling_behind(case, head)):
            return True
    # A sink takes a batch at a time, so one that took none is behind only if a whole batch waits.
    much = _BEATS_OF_WORK * case.beat * span.rates[head.name].records_in or case.observer.environment.batch_size
    pressed = [step.fill >= 0.5 or step.queued >= much for step in span.of(head.name)]
    return any(pressed[-2:]) and sum(pressed) >= 2 / 3 * len(pressed)


def _origin(case: Case, span: Span, head: Step) -> Finding | None:
    dearest = max(head.chain, key=lambda step: span.gain(step.name, "loop_seconds"))
    queue = _queue(case, span, head)
    awaiting = span.rates[head.name].busy - span.rates[head.name].loop
    if awaiting > span.rates[dearest.name].loop:
        return slow_calls(case, span, head, queue) or _slow_code(case, span, dearest, queue)
    return _slow_code(case, span, dearest, queue)


def _queue(case: Case, span: Span, head: Step) -> str:
    step = case.now.steps[head.name]
    if head.is_source:
        return f"Source {head.name!r} reads only as fast as its chain works."
    waits = {name: span.rates[name].backpressured for name in _upstream(head) if case.steps[name].is_source}
    source = max(waits, key=waits.__getitem__)
    held = f", and source {source!r} is held back {percent(waits[source])} of the time" if waits[source] > 0.1 else ""
    return f"{step.queued:,} records are queued for it{held}."


def _upstream(step: Step) -> list[str]:
    found, unvisited = {step.name: step}, [step]
    while unvisited:
        senders = {edge.sender.name: edge.sender for edge in unvisited.pop().inputs if edge.sender.name not in found}
        found |= senders
        unvisited += senders.values()
    return list(found)


def _slow_code(case: Case, span: Span, step: Step, queue: str) -> Finding | None:
    name, records = step.name, span.records(step.name)
    on_loop = span.gain(name, "loop_seconds")
    if not records or on_loop < max(span.on_loop / 4, span.seconds / 10):
        return None
    cost = span.own_seconds(name) / records
    lag = _falling_behind(case, step)
    if cost < _DEAR_SECONDS and not lag:
        return None
    evidence = (
        f"It holds the event loop {percent(on_loop / span.seconds)} of the time, at {duration(cost)} a record, "
        f"which allows {number(records / span.seconds)} records a second. {queue}{lag}"
    )
    top = top_key(case, name) if step.heads_chain else None
    hot = top is not None and top.hot and top.distinct > 1
    if span.asleep_seconds(name) > span.cpu_seconds(name):
        advice = (
            "Most of that time it waits without using the CPU. Await the call in map_async(fn, concurrency=), "
            "through run_blocking if it has no async form, so that calls overlap."
        )
    elif case.observer.plan.graph.share.workers > 1:
        advice = "Make its code cheaper, filter before it, or work on whole lists with map_batch."
        if step.divided is None:
            advice += " It runs in one worker, unless rebalance() or key_by spreads its input."
        elif not hot:
            advice += " More workers help if all are as busy."
    else:
        advice = (
            "Make its code cheaper, filter before it, or work on whole lists with map_batch. parallelism= will not "
            "help, as subtasks share one core: for more, await a process pool in map_async, or divide the input "
            "among several jobs."
        )
    if top is not None and hot:
        problem = f"backpressure starts here, and {top.claim}"
        return Finding(name, problem, f"{evidence} {top.evidence}", f"{advice} {SPLIT_THE_KEY}")
    return Finding(name, "backpressure starts here: its code is too slow for its input", evidence, advice)


def _falling_behind(case: Case, step: Step) -> str:
    """The evidence, if a live source gains on the job."""
    span = case.last(_BEATS_OF_FALLING_BEHIND)
    for name in _upstream(step) if case.has_run(_BEATS_OF_FALLING_BEHIND) else ():
        # A source that is held back reports seldom, so its backlog may stand still for a while.
        backlogs = [sample.backlog for sample in span.of(name) if sample.backlog is not None]
        marks = backlogs[:: max(1, len(backlogs) // 4)] + backlogs[-1:]
        if marks == sorted(marks) and len(set(marks)) >= 3:
            return f" The backlog of {name!r} has grown from {marks[0]:,} to {marks[-1]:,} in {duration(span.seconds)}."
    return ""
