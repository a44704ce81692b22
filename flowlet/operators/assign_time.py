"""Stamps records with their time, and makes the watermarks that follow from it."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from flowlet.core.batch import Batch, Origin
from flowlet.core.event_time import EventTime, IngestionTime, TimeRules, rules_of
from flowlet.core.frame import Frame
from flowlet.core.source import Source
from flowlet.core.times import END_OF_TIME, START_OF_TIME, spell_ms
from flowlet.state.timers import NEVER

from .base import Context, Operator, OperatorSnapshot, Ticking
from .repeats import Repeats
from .splits import Moment, Splits
from .stats import OperatorStats
from .timestamps import TimestampReader

# How often a quiet stream's watermark follows the clock.
TICK_MS = 100
_WHOLE_STREAM = Origin("")

# Each split's watermark, and with `idle_after` also the drift that applies if nothing more comes.
Memo = dict[str, int] | tuple[dict[str, int], int]


class Quiet(NamedTuple):
    """Whether a step that runs in several workers is idle in all, and where its furthest watermark stands."""

    idle: bool = False
    watermark: int = START_OF_TIME
    # Whether a record has come since the start.
    heard: bool = False

    def joined(self, other: "Quiet") -> "Quiet":
        return Quiet(self.idle and other.idle, max(self.watermark, other.watermark), self.heard or other.heard)


def share_of_memos(memos: list[Memo], owns: Callable[[str], bool]) -> Memo:
    """One worker's memo, from those of the workers that there were before."""
    parts = [memo if isinstance(memo, tuple) else (memo, None) for memo in memos]
    watermarks = {split: watermark for each, _ in parts for split, watermark in each.items() if owns(split)}
    drifts = [drift for _, drift in parts if drift is not None]
    return (watermarks, min(drifts)) if drifts else watermarks


def renamed_memo(memo: Memo, rename: Callable[[str], str]) -> Memo:
    watermarks = {rename(split): at for split, at in (memo[0] if isinstance(memo, tuple) else memo).items()}
    return (watermarks, memo[1]) if isinstance(memo, tuple) else watermarks


