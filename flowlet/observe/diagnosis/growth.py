"""State, and a step's cost for each record, that keep growing."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from math import inf
from statistics import median

from flowlet.core.status import Finding
from flowlet.plan.planner import Step

from ..metrics import JobMetrics
from .case import Case, Harm, Ranked
from .keys import top_key
from .span import Span
from .wording import duration, size

# The longer the span, the smaller the share by which state must have grown in it.
_STATE_SPANS = ((inf, 1800, 0.0), (180, 180, 0.1), (60, 15, 0.5), (15, 15, 0.5))
_MANY_ENTRIES, _MANY_BYTES = 10_000, 1 << 20
# State that has timers or a ttl is expected to level off, though perhaps not soon.
_EXPIRING_BEATS, _EXPIRING_BYTES = 1800, 64 << 20
_BEARABLE_BYTES = 1 << 30
# How long state must stand still to have levelled off. Between checkpoints, values are sized only now and then.
_SETTLED_BEATS, _BEATS_PER_SIZING = 3, 17

_COST_SPANS = (inf, 180, 30, 8)
_DEAR_SECONDS = 20e-6
# With less, chance decides in which step the machine interrupts the job.
_ENOUGH_CPU_SECONDS = 0.15

Measure = Callable[[JobMetrics], float]


def growing_state(case: Case) -> Iterator[Ranked]:
    if not case.running:
        return
    spans = [(case.last(beats), least) for beats, fewest, least in _STATE_SPANS if case.has_run(fewest)]
    for name, step in case.steps.items():
        if case.now.steps[name].state_keys or case.now.steps[name].state_on_disk:
            found = (_state_evidence(case, span, step, least) for span, least in spans)
            if evidence := next(filter(None, found), None):
                yield Harm.WORSENS, Finding(name, "its state keeps growing", evidence, _state_advice(case, step))


def _state_evidence(case: Case, span: Span, step: Step, least_share: float) -> str | None:
    name, first, last = step.name, span.first.steps[step.name], span.last.steps[step.name]
    if _expected_to_end(case, span, step):
        return None
    lasted = f"in {duration(span.seconds)}, and shows no sign of levelling off"
    if last.state_on_disk:
        # What is in memory now only follows the budget. The store is shared, so the busiest such step stands for it.
        on_disk = [other for other, figures in span.last.steps.items() if figures.state_on_disk]
        before, after = span.first.checkpoints.store_bytes or 0, span.last.checkpoints.store_bytes or 0
        if name == max(on_disk, key=span.records) and _keeps_growing(
            case, span, lambda sample: sample.checkpoints.store_bytes or 0, max(_MANY_BYTES, least_share * before)
        ):
            return f"It has outgrown cache_bytes. The store went from {size(before)} to {size(after)} {lasted}."
        return None
    memory = f"{size(first.state_bytes)} to {size(last.state_bytes)}"
    entries = max(_MANY_ENTRIES, least_share * first.state_keys)
    if _keeps_growing(case, span, lambda sample: sample.steps[name].state_keys, entries):
        return f"It went from {first.state_keys:,} to {last.state_keys:,} entries ({memory}) {lasted}."
    growth = max(_MANY_BYTES, least_share * first.state_bytes)
    middle = span.samples[len(span.samples) // 2].steps[name]
    values_grow = last.state_bytes * middle.state_keys > 1.01 * middle.state_bytes * last.state_keys
    settled_beats = _BEATS_PER_SIZING if values_grow else _SETTLED_BEATS
    if _keeps_growing(case, span, lambda sample: sample.steps[name].state_bytes, growth, settled_beats):
        what = "Its values grow: it" if values_grow else "It"
        return f"{what} went from {memory} ({last.state_keys:,} entries) {lasted}."
    return None


def _keeps_growing(case: Case, span: Span, measure: Measure, least: float, settled_beats: int = _SETTLED_BEATS) -> bool:
    quarters = span.quarters()
    if not quarters or measure(span.last) - measure(span.first) < least:
        return False
    # Medians, since sizes are estimates. While a fixed set of keys fills up, the steps between them get smaller.
    levels = [(median(s.uptime_seconds for s in q.samples), median(map(measure, q.samples))) for q in quarters]
    slopes = [(later[1] - earlier[1]) / (later[0] - earlier[0]) for earlier, later in pairwise(levels)]
    if min(slopes) <= 0 or slopes[-1] < 0.7 * slopes[0]:
        return False
    end = case.last(max(settled_beats, span.seconds / case.beat / 10))
    return measure(end.last) - measure(end.first) >= slopes[-1] * end.seconds / 4


def _expected_to_end(case: Case, span: Span, step: Step) -> bool:
    middle = span.samples[len(span.samples) // 2]
    name, first, last = step.name, middle.steps[step.name], span.last.steps[step.name]
    backlogs = [
        (before.backlog, after.backlog)
        for before, after in zip(middle.steps.values(), span.last.steps.values())
        if before.backlog is not None and after.backlog is not None
    ]
    read, left = sum(before - after for before, after in backlogs), sum(after for _, after in backlogs)
    if read > 0 and left and (last.state_bytes - first.state_bytes) * left / read < _BEARABLE_BYTES:
        return True  # A backfill, whose end is in sight.
    if _cleared_by_watermark(step):
        return first.watermark_ms != last.watermark_ms
    expires = step.node.kind not in ("window", "asof_join") and any(
        stats.state.has_timers for stats in case.stats(name)
    )
    return expires and (span.seconds < _EXPIRING_BEATS * case.beat or last.state_bytes < _EXPIRING_BYTES)


def _cleared_by_watermark(step: Step) -> bool:
    node = step.node
    if node.kind == "window":
        return node.definition["window"] not in ("Count", "Global")
    if node.kind in ("distinct", "in_time_order"):
        return node.uses_watermarks
    if node.kind == "asof_join":
        return node.definition["tolerance_ms"] is not None
    return node.kind in ("join", "interval_join") or bool(node.definition.get("expires"))


def _state_advice(case: Case, step: Step) -> str:
    kind = step.node.kind
    if _cleared_by_watermark(step):
        cure = (
            "Only the watermark clears it, and that stands still. Check that the timestamps advance, that "
            "EventTime's unit= is right, and that a quiet input has idle_after=."
        )
    elif kind == "distinct":
        cure = "It remembers each value for `within`. Shorten that, or compare a small field such as an id."
    elif kind in ("stateful_map", "stateful_flat_map"):
        cure = "Give it a ttl=, or return None as the state of a key that is done with, and keep each value bounded."
    elif kind == "process":
        cure = "Give ctx.value, ctx.list and ctx.map a ttl=, or clear them in a timer."
    elif kind == "asof_join":
        cure = "It keeps each key's latest version for good: give it a tolerance=. A quiet input needs idle_after=."
    elif kind == "window":
        cure = "Count and Global windows keep a key until the input ends. Use a Tumbling, Sliding or Session window."
    else:
        cure = "A table keeps every key for good. Aggregate in a window, or use stateful_map with a ttl=."
    options = case.observer.checkpoint_options
    if options is None:
        return f"{cure} If it is meant to be large, checkpoints=Checkpoints(directory) lets it spill to disk."
    return f"{cure} If it is meant to be large, what exceeds cache_bytes ({size(options.cache_bytes)}) stays on disk."


def growing_cost(case: Case) -> Iterator[Ranked]:
    if not case.running or not case.has_run(min(_COST_SPANS)):
        return
    cuts = [case.last(beats).quarters() for beats in _COST_SPANS]
    cuts = [quarters for quarters in cuts if quarters and all(q.cpu >= _ENOUGH_CPU_SECONDS for q in quarters)]
    recent = case.last(3)
    # A connector's time goes by the call and includes waits for its threads, so it says little about a record.
    for name in (name for name, step in case.steps.items() if step.node.connector is None):
        for quarters in cuts:
            # At a low rate, the cost of a batch is spread over fewer records, so only a busy step can be judged.
            if quarters[-1].gain(name, "loop_seconds") < quarters[-1].seconds / 4:
                continue
            if not all(part.records(name) for part in (*quarters, recent)):
                continue
            *costs, present = [part.cpu_seconds(name) / part.records(name) for part in (*quarters, recent)]
            rising = all(later > 1.05 * earlier for earlier, later in pairwise(costs))
            if rising and costs[-1] >= max(_DEAR_SECONDS, 2 * costs[0]) and present > costs[1]:
                yield Harm.WORSENS, _dearer(case, name, quarters, costs)
                break


def _dearer(case: Case, name: str, quarters: list[Span], costs: list[float]) -> Finding:
    first, last = quarters[0].first.steps[name], case.now.steps[name]
    seconds = sum(quarter.seconds for quarter in quarters)
    evidence = f"Its CPU time for a record went {', '.join(map(duration, costs))} over {duration(seconds)}."
    if last.state_bytes > 2 * first.state_bytes:
        evidence += f" Its state went from {size(first.state_bytes)} to {size(last.state_bytes)}."
    if case.steps[name].heads_chain and (top := top_key(case, name)) is not None and top.hot:
        evidence += f" {top.evidence}"
    advice = (
        "Look for code that copies, scans or sorts something that grows, such as a list in its state. Keep a running "
        "result instead, use ctx.list or ctx.map for large collections, or bound them with a ttl=."
    )
    if last.state_on_disk:
        advice = f"Its state no longer fits in memory: raise Checkpoints(cache_bytes=) if you can. {advice}"
    return Finding(name, "its cost per record keeps growing", evidence, advice)
