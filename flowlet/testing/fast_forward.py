"""Moves virtual time over a quiet stretch without the ticks that would change nothing but watermarks."""

from flowlet.operators.assign_time import TICK_MS
from flowlet.runtime.task import Task
from flowlet.state.timers import NEVER


class FastForward:
    """While nothing else happens, no watermark is faster than the clock. That bounds when something can fall due."""

    def __init__(self) -> None:
        self._watermarks: dict[Task, int] = {}
        # How far to go without a watermark that stands still. It doubles, since one may start to move.
        self._stride_ms = 0

    def skip(self, tasks: list[Task], now_ms: int, until_ms: int) -> int:
        """Leaves out the ticks of the next stretch, and returns its end."""
        event_ms, moving_ms, standing_ms = until_ms, NEVER, NEVER
        for task in tasks:
            head, watermark = task.head, task.inputs.watermark
            if head.alarm_ms is not None:
                ticking = head.ticking()
                event_ms = min(event_ms, ticking.until_ms if ticking else head.alarm_ms)
            if head.owes_output():
                distance_ms = head.next_due() - watermark - TICK_MS  # The watermark is as old as the last tick.
                if watermark == self._watermarks.get(task):
                    standing_ms = min(standing_ms, distance_ms)
                else:
                    moving_ms = min(moving_ms, distance_ms)
            self._watermarks[task] = watermark
        end_ms = min(event_ms, now_ms + min(moving_ms, max(standing_ms, self._stride_ms)))
        for task in tasks:
            task.skip_ticks(end_ms - 1)  # A timer that rings at the end must see the tick before it.
        end_ms = min(until_ms, max(end_ms, now_ms + TICK_MS))
        self._stride_ms = 0 if end_ms >= event_ms else 2 * (end_ms - now_ms)
        return end_ms
