"""Long-lived tasks that await users' coroutines. A task for each call would cost more than many calls do."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from math import inf
from typing import Any, Generic

import anyio

from flowlet.core.clock import Clock
from flowlet.core.conditions import Conditions
from flowlet.core.counters import Counters, current_counters, timed
from flowlet.core.pace import QUANTUM_SECONDS
from flowlet.core.typevars import T

_FEWEST_WAKES_PER_ROUND = 16
# How long a cancelled call has for its `finally` blocks, before it is cancelled again.
_CLEAN_UP_SECONDS = 1.0
# Timing a call costs a fifth of the cheapest one. So after this many in a second, only one of a stride is timed.
_TIMED_PER_SECOND = 500
_STRIDE = 61


class Workers(Generic[T]):
    """Awaits `serve(item)` for the submitted items in order, up to `most` at once, while `run` runs.

    Items start for half a quantum in each round of the loop, so calls that never suspend do not hold the loop.
    """

    def __init__(self, serve: Callable[[T], Coroutine[Any, Any, None]], most: int, clock: Clock, name: str) -> None:
        self._serve = serve
        self.most = self._allowed = most
        self._running = 0
        self._clock = clock
        self._stopwatch = clock.stopwatch
        self._name = name
        self._counters = Counters()
        self._second_ends = -inf
        self._timed_in_second = self._untimed_left = 0
        self._queue: deque[T] = deque()
        self._tasks: list[asyncio.Task[None]] = []
        self._parked: list[asyncio.Future[None]] = []
        self._open = False
        self._first_ended: asyncio.Task[None] | None = None
        self._changes = Conditions()
        self._next_round: asyncio.Handle | None = None
        self._deadline: float | None = None
        self._started_in_round = 0

    def at_work(self) -> bool:
        """False from the moment when they are being cancelled."""
        return self._open

    def submit(self, item: T) -> None:
        self._queue.append(item)
        if self._next_round is None and self._open:
            self._begin_round()

    def allow(self, at_once: int) -> None:
        """No further item starts while so many are under way."""
        raised, self._allowed = at_once > self._allowed, at_once
        if raised and self._next_round is None and self._open:
            self._begin_round()

    def hurry(self, item: T) -> None:
        """Makes it the next to start, if it waits here."""
        with suppress(ValueError):
            self._queue.remove(item)
            self._queue.appendleft(item)

    async def run(self) -> None:
        """Raises what `serve` raised. However it ends, the calls are cancelled and no worker is left."""
        self._open, self._counters = True, current_counters.get(self._counters)
        try:
            self._begin_round()
            await self._changes.until(lambda: self._first_ended)
            assert self._first_ended is not None
            self._first_ended.result()
        finally:
            await self._dismiss()

    def _begin_round(self) -> None:
        # Waking more than can start in the round would only send them back to sleep.
        wanted = min(len(self._queue), max(_FEWEST_WAKES_PER_ROUND, 2 * self._started_in_round))
        self._next_round, self._deadline, self._started_in_round = None, None, 0
        if not self._open:
            return
        free = max(0, min(len(self._parked) + self.most - len(self._tasks), self._allowed - self._running))
        for _ in range(min(wanted, free)):
            if not self._parked:
                self._hire()
            elif not (parked := self._parked.pop()).done():
                parked.set_result(None)
        if wanted and free:
            self._end_round_soon()

    def _end_round_soon(self) -> None:
        if self._next_round is None:
            self._next_round = asyncio.get_running_loop().call_soon(self._begin_round)

    def _hire(self) -> None:
        task = asyncio.create_task(self._work(), name=self._name)
        task.add_done_callback(self._on_ended)
        self._tasks.append(task)

    async def _work(self) -> None:
        loop, task, queue = asyncio.get_running_loop(), asyncio.current_task(), self._queue
        assert task is not None
        try:
            while self._open:
                self._counters.begin_call(self._stopwatch)
                try:
                    while self._open and queue and self._running < self._allowed and self._has_time():
                        self._running += 1
                        if self._untimed_left:
                            self._untimed_left -= 1
                            await self._serve(queue.popleft())
                        else:
                            await self._serve_timed(queue.popleft())
                        self._running -= 1
                        # A TaskGroup that failed can leave a request behind, which the next call would take for ours.
                        while self._open and task.cancelling():
                            task.uncancel()
                finally:
                    self._counters.end_call(self._stopwatch)
                if self._open:
                    self._parked.append(loop.create_future())
                    await self._parked[-1]
        finally:
            self._open = False

    def _serve_timed(self, item: T) -> Awaitable[None]:
        if (now := self._stopwatch()) >= self._second_ends:
            self._second_ends, self._timed_in_second = now + 1, 0
        self._timed_in_second += 1
        self._untimed_left = 0 if self._timed_in_second <= _TIMED_PER_SECOND else _STRIDE - 1
        return timed(self._serve(item), self._counters, self._clock, others=self._untimed_left)

    def _has_time(self) -> bool:
        if self._deadline is None:
            self._deadline = self._stopwatch() + QUANTUM_SECONDS / 2
            self._end_round_soon()
        elif self._stopwatch() > self._deadline:
            return False
        self._started_in_round += 1
        return True

    def _on_ended(self, task: asyncio.Task[None]) -> None:
        if (task.cancelled() or task.exception() is not None) and self._first_ended is None:
            self._first_ended = task
            self._changes.notify()

    async def _dismiss(self) -> None:
        self._open = False
        with anyio.CancelScope(shield=True):
            while remaining := [task for task in self._tasks if task.cancel()]:
                with suppress(asyncio.CancelledError):  # `run` is raising already.
                    await asyncio.wait(remaining, timeout=_CLEAN_UP_SECONDS)