class Stamp(Operator):
    """A source, or `assign_time`. Its input's watermarks mean nothing to it, except for the last."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.repeats = Repeats(self)

    def restore(self, snapshot: OperatorSnapshot) -> None:
        super().restore(snapshot)
        self.repeats.recover()

    async def run(self) -> None:
        await self.repeats.run()

    def work(self, limit: int) -> None:
        self.repeats.forget() if self.has_work else self._tick()

    def _tick(self) -> None:
        """Its alarm has rung."""

    def process(self, batch: Batch, port: int) -> None:
        origin = batch.origin or _WHOLE_STREAM
        # Undecodable input travels in order with the records, so that a checkpoint counts it once.
        for record, error in origin.failures:
            self.guard.set_aside(record, error)
        self._stamp(batch if origin.ids_ms is None else self.repeats.drop(batch, *origin.ids_ms), origin)

    def _stamp(self, batch: Batch, origin: Origin) -> None:
        self.outputs.emit(type(batch)(batch.values, None, batch.keys))

    def advance(self, watermark: int, limit: int) -> bool:
        self.watermark = watermark
        if watermark == END_OF_TIME:
            self.alarm_ms = None
            self.outputs.advance(watermark)
        return True


class StampIngestionTime(Stamp):
    """At a source the reader notes the time at which it accepts a batch, so that a crash or a queue cannot move it."""

    def __init__(self, context: Context, *, at_source: bool) -> None:
        super().__init__(context)
        self._at_source = at_source

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        if self.context.watermarks_wanted and self.watermark < END_OF_TIME:
            self.alarm_ms = self.context.clock.now_ms()

    def follows_clock(self) -> bool:
        return not self._at_source

    def ticking(self) -> Ticking:
        return Ticking(TICK_MS)

    def _stamp(self, batch: Batch, origin: Origin) -> None:
        if batch:
            self.outputs.advance(self._time_of(batch))
            # The watermark, since the wall clock can be set back.
            self.outputs.emit(all_at(batch, self.outputs.watermark).with_watermarks(None))

    def _tick(self) -> None:
        self.outputs.advance(self._time_of(next(filter(None, self.context.host.waiting()), None)))
        self.alarm_ms = self.context.clock.now_ms() + TICK_MS

    def _time_of(self, batch: Batch | None) -> int:
        now = self.context.clock.now_ms()
        # In format 1 a batch has no timestamps, or those of its source.
        accepted = batch.timestamps[0] if self._at_source and batch and batch.timestamps is not None else None
        return min(accepted, now) if isinstance(accepted, int) else now


class StampEventTime(Stamp):
    def __init__(self, context: Context, time: TimeRules, source: Source[Any] | None) -> None:
        super().__init__(context)
        self.splits = Splits()
        self._timestamps = TimestampReader(time, context.guard, context.clock)
        self._time = time
        self._idle_after_ms = time.idle_after_ms
        self._tick_ms = max(1, min(TICK_MS, (time.idle_after_ms or 0) // 4))
        self._sources = context.sources
        self._own_watermarks = source is not None and source.own_watermarks
        self._last_active = self.now()
        # While all splits are idle: the watermark minus the wall clock.
        self._drift_ms: int | None = None
        # The same from before a restart, until a record or an outage. It makes the time spent down count.
        self._stored_drift_ms: int | None = None
        self.may_drift = time.idle_after_ms is not None and time.advances_when_idle
        self._heard = False
        self._earliest_ms, self._has_skipped = START_OF_TIME, False
        # The same step in all workers, and when it last was at work in one.
        self._everywhere, self._busy_elsewhere_ms = Quiet(idle=True), START_OF_TIME

    def now(self) -> Moment:
        wall_ms = self.context.clock.now_ms()
        return Moment(wall_ms, wall_ms - self.context.host.stalled_ms)

    def skip_before(self, earliest_ms: int) -> None:
        """In a job that has been rewound. Older records would make results of a part of their windows."""
        self._earliest_ms = earliest_ms

    def stats(self) -> OperatorStats:
        splits = list(self.splits.unfinished.items())
        return super().stats()._replace(event_time=self._time, own_watermarks=self._own_watermarks, splits=splits)

    def quiet(self) -> Quiet:
        if self.watermark == END_OF_TIME:
            return Quiet(idle=True, heard=self._heard)
        return Quiet(self.idle, self._stood_at(), self._heard)

    def hear_of(self, everywhere: Quiet) -> None:
        """The watermark follows the clock only while the splits of all workers are idle."""
        if everywhere != self._everywhere:
            self.context.host.note_change()  # The drift in its memo.
        self._everywhere = everywhere
        if not everywhere.idle:
            self._drift_ms, self._busy_elsewhere_ms = None, self.context.clock.now_ms()
        if everywhere.heard:
            self._stored_drift_ms = None

    def memo(self) -> Memo:
        watermarks = {name: split.watermark for name, split in self.splits.unfinished.items()}
        drift_ms = self._drift_ms if self._drift_ms is not None else self._coming_drift(self.now())
        return watermarks if drift_ms is None else (watermarks, self._with_downtime(drift_ms))

    def recover(self, memo: Memo | None, unfinished: list[Batch]) -> None:
        watermarks, self._stored_drift_ms = memo if isinstance(memo, tuple) else (memo or {}, None)
        for name, watermark in watermarks.items():
            self.splits.add(name, self.now()).watermark = watermark
        if self._idle_after_ms is not None and self.watermark < END_OF_TIME:
            self.alarm_ms = self.context.clock.now_ms()

    def follows_clock(self) -> bool:
        return False  # A split with records in flight is not idle, whatever the time.

    def ticking(self) -> Ticking | None:
        if self._idle_after_ms is None or self._sources.unreachable:
            return None
        now = self.now()
        waits = (self._idle_at(heard, now) for heard in (self._last_active, *self.splits.last_heard()))
        return Ticking(
            self._tick_ms, min((at_ms for at_ms in waits if at_ms > now.wall_ms - self._tick_ms), default=NEVER)
        )

    def _stamp(self, batch: Batch, origin: Origin) -> None:
        self._last_active = self.now()
        split = self.splits.hear(origin.split, self._last_active)
        self.idle, self._drift_ms, self._stored_drift_ms, self._heard = False, None, None, True
        others = self.splits.least(besides=split)
        batch = self._timestamps.read(batch)
        if (bounds := batch.bounds) and not self._own_watermarks:
            if self.context.watermarks_wanted:
                trail = self._trail(batch.timestamps, split.watermark)
                batch = batch.with_watermarks(trail).clamped(self.outputs.watermark, others)
            split.watermark = max(split.watermark, bounds[1] - self._time.delay_ms)
        self.outputs.emit(self._without_skipped(batch) if bounds and bounds[0] < self._earliest_ms else batch)
        if origin.watermark is not None:
            split.watermark = max(split.watermark, origin.watermark)
        if origin.finished:
            self.splits.finish(origin.split)
        # When the last split has finished, more may come: only the end of the source is the end of time.
        self.outputs.advance(others if origin.finished and others < END_OF_TIME else min(split.watermark, others))

    def _without_skipped(self, batch: Batch) -> Batch:
        earliest_ms, times = self._earliest_ms, cast("Any", batch.timestamps)
        if not self._has_skipped:
            self._has_skipped = True
            self.context.log.info("skips the records from before %s, to which it was rewound", spell_ms(earliest_ms))
        kept = batch.select(
            [time >= earliest_ms for time in times] if isinstance(times, list) else times >= earliest_ms
        )
        bounds = batch.bounds and (earliest_ms, batch.bounds[1])
        return type(kept)(kept.values, kept.timestamps, kept.keys, kept.watermarks, bounds=bounds)

    def _trail(self, timestamps: Any, watermark: int) -> Any:
        """The split's watermark before each record."""
        delay = self._time.delay_ms
        if not isinstance(timestamps, list):
            from flowlet.frames.times import trail

            return trail(timestamps, watermark, delay)
        before, highest = watermark, watermark + delay
        column = [(watermark := (highest := time) - delay) if time > highest else watermark for time in timestamps]
        column.insert(0, before)
        column.pop()
        return column

    def _tick(self) -> None:
        assert self._idle_after_ms is not None
        now = self.now()
        self.alarm_ms = now.wall_ms + self._tick_ms
        if self._sources.unreachable:
            self.idle, self._drift_ms, self._stored_drift_ms, self._last_active = False, None, None, now
            for name in self.splits.unfinished:
                self.splits.hear(name, now)
            return
        queued = {(batch.origin or _WHOLE_STREAM).split for batch in self.context.host.waiting()}
        self.splits.mark_idle(self._idle_after_ms, now, queued)
        least = self.splits.least()
        quiet_ms = now.listening_ms - self._last_active.listening_ms
        self.idle = least == END_OF_TIME and not queued and quiet_ms >= self._idle_after_ms
        if self.idle:
            if self._drift_ms is None and self._everywhere.idle:
                self._drift_ms = self._coming_drift(now)
            if self._drift_ms is not None:
                self._count_downtime(self._drift_ms)
                self.outputs.advance(now.wall_ms + self._drift_ms)
        else:
            self._drift_ms = None
            if least < END_OF_TIME:
                self.outputs.advance(least)

    def _coming_drift(self, now: Moment) -> int | None:
        """The watermark moves on from where it stood, from the moment at which the last split goes idle."""
        if not self.may_drift or (stood_at := max(self._stood_at(), self._everywhere.watermark)) == START_OF_TIME:
            return None
        splits = self.splits.unfinished.values()
        idle_since = (split.idle_since_ms or self._idle_at(split.last_heard, now) for split in splits)
        elsewhere = self._busy_elsewhere_ms if self._everywhere.idle else self._idle_at(now, now)
        return stood_at - max([self._idle_at(self._last_active, now), elsewhere, *idle_since])

    def _stood_at(self) -> int:
        return max([self.outputs.watermark, *(split.watermark for split in self.splits.unfinished.values())])

    def _count_downtime(self, drift_ms: int) -> None:
        """In mid-stream, silence says too little: earlier steps may be busy with what came while the job was down."""
        if self._stored_drift_ms is not None and self._idle_after_ms is not None:
            silence_ms = self._sources.silence_ms()
            if silence_ms is None:
                self._stored_drift_ms = None
            elif silence_ms >= self._idle_after_ms:
                self._drift_ms, self._stored_drift_ms = self._with_downtime(drift_ms), None

    def _with_downtime(self, drift_ms: int) -> int:
        return drift_ms if self._stored_drift_ms is None else max(drift_ms, self._stored_drift_ms)

    def _idle_at(self, heard: Moment, now: Moment) -> int:
        assert self._idle_after_ms is not None
        return now.wall_ms + self._idle_after_ms - (now.listening_ms - heard.listening_ms)


def all_at(batch: Batch, time: int) -> Batch:
    times: Any
    if isinstance(batch, Frame):
        from flowlet.frames.times import repeated

        times = repeated(time, len(batch))
    else:
        times = [time] * len(batch)
    return type(batch)(batch.values, times, batch.keys, None, batch.origin)


def stamp_operator(
    context: Context, time: EventTime[Any] | IngestionTime | None, source: Source[Any] | None = None
) -> Operator:
    if isinstance(time, EventTime):
        return StampEventTime(context, rules_of(time), source)
    return Stamp(context) if time is None else StampIngestionTime(context, at_source=source is not None)


def needs_alarms(time: EventTime[Any] | IngestionTime) -> bool:
    return not isinstance(time, EventTime) or rules_of(time).idle_after_ms is not None
