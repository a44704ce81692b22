"""The watermark of a source: the least of its splits', leaving out those that have gone quiet."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from heapq import heappop, heappush, heapreplace

from flowlet.core.times import END_OF_TIME, START_OF_TIME


@dataclass(slots=True)
class Moment:
    """The wall clock, and a clock that stands still under backpressure, when nobody is looking for input."""

    wall_ms: int
    listening_ms: int


@dataclass(slots=True)
class Split:
    last_heard: Moment
    watermark: int = START_OF_TIME
    idle_since_ms: int | None = None
    # As last reported by the source, and when.
    backlog: int = 0
    reported_ms: int = START_OF_TIME
    in_heap: bool = False
    finished: bool = False


class Splits:
    """Owns a source's unfinished splits. A split's watermark may be raised from outside, and never lowered."""

    def __init__(self) -> None:
        self.unfinished: dict[str, Split] = {}
        # Every active split, by a watermark that it once had. An entry is corrected when it comes to the top.
        self._heap: list[tuple[int, int, Split]] = []

    def add(self, name: str, now: Moment) -> Split:
        split = self.unfinished.get(name)
        if split is None:
            split = self.unfinished[name] = Split(now)
            self._push(split)
        return split

    def hear(self, name: str, now: Moment) -> Split:
        split = self.add(name, now)
        split.last_heard = now
        split.idle_since_ms = None
        if not split.in_heap:
            self._push(split)
        return split

    def finish(self, name: str) -> None:
        self.unfinished.pop(name).finished = True
        if len(self._heap) > 2 * len(self.unfinished):
            self._heap = sorted(entry for entry in self._heap if not entry[2].finished)

    def report(self, backlog: Mapping[str, int], now: Moment) -> None:
        for name, amount in backlog.items():
            split = self.add(name, now) if amount else self.unfinished.get(name)
            if split is not None:
                if amount:
                    self.hear(name, now)
                split.backlog = amount
                split.reported_ms = now.wall_ms

    def keep_only(self, names: Collection[str]) -> None:
        for name in [name for name in self.unfinished if name not in names]:
            self.finish(name)

    def least(self, besides: Split | None = None) -> int:
        """The least watermark among the active splits, or END_OF_TIME if there is none."""
        heap = self._heap
        if len(heap) == 1 and heap[0][2] is besides:
            return END_OF_TIME
        while heap:
            watermark, rank, split = heap[0]
            if split.finished or split.idle_since_ms is not None:
                heappop(heap)
                split.in_heap = False
            elif watermark != split.watermark:
                heapreplace(heap, (split.watermark, rank, split))
            elif split is not besides:
                return watermark
            else:
                entry = heappop(heap)
                watermark = self.least()
                heappush(heap, entry)
                return watermark
        return END_OF_TIME

    def mark_idle(self, idle_after_ms: int, now: Moment, queued: Collection[str]) -> None:
        for name, split in self.unfinished.items():
            if split.idle_since_ms is None and not split.backlog and name not in queued:
                heard = split.last_heard
                quiet_ms = max(now.listening_ms - heard.listening_ms, split.reported_ms - heard.wall_ms)
                if quiet_ms >= idle_after_ms:
                    split.idle_since_ms = now.wall_ms - (quiet_ms - idle_after_ms)

    def last_heard(self) -> Iterator[Moment]:
        """Of the splits that are still to go idle."""
        return (split.last_heard for split in self.unfinished.values() if split.idle_since_ms is None)

    def _push(self, split: Split) -> None:
        split.in_heap = True
        heappush(self._heap, (split.watermark, id(split), split))
