"""The split, or the source, that holds a watermark back while others are ahead."""

from collections.abc import Iterator
from typing import NamedTuple

from flowlet.core.event_time import TimeRules
from flowlet.core.status import Finding
from flowlet.core.times import END_OF_TIME, START_OF_TIME

from ..metrics import JobMetrics
from .case import Case, Harm, Ranked
from .wording import duration, instant

# How long a split must have been behind: by far, without any record, or by a little while others go on.
_FAR_BEATS, _UNHEARD_BEATS, _NEAR_BEATS = 3, 5, 10
_FAR_MS = 60_000


class _Part(NamedTuple):
    step: str
    split: str


class _Progress(NamedTuple):
    # The largest timestamp so far, so that sources with different delays compare.
    reached_ms: int
    backlog: int
    idle: bool


def held_watermarks(case: Case) -> Iterator[Ranked]:
    if not case.running or case.preloading or not case.has_run(_FAR_BEATS):
        return
    seen: set[_Part] = set()
    for name, step in case.steps.items():
        if step.node.uses_watermarks:
            origins = [o for o in case.time_origins(name) if case.stats(o)[0].output_watermark < END_OF_TIME]
            parts = _parts(case, origins, case.now)
            active = [part for part in parts if not parts[part].idle]
            if not active:
                continue
            holder = min(active, key=lambda part: parts[part].reached_ms - case.delay_ms(part.step))
            leader = max(parts, key=lambda part: parts[part].reached_ms)
            if holder not in seen and (finding := _examine(case, name, origins, holder, leader)):
                seen.add(holder)
                yield Harm.NO_RESULTS, finding


def _parts(case: Case, origins: list[str], sample: JobMetrics) -> dict[_Part, _Progress]:
    """A step that has no splits, or none yet, is one part."""
    parts = {}
    for origin in origins:
        step, stats, delay = sample.steps[origin], case.stats(origin)[0], case.delay_ms(origin)
        splits = step.splits if stats.event_time else ()
        rows = [(split.name, split.watermark_ms, split.backlog, split.idle) for split in splits]
        for split, watermark, backlog, idle in rows or [("", step.watermark_ms, step.backlog, stats.idle)]:
            reached = START_OF_TIME if watermark is None else watermark + delay
            parts[_Part(origin, split)] = _Progress(reached, backlog or 0, idle)
    return parts


def _examine(case: Case, waiter: str, origins: list[str], holder: _Part, leader: _Part) -> Finding | None:
    parts = _parts(case, origins, case.now)
    held, lead = parts[holder], parts[leader]
    gap_ms, unheard = lead.reached_ms - held.reached_ms, held.reached_ms == START_OF_TIME
    beats = _UNHEARD_BEATS if unheard else _FAR_BEATS if gap_ms >= _FAR_MS else _NEAR_BEATS
    span, time = case.last(beats), case.stats(holder.step)[0].event_time
    if gap_ms <= 0 or not case.has_run(beats) or time is None:
        return None
    # Then the split is not the cause, and another finding names that.
    if case.now.steps[holder.step].problem is not None or span.rates[holder.step].backpressured > 0.5:
        return None
    earlier, nothing = _parts(case, origins, span.first), _Progress(START_OF_TIME, 0, False)
    held_before, lead_before = earlier.get(holder, nothing), earlier.get(leader, nothing)
    stands, others_go_on = held_before.reached_ms == held.reached_ms, lead.reached_ms > lead_before.reached_ms
    gap_before_ms = lead_before.reached_ms - held_before.reached_ms
    busy = span.on_loop > span.seconds / 2
    if held.backlog and (busy or lead.backlog or lead_before.backlog):
        return None  # A backfill, which has not come round to it yet.
    if stands:
        # In a job that has gone quiet as a whole, some split is bound to be a little behind.
        stranded = gap_ms >= _FAR_MS and not held.backlog and time.idle_after_ms is None
        holds = gap_before_ms > 0 and (others_go_on or stranded)
    else:
        # A backfill reads its splits at different paces, and a split may be catching up.
        holds = others_go_on and not (held.backlog or busy) and _FAR_MS <= gap_before_ms <= gap_ms + _FAR_MS / 60
    if not holds:
        return None
    where = "has given no record" if unheard else f"{'stands' if stands else 'is'} at {instant(held.reached_ms)}"
    ahead = "" if unheard else f", {duration(gap_ms / 1000)} ahead"
    entries = case.now.steps[waiter].state_keys
    evidence = (
        f"The {_label(holder)} {where}"
        f"{f' for at least {duration(span.seconds)}' if stands else ''}, while the {_label(leader)} has reached "
        f"{instant(lead.reached_ms)}{ahead}. Step {waiter!r} waits for it, with {entries:,} entries of state."
    )
    problem = f"split {holder.split!r} holds the watermark back" if holder.split else "it holds the watermark back"
    return Finding(holder.step, problem, evidence, _advice(time, held, stands))


def _label(part: _Part) -> str:
    return f"split {part.split!r} of {part.step!r}" if part.split else f"step {part.step!r}"


def _advice(time: TimeRules, held: _Progress, stands: bool) -> str:
    if not stands:
        return "Its records keep coming, but with old timestamps. Check the clock and the lag of what produces them."
    if held.backlog:
        return (
            f"It has a backlog of {held.backlog:,} that the source is not reading, so it never counts as idle. "
            "Check that it can be read. A source should read first where context.watermark_ms(split) is lowest."
        )
    if time.idle_after_ms is not None:
        return (
            f"Check what produces its records. The watermark leaves it out after idle_after="
            f"{time.idle_after_ms / 1000:.15g} seconds without any, and a shorter time does so sooner."
        )
    return (
        "Check what produces its records. If it may be quiet, set EventTime(idle_after=) to the longest silence "
        "worth waiting for, and the watermark goes on without it. While every split is quiet it then follows the "
        "clock, so an outage of the producers can make their records late: add when_all_idle='hold' to prevent that, "
        "at the price that the last windows wait for the next record."
    )
