"""The engine's only view of time, so that tests can replace it."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol


class Alarm(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """Processing time, and the stopwatch that sizes quanta."""

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    if TYPE_CHECKING:

        def stopwatch(self) -> float:
            """Seconds from an arbitrary start. It never goes back."""
    else:
        stopwatch = time.perf_counter  # It is read some twenty times for each batch.

    def call_at(self, at_ms: int, callback: Callable[[], object]) -> Alarm:
        return asyncio.get_running_loop().call_later(max(0.0, at_ms / 1000 - time.time()), callback)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class ProcessingClock(Clock):
    """The clock of one task's operators. It is the job's, except that it can be held."""

    def __init__(self, clock: Clock) -> None:
        self.held_at_ms: int | None = None
        self._clock = clock
        self.stopwatch = clock.stopwatch  # type: ignore[method-assign]

    def now_ms(self) -> int:
        return self._clock.now_ms() if self.held_at_ms is None else self.held_at_ms

    def hold(self, at_ms: int | None) -> None:
        self.held_at_ms = at_ms

    def call_at(self, at_ms: int, callback: Callable[[], object]) -> Alarm:
        return self._clock.call_at(at_ms, callback)

    async def sleep(self, seconds: float) -> None:
        await self._clock.sleep(seconds)
