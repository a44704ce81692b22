"""Processing-time windows: event-time windows whose timestamps and watermark are the clock."""

from collections.abc import Callable
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.times import END_OF_TIME
from flowlet.state.timers import NEVER

from ..assign_time import TICK_MS
from ..base import Context, Operator, Ticking
from .base import WindowOperator


class OnTheClock(Operator):
    def __init__(self, context: Context, build: Callable[[Context], WindowOperator]) -> None:
        super().__init__(context)
        self._windows = build(context)
        # The clock as last read, except that it never goes back.
        self._now = self.watermark

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        self._windows.watermark = self.outputs.watermark
        self._windows.recover(None, [])
        self._now = max([self.outputs.watermark, *(batch.values[0] for batch in unfinished)])
        self._set_firing(self._now < END_OF_TIME)

    def unfinished(self) -> list[Batch]:
        """A firing that is under way is in flight, so that a restart completes it before any change of parallelism."""
        return [Batch([self._now])] if self._windows.next_due() <= self._now else []

    def owes_output(self) -> bool:
        return self._windows.owes_output()

    def follows_clock(self) -> bool:
        return True

    def ticking(self) -> Ticking | None:
        return Ticking(TICK_MS, self._windows.next_due()) if self.context.watermarks_wanted else None

    def process(self, batch: Batch, port: int) -> int | None:
        self._now = max(self._now, self.context.clock.now_ms())
        times = [self._now] * len(batch)
        self._set_firing(True)
        return self._windows.process(Batch(batch.values, times, batch.keys, times), port)

    def work(self, limit: int) -> None:
        self._now = max(self._now, self.context.clock.now_ms())
        self._set_firing(not self._windows.advance(self._now, limit))
        due = self._windows.next_due()
        if self.context.watermarks_wanted:
            due = min(due, self._now + TICK_MS)
        self.alarm_ms = None if due == NEVER else due

    def advance(self, watermark: int, limit: int) -> bool:
        if watermark == END_OF_TIME:
            self._now, self.alarm_ms = watermark, None
            if not self._windows.advance(watermark, limit):
                return False
        self.watermark = watermark
        return True

    def _set_firing(self, firing: bool) -> None:
        self.has_work, self.accepting = firing, not firing
