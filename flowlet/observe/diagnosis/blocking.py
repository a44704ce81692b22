"""Code that holds the event loop, so that nothing else on it runs."""

from collections.abc import Iterator

from flowlet.core.status import Finding
from flowlet.plan.planner import Step

from .case import Case, Harm, Ranked
from .span import Span
from .wording import counted, duration, percent

_BEATS, _ASLEEP_BEATS = 10, 2
# What asyncio's debug mode calls a slow callback, less what a coarse reading of the machine's load may take off.
_LONG_SECONDS = 0.08
_DEAR_RECORD_SECONDS = 0.04
# One long call may be an import, or a model being loaded. This long, it matters all the same.
_LONG_ONCE_SECONDS = 1.0
_HOST_SECONDS, _HOST_TIMES = 0.1, 3
_ASLEEP_SECONDS_PER_RECORD = 200e-6
# `run_blocking` lends the GIL in the name of the step that awaits it, a millisecond at a time.
_LONGER_THAN_A_LOAN_SECONDS = 0.005


def blocked_loop(case: Case) -> Iterator[Ranked]:
    span = case.last(_BEATS)
    intervals = list(span.intervals())
    for name, step in case.steps.items():
        if evidence := _long_holds(span, intervals, step) or _short_waits(case, step):
            waits = span.asleep_seconds(name) > span.cpu_seconds(name)
            yield Harm.BLOCKS_LOOP, Finding(name, "it blocks the event loop", evidence, _advice(step, waits))
    lags = [lag for interval in intervals if (lag := _unexplained_lag(interval)) >= _HOST_SECONDS]
    if len(lags) >= _HOST_TIMES:
        evidence = (
            f"The loop stood still at least {len(lags)} times in {duration(span.seconds)}, for up to "
            f"{duration(max(lags))} that no step, garbage collection or other process accounts for."
        )
        advice = (
            "Look for a blocking call in the program around the job, such as in an async handler, or in another job "
            "on the same loop. With PYTHONASYNCIODEBUG=1, asyncio logs the task. Move the call to run_blocking."
        )
        yield Harm.BLOCKS_LOOP, Finding("", "code outside the job's steps blocks the event loop", evidence, advice)


def _long_holds(span: Span, intervals: list[Span], step: Step) -> str | None:
    name = step.name
    count, records = int(span.gain(name, "long_holds")), span.records(name)
    if not count:
        return None
    # The longest of each interval, less all that others may have added to it.
    holds = [i.last.steps[name].recent_hold_seconds - i.starved - i.collecting for i in intervals]
    longest = max(holds)
    repeated = sum(hold >= _LONG_SECONDS for hold in holds) >= 2 or (count >= 3 and longest >= _LONG_SECONDS)
    if not (repeated or longest >= _LONG_ONCE_SECONDS):
        # On a loaded machine, what counts is that every record is dear.
        longest = (span.cpu_seconds(name) if _awaits(span, step) else span.own_seconds(name)) / max(records, count)
        if count < 3 or longest < _DEAR_RECORD_SECONDS:
            return None
    return (
        f"It held the loop for over 50 ms {counted(count, 'time')} in {duration(span.seconds)}, and for "
        f"{duration(longest)} at a stretch. Meanwhile no other step, checkpoint or request of the host could run."
    )


def _short_waits(case: Case, step: Step) -> str | None:
    """Calls such as a quick query are each too short to stand out, but keep the loop asleep most of the time."""
    span, name = case.last(_ASLEEP_BEATS), step.name
    asleep, records = span.asleep_seconds(name), span.records(name)
    if not case.has_run(_ASLEEP_BEATS) or not records or asleep < _ASLEEP_SECONDS_PER_RECORD * records:
        return None
    share = asleep / (span.had_core * span.seconds or span.seconds)
    if share < 0.5:
        return None
    if _awaits(span, step):
        holds = [i.last.steps[name].recent_hold_seconds - i.starved for i in span.intervals()]
        if sum(hold > _LONGER_THAN_A_LOAN_SECONDS for hold in holds) < 2:
            return None
    return (
        f"It holds the loop without using the CPU for {duration(asleep / records)} a record, which is "
        f"{percent(share)} of the time. Meanwhile no other step, checkpoint or request of the host can run."
    )


def _awaits(span: Span, step: Step) -> bool:
    return step.node.connector is not None or any(sample.calls for sample in span.of(step.name))


def _unexplained_lag(interval: Span) -> float:
    # A timer waits for a round of the loop, in which each step may have a turn or two.
    steps = 2 * sum(step.recent_hold_seconds * len(step.subtasks) for step in interval.last.steps.values())
    lag = interval.last.process.loop_lag_seconds
    return lag - min(steps, interval.on_loop) - interval.starved - interval.collecting


def _advice(step: Step, waits: bool) -> str:
    cause = "It waits without using the CPU, as time.sleep and a synchronous client do. " if waits else ""
    if step.node.connector is not None or step.node.kind == "map_async":
        return f"{cause}An async def must await: use an async client, or `await run_blocking(fn, ...)` for the call."
    if step.node.kind in ("process", "for_each"):
        return f"{cause}Make the function an async def, and `await run_blocking(fn, ...)` or an async client in it."
    return (
        f"{cause}Move the slow call into map_async(fn, concurrency=), and there `await run_blocking(fn, ...)` or an "
        "async client. Await a process pool for long computations."
    )
