"""The watermark of a source: the least of its splits', leaving out those that have gone quiet."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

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


class Splits:
    def __init__(self) -> None:
        self.unfinished: dict[str, Split] = {}

    def add(self, name: str, now: Moment) -> Split:
        split = self.unfinished.get(name)
        if split is None:
            split = self.unfinished[name] = Split(now)
        return split

    def hear(self, name: str, now: Moment) -> Split:
        split = self.add(name, now)
        split.last_heard = now
        split.idle_since_ms = None
        return split

    def report(self, backlog: Mapping[str, int], now: Moment) -> None:
        for name, amount in backlog.items():
            split = self.add(name, now) if amount else self.unfinished.get(name)
            if split is not None:
                if amount:
                    self.hear(name, now)
                split.backlog = amount
                split.reported_ms = now.wall_ms

    def keep_only(self, names: Collection[str]) -> None:
        self.unfinished = {name: split for name, split in self.unfinished.items() if name in names}

    def least(self, besides: Split | None = None) -> int:
        """The least watermark among the active splits, or END_OF_TIME if there is none."""
        least = END_OF_TIME
        for split in self.unfinished.values():
            if split.watermark < least and split.idle_since_ms is None and split is not besides:
                least = split.watermark
                if least == START_OF_TIME:  # Thousands of unread files would otherwise take quadratic time.
                    break
        return least

    def mark_idle(self, idle_after_ms: int, now: Moment, queued: Collection[str]) -> None:
        for name, split in self.unfinished.items():
            if split.idle_since_ms is None and not split.backlog and name not in queued:
                heard = split.last_heard
                quiet_ms = max(now.listening_ms - heard.listening_ms, split.reported_ms - heard.wall_ms)
                if quiet_ms >= idle_after_ms:
                    split.idle_since_ms = now.wall_ms - (quiet_ms - idle_after_ms)
