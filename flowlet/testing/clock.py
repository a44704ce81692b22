"""Processing time that moves only when a test says so."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count

from flowlet.core.clock import Clock


@dataclass(order=True)
class _Alarm:
    at_ms: int
    rank: int
    callback: Callable[[], object] | None = field(compare=False)

    def cancel(self) -> None:
        self.callback = None


class VirtualClock(Clock):
    def __init__(self, start_ms: int = 0) -> None:
        self._now_ms = start_ms
        self._alarms: list[_Alarm] = []
        self._ranks = count()

    def now_ms(self) -> int:
        return self._now_ms

    def call_at(self, at_ms: int, callback: Callable[[], object]) -> _Alarm:
        alarm = _Alarm(at_ms, next(self._ranks), callback)
        if at_ms <= self._now_ms:
            asyncio.get_running_loop().call_soon(_ring, alarm)
        else:
            heappush(self._alarms, alarm)
        return alarm

    async def sleep(self, seconds: float) -> None:
        """The engine only sleeps to back off, which a test need not sit through."""
        await asyncio.sleep(0)

    async def advance(self, ms: int, settle: Callable[[], Awaitable[object]]) -> None:
        """Stops at each alarm on the way, and lets the flow settle there."""
        target = self._now_ms + ms
        await settle()
        while self._alarms and self._alarms[0].at_ms <= target:
            alarm = heappop(self._alarms)
            if alarm.callback is not None:
                self._now_ms = alarm.at_ms
                _ring(alarm)
                await settle()
        self._now_ms = target


def _ring(alarm: _Alarm) -> None:
    if alarm.callback is not None:
        alarm.callback()
