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
