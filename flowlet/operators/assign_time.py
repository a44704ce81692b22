"""Stamps records with their time, and makes the watermarks that follow from it."""

from typing import Any

from flowlet.core.batch import Batch, Origin, clamp
from flowlet.core.event_time import EventTime, IngestionTime, TimeRules, rules_of
from flowlet.core.source import Source
from flowlet.core.times import END_OF_TIME, START_OF_TIME

from .base import Context, Operator
from .splits import Moment, Splits
from .stats import OperatorStats
from .timestamps import TimestampReader

# How often a quiet stream's watermark follows the clock.
TICK_MS = 100
_WHOLE_STREAM = Origin("")


class Stamp(Operator):
    """A source, or `assign_time`. Its input's watermarks mean nothing to it, except for the last."""

    def process(self, batch: Batch, port: int) -> None:
        origin = batch.origin or _WHOLE_STREAM
        # Undecodable input travels in order with the records, so that a checkpoint counts it once.
        for record, error in origin.failures:
            self.guard.set_aside(record, error)
        self._stamp(batch, origin)

    def _stamp(self, batch: Batch, origin: Origin) -> None:
        self.outputs.emit(Batch(batch.values, None, batch.keys))

    def advance(self, watermark: int, limit: int) -> bool:
        self.watermark = watermark
        if watermark == END_OF_TIME:
            self.alarm_ms = None
            self.outputs.advance(watermark)
        return True


class StampIngestionTime(Stamp):
    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        if self.context.watermarks_wanted and self.watermark < END_OF_TIME:
            self.alarm_ms = self.context.clock.now_ms()

    def _stamp(self, batch: Batch, origin: Origin) -> None:
        self.outputs.advance(self.context.clock.now_ms())
        # The watermark, since the wall clock can be set back.
        self.outputs.emit(Batch(batch.values, [self.outputs.watermark] * len(batch), batch.keys))

    def work(self, limit: int) -> None:
        now = self.context.clock.now_ms()
        self.outputs.advance(now)
        self.alarm_ms = now + TICK_MS


class StampEventTime(Stamp):
    def __init__(self, context: Context, time: TimeRules, source: Source[Any] | None) -> None:
        super().__init__(context)
        self.splits = Splits()
        self._timestamps = TimestampReader(time, context.guard, context.clock)
        self._time = time
        self._idle_after_ms = time.idle_after_ms
        self._source = source
        self._own_watermarks = source is not None and source.own_watermarks
        self._last_active = self.now()
        # While all splits are idle: the watermark minus the wall clock.
        self._drift_ms: int | None = None

    def now(self) -> Moment:
        wall_ms = self.context.clock.now_ms()
        return Moment(wall_ms, wall_ms - self.context.host.stalled_ms)

    def stats(self) -> OperatorStats:
        splits = list(self.splits.unfinished.items())
        return super().stats()._replace(event_time=self._time, own_watermarks=self._own_watermarks, splits=splits)

    def memo(self) -> dict[str, int]:
        return {name: split.watermark for name, split in self.splits.unfinished.items()}

    def recover(self, memo: dict[str, int] | None, unfinished: list[Batch]) -> None:
        for name, watermark in (memo or {}).items():
            self.splits.add(name, self.now()).watermark = watermark
        if self._idle_after_ms is not None and self.watermark < END_OF_TIME:
            self.alarm_ms = self.context.clock.now_ms()

    def _stamp(self, batch: Batch, origin: Origin) -> None:
        self._last_active = self.now()
        split = self.splits.hear(origin.split, self._last_active)
        self.idle, self._drift_ms = False, None
        others = self.splits.least(besides=split)
        batch = self._timestamps.read(batch)
        if batch.timestamps and (bounds := batch.bounds) and not self._own_watermarks:
            if self.context.watermarks_wanted:
                trail = self._trail(batch.timestamps, split.watermark)
                batch = batch.with_watermarks(clamp(trail, self.outputs.watermark, others))
            split.watermark = max(split.watermark, bounds[1] - self._time.delay_ms)
        self.outputs.emit(batch)
        if origin.watermark is not None:
            split.watermark = max(split.watermark, origin.watermark)
        if origin.finished:
            del self.splits.unfinished[origin.split]
        # When the last split has finished, more may come: only the end of the source is the end of time.
        self.outputs.advance(others if origin.finished and others < END_OF_TIME else min(split.watermark, others))

    def _trail(self, timestamps: list[int], watermark: int) -> list[int]:
        """The split's watermark before each record."""
        delay = self._time.delay_ms
        before, highest = watermark, watermark + delay
        column = [(watermark := (highest := time) - delay) if time > highest else watermark for time in timestamps]
        column.insert(0, before)
        column.pop()
        return column

    def work(self, limit: int) -> None:
        assert self._idle_after_ms is not None
        now = self.now()
        self.alarm_ms = now.wall_ms + max(1, min(TICK_MS, self._idle_after_ms // 4))
        if self._source is not None and self._source.problem is not None:
            self.idle, self._drift_ms, self._last_active = False, None, now
            for name in self.splits.unfinished:
                self.splits.hear(name, now)
            return
        queued = {(batch.origin or _WHOLE_STREAM).split for batch in self.context.host.waiting()}
        self.splits.mark_idle(self._idle_after_ms, now, queued)
        least = self.splits.least()
        quiet_ms = now.listening_ms - self._last_active.listening_ms
        self.idle = least == END_OF_TIME and not queued and quiet_ms >= self._idle_after_ms
        if self.idle:
            if self._time.advances_when_idle:
                self._follow_the_clock(now.wall_ms, quiet_ms - self._idle_after_ms)
        else:
            self._drift_ms = None
            if least < END_OF_TIME:
                self.outputs.advance(least)

    def _follow_the_clock(self, now_ms: int, idle_for_ms: int) -> None:
        if self._drift_ms is None:
            splits = self.splits.unfinished.values()
            stood_at = max([self.outputs.watermark, *(split.watermark for split in splits)])
            if stood_at == START_OF_TIME:
                return
            since_ms = max([now_ms - idle_for_ms, *(split.idle_since_ms or 0 for split in splits)])
            self._drift_ms = stood_at - since_ms
        self.outputs.advance(now_ms + self._drift_ms)


def stamp_operator(
    context: Context, time: EventTime[Any] | IngestionTime | None, source: Source[Any] | None = None
) -> Operator:
    if isinstance(time, EventTime):
        return StampEventTime(context, rules_of(time), source)
    return Stamp(context) if time is None else StampIngestionTime(context)


def needs_alarms(time: EventTime[Any] | IngestionTime) -> bool:
    return not isinstance(time, EventTime) or rules_of(time).idle_after_ms is not None
