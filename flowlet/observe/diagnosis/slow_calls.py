"""Backpressure that starts where a step awaits something: an async function, a write or a commit."""

from flowlet.core.status import Finding
from flowlet.plan.planner import Step

from .case import Case
from .keys import SPLIT_THE_KEY, top_key
from .span import Span
from .wording import counted, duration, number, percent, size

# Beside other work that keeps the CPU busy, only calls this slow for each record count.
_SLOW_SECONDS = 500e-6
_IN_USE = 0.75
# An async function may well take longer than a write should.
_STUCK_SINK_BEATS, _STUCK_FUNCTION_BEATS = 10, 60


def slow_calls(case: Case, span: Span, step: Step, queue: str) -> Finding | None:
    """For a step whose queue is full."""
    name, figures, rates = step.name, case.now.steps[step.name], span.rates[step.name]
    if step.node.kind != "sink" and case.stats(name)[0].concurrency is None:
        return None
    if rates.busy - rates.loop < span.had_core / 4 or (figures.kind == "sink" and rates.busy < 0.5):
        return None
    done = span.gain(name, "records_out" if figures.kind == "sink" else "records_in")
    # With the CPU in full use, the job just runs flat out.
    if span.cpu > span.had_core * span.seconds / 2 and span.seconds < _SLOW_SECONDS * done:
        return None
    pace = f"{number(done / span.seconds)} records a second" if done else f"nothing in {duration(span.seconds)}"
    if figures.outbox is not None:
        evidence = (
            f"It is in commit {percent(rates.busy)} of the time, and has published {pace}. "
            f"Its outbox holds {size(figures.outbox.bytes)}, and takes no more at {size(figures.outbox.limit_bytes)}."
        )
        return Finding(name, "backpressure starts here: its commits are too slow", f"{evidence} {queue}", _COMMITS)
    if figures.kind == "sink":
        evidence = f"It is in write {percent(rates.busy)} of the time, and has written {pace}. {queue}"
        advice = _writes(case, step) if done else f"{_CHECK_THE_TARGET} {_writes(case, step)}"
        return Finding(name, "backpressure starts here: its writes are too slow", evidence, advice)
    return _slow_function(case, span, step, f"It has taken {pace}", done / span.seconds, queue)


def stuck_calls(case: Case, step: Step) -> Finding | None:
    """For a step whose queue is not full yet, because little comes in."""
    sink = step.node.kind == "sink"
    beats = _STUCK_SINK_BEATS if sink else _STUCK_FUNCTION_BEATS
    span, name = case.last(beats), step.name
    if not case.has_run(beats) or not all(sample.calls for sample in span.of(name)):
        return None
    # `process` need not emit anything, so only its input shows whether it gets on.
    if step.node.kind == "process" and (span.gain(name, "records_in") or not case.now.steps[name].queued):
        return None
    if span.gain(name, "records_out") or span.gain(name, "failed"):
        return None
    call = "commit" if case.now.steps[name].outbox else "write" if sink else "call"
    return Finding(
        name,
        f"backpressure starts here: a {call} does not return",
        f"It has waited for at least {duration(span.seconds)} without finishing a record.",
        _CHECK_THE_TARGET if sink else _LIMIT_THE_CALL,
    )


def _slow_function(case: Case, span: Span, step: Step, pace: str, per_second: float, queue: str) -> Finding | None:
    name, stats = step.name, case.stats(step.name)[0]
    concurrency, per_key = stats.concurrency or 1, stats.per_key
    allowed = concurrency * step.parallelism
    running = [sample.calls for sample in span.of(name)]
    calls = sum(running) / len(running)
    all_in_use = calls >= _IN_USE * allowed
    each = f", each for about {duration(calls / per_second)}" if per_second and all_in_use else ""
    evidence = f"{pace}, with {max(1, round(calls)):,} of {counted(allowed, 'allowed call')} running{each}. {queue}"
    if all_in_use:
        advice = (
            f"Raise concurrency= (now {concurrency}) if the service can take more, or make the call quicker. "
            f"{'' if per_second else _LIMIT_THE_CALL}"
        )
        return Finding(name, "backpressure starts here: all its calls are in use", evidence, advice.strip())
    overlap = "" if step.node.kind == "process" else f"If its calls may overlap, raise per_key= (now {per_key}). "
    top = None if per_key is None else top_key(case, name)
    if top is not None and per_key is not None and top.share * allowed > per_key:
        advice = f"One key's records take turns, so more concurrency= will not help. {overlap}{SPLIT_THE_KEY}"
        # A hot key among others, or else too few keys to fill the calls.
        cause = top.claim if top.hot or top.share >= 2 * top.next_share else f"it has only {top.distinct} keys"
        return Finding(name, f"backpressure starts here: {cause}", f"{evidence} {top.evidence}", advice)
    if max(running) >= _IN_USE * allowed:
        return None  # The calls have just sped up or slowed down, and the next look will tell.
    unordered = " If order does not matter, ordered=False lets others pass." if step.node.kind == "map_async" else ""
    return Finding(
        name, "backpressure starts here: records wait behind a few slow calls", evidence, _LIMIT_THE_CALL + unordered
    )


def _writes(case: Case, step: Step) -> str:
    batch_size = case.observer.environment.batch_size
    return (
        f"Have write send its whole list in one request. If the cost is per call, raise Job(batch_size=) (now "
        f"{batch_size}). If order does not matter, parallelism= (now {step.parallelism}) on the sink overlaps writes."
    )


_CHECK_THE_TARGET = "Check that the target is up and not waiting for a lock, and give the sink's requests a timeout."
_LIMIT_THE_CALL = "Bound each call with a timeout: map_async and for_each take timeout= and retry=Retry(attempts)."
_COMMITS = (
    "Check the target's load and locks. Commits run one at a time, so parallelism= will not help: have commit send "
    "each batch in one request, or aggregate before the sink so that there is less to publish."
)
