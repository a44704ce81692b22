"""State that is in use and does not fit in `cache_bytes`."""

from collections.abc import Iterator

from flowlet.core.errors import brief
from flowlet.core.status import Finding
from flowlet.state.hot import LARGE_BYTES
from flowlet.state.reads import Reading

from .case import Case, Harm, Ranked
from .wording import counted, duration, percent, size

_FEWEST_BEATS, _BEATS = 2, 10
# Of the step's time on the loop. Writing the values out again takes longer still.
_MUCH_READING = 0.25
_BUSY_READING = 0.02

_SMALLER_VALUES = (
    "A value is read and stored whole, so keep each one small: use an aggregator with a running result in place of "
    "Collect, shorter windows, or ctx.list and ctx.map, which are stored in parts."
)


def outgrown_cache(case: Case, troubled: set[str]) -> Iterator[Ranked]:
    """Reading small values back is what the disk is for. It counts only in the steps that are `troubled`."""
    options = case.observer.checkpoint_options
    if options is None or not case.running:
        return
    advice = f"Raise Checkpoints(cache_bytes=) (now {size(options.cache_bytes)})."
    for name in case.steps:
        if reading := slow_reading(case, name):
            large = reading.bytes >= LARGE_BYTES * reading.entries
            if name in troubled or (large and reading.seconds >= _BUSY_READING * reading.period):
                evidence = (
                    f"It read {counted(reading.entries, 'value')} ({size(reading.bytes)}) back from disk in "
                    f"{duration(reading.period)}, which took {percent(reading.seconds / reading.period)} of the time."
                )
                problem = "the state that it uses does not fit in cache_bytes"
                yield (
                    Harm.HOLDS_BACK,
                    Finding(name, problem, evidence, f"{advice} {_SMALLER_VALUES}" if large else advice),
                )
                continue
        hot = [each for stats in case.stats(name) for each in stats.state.hot]
        if (total := sum(each for _, each in hot)) > options.cache_bytes:
            key, largest = max(hot, key=lambda each: each[1])
            evidence = (
                f"It keeps {counted(len(hot), 'value')} in memory beyond the cache, {size(total)} in all, which each "
                f"checkpoint writes anew. The largest is that of {brief(key)}, with {size(largest)}."
            )
            problem = "values in constant use have outgrown cache_bytes"
            yield Harm.WORSENS, Finding(name, problem, evidence, f"{_SMALLER_VALUES} {advice}")


def slow_reading(case: Case, step: str) -> Reading | None:
    """What the step has read from disk, if that is much of its work."""
    readings = [stats.state.reading for stats in case.stats(step) if stats.state.reading.entries]
    if not readings or not case.has_run(_FEWEST_BEATS):
        return None
    periods, seconds, entries, sizes = zip(*readings)
    reading, span = Reading(max(periods), sum(seconds), sum(entries), sum(sizes)), case.last(_BEATS)
    on_loop = span.gain(step, "loop_seconds") / span.seconds
    return reading if reading.seconds >= _MUCH_READING * on_loop * reading.period else None
