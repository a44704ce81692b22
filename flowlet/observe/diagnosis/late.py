"""Many late records, and the delay that would have caught them."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from flowlet.core.status import Finding
from flowlet.operators.outputs import LATE

from .case import Case, Harm, Ranked
from .wording import duration, instant, option_seconds, percent

_BEATS = 30
_FEWEST = 10
# A flow that consumes `.late` expects some.
_SHARE_IF_DROPPED, _SHARE_IF_CONSUMED = 0.01, 0.05
_MOST = 0.95
_FAR_FUTURE_MS = 60_000


def late_records(case: Case) -> Iterator[Ranked]:
    span = case.last(_BEATS if case.running else float("inf"))
    for name, step in case.steps.items():
        late, taken = span.gain(name, "late"), span.gain(name, "records_in")
        consumed = any(edge.tap.port == LATE for edge in step.outputs)
        if late < max(_FEWEST, taken * (_SHARE_IF_CONSUMED if consumed else _SHARE_IF_DROPPED)):
            continue
        behind: Counter[int] = Counter()
        for stats, before, after in zip(
            case.stats(name), span.first.steps[name].subtasks, span.last.steps[name].subtasks
        ):
            behind += stats.lateness.latest(after.late - before.late)
        if not behind:
            continue
        fate = "went to .late" if consumed else "were dropped, as nothing consumes .late"
        evidence = (
            f"{late:,.0f} of {max(late, taken):,.0f} records in {duration(span.seconds)} came after the watermark had "
            f"passed them, by up to {duration(max(behind) / 1000)}, and {fate}."
        )
        problem = f"{percent(late / max(late, taken))} of its records are late"
        yield Harm.DROPS_RECORDS, Finding(name, problem, evidence, _advice(case, name, behind))


def _advice(case: Case, name: str, behind: Counter[int]) -> str:
    stamps = {origin: stats for origin in case.time_origins(name) if (stats := case.stats(origin)[0]).event_time}
    worst_ms, usual_ms = max(behind), _covering(behind, _MOST)
    delays = {origin: case.delay_ms(origin) for origin, stamp in stamps.items() if not stamp.own_watermarks}
    advice = []
    watermark = case.now.steps[name].watermark_ms
    if watermark is not None and watermark > case.now.time_ms + _FAR_FUTURE_MS:
        advice.append(
            f"The watermark is in the future, at {instant(watermark)}, so a timestamp or its unit was wrong. "
            "EventTime(max_future=) keeps such a record from moving it. If that time is right:"
        )
    for origin, stamp in stamps.items():
        if (time := stamp.event_time) and time.idle_after_ms is not None and time.advances_when_idle:
            advice.append(
                f"If they came after a silence of {origin!r}, its watermark had followed the clock meanwhile, "
                "which EventTime(when_all_idle='hold') prevents. Otherwise:"
            )
    if delays:
        settings = " and ".join(
            f"delay={option_seconds(delay + worst_ms)} on {origin!r} (now {delay / 1000:.15g})"
            for origin, delay in delays.items()
        )
        advice.append(
            f"In EventTime, {settings} would have caught them all. "
            f"Results then come {duration(worst_ms / 1000)} later in event time."
        )
        if len(delays) == 1 and 2 * usual_ms <= worst_ms:
            [delay] = delays.values()
            advice.append(f"delay={option_seconds(delay + usual_ms)} would have caught {percent(_MOST)}.")
    for origin in sorted(stamps.keys() - delays.keys()):
        advice.append(f"{origin!r} makes its own watermarks: hold them back by {duration(worst_ms / 1000)} more.")
    node = case.steps[name].node
    if node.kind == "window":
        lateness = option_seconds(worst_ms + 1)
        advice.append(f"Or keep results prompt, and have them corrected, with window(allowed_lateness={lateness}).")
    return " ".join(advice)


def _covering(behind: Counter[int], share: float) -> int:
    bounds = sorted(behind)
    totals = accumulate(behind[bound] for bound in bounds)
    return next(bound for bound, total in zip(bounds, totals) if total >= share * behind.total())
