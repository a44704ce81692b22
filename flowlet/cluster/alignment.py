"""Keeps a worker from reading far ahead of the others in event time, where every window would have to stay open."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from flowlet.core.times import START_OF_TIME
from flowlet.runtime.execution import Execution

# Event time has no scale of its own, and what a lead costs is records.
MOST_LEAD_RECORDS = 500_000
_MOST_SAMPLES = 4096

# By source, the least watermark among the splits that have a backlog.
Fronts = Mapping[str, int]


def fronts_of(execution: Execution) -> dict[str, int]:
    """A split that is idle, finished or merely up to date has no backlog, and so holds nobody back."""
    fronts = {}
    for name, reader in execution.readers.items():
        step, progress = execution.plan.steps[name], reader.progress
        if step.node.workers > 1 and step.watermarks_wanted and not (reader.ended or reader.preload):
            marks = [progress.watermark_ms(split) for split, backlog in progress.backlog.items() if backlog]
            if marks:
                fronts[name] = min(START_OF_TIME if mark is None else mark for mark in marks)
    return fronts


def hindmost(all_fronts: Iterable[Fronts]) -> dict[str, int]:
    least: dict[str, int] = {}
    for fronts in all_fronts:
        least |= {name: min(front, least.get(name, front)) for name, front in fronts.items()}
    return least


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
