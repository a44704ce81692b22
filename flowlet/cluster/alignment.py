"""Keeps the workers together in event time.

One that read far ahead would keep every window open. One whose watermark followed the clock while the others were
still at work would close their windows too soon.

A worker without splits holds nobody back. When a split appears or wakes, its worker takes a checkpoint to tell the
others, whose watermark goes on until then. A worker that has died is not idle, but one that froze while idle still is.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from flowlet.core.times import START_OF_TIME
from flowlet.operators.assign_time import Quiet, StampEventTime
from flowlet.runtime.execution import Execution

# Event time has no scale of its own, and what a lead costs is records.
MOST_LEAD_RECORDS = 500_000
_MOST_SAMPLES = 4096


class Standing(NamedTuple):
    """Of one worker, or of all together."""

    # By source, the least watermark among the splits that have a backlog.
    fronts: Mapping[str, int]
    # By each step whose watermark may follow the clock.
    quiet: Mapping[str, Quiet]


def drifting_stamps(execution: Execution) -> Iterator[tuple[str, StampEventTime]]:
    for name, step in execution.plan.steps.items():
        for operator in execution.operators[name] if step.divided else ():
            if isinstance(operator, StampEventTime) and operator.may_drift:
                yield name, operator


def standing_of(execution: Execution) -> Standing:
    subtasks = [Standing({}, {name: stamp.quiet()}) for name, stamp in drifting_stamps(execution)]
    return all_together([Standing(_fronts(execution), {}), *subtasks])


def all_together(standings: Sequence[Standing | None]) -> Standing:
    """A worker that has not been heard from is not quiet."""
    fronts: dict[str, int] = {}
    quiet: dict[str, Quiet] = {}
    for standing in filter(None, standings):
        fronts |= {name: min(front, fronts.get(name, front)) for name, front in standing.fronts.items()}
        quiet |= {name: each.joined(quiet.get(name, each)) for name, each in standing.quiet.items()}
    return Standing(fronts, {} if None in standings else quiet)


def _fronts(execution: Execution) -> dict[str, int]:
    """A split that is idle, finished or merely up to date has no backlog, and so holds nobody back."""
    fronts = {}
    for name, reader in execution.readers.items():
        step, progress = execution.plan.steps[name], reader.progress
        if step.node.workers > 1 and step.watermarks_wanted and not (reader.ended or reader.preload):
            marks = [progress.watermark_ms(split) for split, backlog in progress.backlog.items() if backlog]
            if marks:
                fronts[name] = min(START_OF_TIME if mark is None else mark for mark in marks)
    return fronts


class Leads:
    """Knows how many records each source has read since it was where the hindmost worker is now."""

    def __init__(self) -> None:
        self._samples: defaultdict[str, deque[tuple[int, int]]] = defaultdict(lambda: deque(maxlen=_MOST_SAMPLES))

    def too_long(self, source: str, front: int, records_read: int, others: int | None) -> bool:
        samples = self._samples[source]
        if not samples or samples[-1] != (front, records_read):
            samples.append((front, records_read))
        while samples and (others is None or samples[0][0] <= others or front <= others):
            samples.popleft()
        return bool(samples) and records_read - samples[0][1] > MOST_LEAD_RECORDS
