"""Keeps each stretch of work on the event loop to a quantum, which is about a millisecond."""

import asyncio
from collections.abc import Iterable

from .clock import Clock
from .threads import share_gil

QUANTUM_SECONDS = 0.001
_SURELY_SLOW_SECONDS = 0.02


class Pace:
    """How many items fit in a quantum, from measured time. It starts small, since an item may be slow."""

    __slots__ = ("_most", "_overran", "size")

    def __init__(self, most: int) -> None:
        self._most = most
        self._overran = False
        self.size = 1

    def record(self, items: int, seconds: float) -> None:
        overran_before, self._overran = self._overran, seconds > 1.5 * QUANTUM_SECONDS
        if self._overran:
            # Once may be the garbage collector or another process, and small quanta are costly.
            if overran_before or seconds > _SURELY_SLOW_SECONDS:
                self.size = max(1, min(self.size, int(items * QUANTUM_SECONDS / seconds)))
        elif 2 * items >= self.size and self.size < self._most:  # Sources and filters seldom fill a quantum exactly.
            fitting = int(items * QUANTUM_SECONDS / max(seconds, 1e-9))
            self.size = min(max(self.size, fitting), 4 * self.size, self._most)


async def run_paced(work: Iterable[object], clock: Clock) -> None:
    """Runs a generator to its end, and lets the event loop in where it yields."""
    deadline = clock.stopwatch() + QUANTUM_SECONDS
    for _ in work:
        if clock.stopwatch() >= deadline:
            await asyncio.sleep(0)
            share_gil()
            deadline = clock.stopwatch() + QUANTUM_SECONDS
