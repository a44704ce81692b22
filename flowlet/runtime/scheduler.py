"""Turns on the event loop. However many tasks a job has, one of them runs in each round of the loop."""

import asyncio
from collections import deque

from flowlet.core.clock import Clock
from flowlet.core.pace import make_way
from flowlet.core.threads import share_gil

Ticket = asyncio.Future[None]


class Scheduler:
    """Owns the order of a run's turns. While it is paused no turn starts, so every task is consistent."""

    def __init__(self) -> None:
        self.stopped = False
        # The clock and the end of a turn that has filled its quantum, until the next begins.
        self.full_turn: tuple[Clock, float] | None = None
        self._queue: deque[Ticket] = deque()
        # Whether a ticket has been called whose holder has not yet run.
        self._called = False
        self._pauses = 0

    @property
    def quiet(self) -> bool:
        return not self._called and not self._queue

    def stop(self) -> None:
        """No turn starts ever again: the run is ending."""
        self.stopped = True
        self.pause()

    def pause(self) -> None:
        """No turn starts until as many calls of `resume` have come."""
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        self._call_next()

    def enqueue(self, ticket: Ticket) -> None:
        self._queue.append(ticket)
        self._call_next()

    async def wait(self, ticket: Ticket) -> None:
        while True:
            try:
                await (asyncio.sleep(0) if ticket.done() else ticket)
                if (full_turn := self.full_turn) is not None:
                    self.full_turn = None
                    await make_way(*full_turn)
            finally:
                if ticket.done() and not ticket.cancelled():
                    self._called = False
                    self._call_next()
            if not self._pauses:
                share_gil()
                return
            ticket = asyncio.get_running_loop().create_future()
            self._queue.appendleft(ticket)

    def _call_next(self) -> None:
        while self._queue and not self._called and not self._pauses:
            ticket = self._choose()
            if not ticket.done():
                self._called = True
                ticket.set_result(None)

    def _choose(self) -> Ticket:
        return self._queue.popleft()


class Waker:
    """One coroutine's place with the scheduler."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._parked: Ticket | None = None
        # Since its turn began. What runs at the end of a turn, such as the budget, may wake the task itself.
        self._woken = False

    def wake(self) -> None:
        self._woken = True
        if self._parked is not None:
            ticket, self._parked = self._parked, None
            self._scheduler.enqueue(ticket)

    async def turn(self, ready: bool) -> None:
        """Waits for the next turn; unless `ready`, only once `wake` has been called."""
        ticket = self._parked = asyncio.get_running_loop().create_future()
        if ready or self._woken:
            self.wake()
        await self._scheduler.wait(ticket)
        self._woken = False
