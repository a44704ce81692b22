"""Keeps each stretch of work on the event loop to a quantum, which is about a millisecond."""

import asyncio
import math
from collections.abc import Iterable

from .clock import Clock
from .threads import share_gil

QUANTUM_SECONDS = 0.001
_FRAME_QUANTUM_SECONDS = 0.00125
_SURELY_SLOW_SECONDS = 0.02
_FIXED_COST_FADES = 0.98
_SMALL_FRAME_ROWS = 4096


class Pace:
    """How many items fit in a quantum, from measured time. It starts small, since an item may be slow."""

    __slots__ = ("_most", "_overran", "_quantum", "size")

    def __init__(self, most: int) -> None:
        self._most = most
        self._overran = False
        self._quantum = QUANTUM_SECONDS
        self.size = 1

    def record(self, items: int, seconds: float) -> None:
        overran_before, self._overran = self._overran, seconds > 1.5 * self._quantum
        if self._overran:
            # Once may be the garbage collector or another process, and small quanta are costly.
            if overran_before or seconds > _SURELY_SLOW_SECONDS:
                self.size = max(1, min(self.size, int(items * self._quantum / seconds)))
        elif 2 * items >= self.size and self.size < self._most:  # Sources and filters seldom fill a quantum exactly.
            fitting = int(items * self._quantum / max(seconds, 1e-9))
            self.size = min(max(self.size, fitting), 4 * self.size, self._most)


class FramePace(Pace):
    """Work on a frame has a fixed cost, which can exceed a quantum. Smaller frames would then only be slower.

    On a busy machine it includes the wait for Polars' threads, and shows when shrinking a small frame saves nothing.
    """

    __slots__ = ("_fixed", "_last", "_quickest")

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._quickest = math.inf
        self._fixed = 0.0
        self._last = (0, 0.0)

    def record(self, items: int, seconds: float) -> None:
        self._quickest = min(self._quickest, seconds)
        (last_items, last_seconds), self._last = self._last, (items, seconds)
        self._fixed *= _FIXED_COST_FADES
        if self._overran and items <= min(0.7 * last_items, _SMALL_FRAME_ROWS) and seconds >= 0.85 * last_seconds:
            self._fixed = max(self._fixed, min(seconds, last_seconds))
        self._quantum = max(_FRAME_QUANTUM_SECONDS, 2 * self._quickest, 2 * self._fixed)
        super().record(items, seconds)


async def make_way(clock: Clock, since: float) -> None:
    """Follows a full quantum, unless the host has had one of its own since.

    Its coroutine wakes two rounds of the loop after its timer or socket, and each round could hold another turn.
    """
    for _ in range(2):
        if clock.stopwatch() - since < QUANTUM_SECONDS:
            await asyncio.sleep(0)


async def run_paced(work: Iterable[object], clock: Clock) -> None:
    """Runs a generator to its end, and lets the event loop in where it yields."""
    deadline = clock.stopwatch() + QUANTUM_SECONDS
    for _ in work:
        if (now := clock.stopwatch()) >= deadline:
            await asyncio.sleep(0)
            await make_way(clock, now)
            share_gil()
            deadline = clock.stopwatch() + QUANTUM_SECONDS
