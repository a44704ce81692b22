"""An event loop and a clock in which time passes only as a seed says."""

import asyncio
import time

from flowlet.core.clock import Clock

# Far more than any seed needs.
_MOST_ROUNDS = 100_000
# So many rounds take hours if each is a full turn that gets nowhere.
_MOST_CPU_SECONDS = 60
_ROUND_SECONDS = 0.000_02


class Stuck(AssertionError):
    pass


def _awaits(coroutine):
    calls = []
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        calls.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
        coroutine = coroutine.cr_await
    return " > ".join(calls)


class _Waiting:
    """Stands in for the selector: where a real loop would sleep, time jumps."""

    def __init__(self, loop):
        self._loop = loop
        self._cpu_limit = time.thread_time() + _MOST_CPU_SECONDS

    def select(self, timeout):
        loop = self._loop
        loop.rounds += 1
        endless = loop.rounds > _MOST_ROUNDS or time.thread_time() > self._cpu_limit
        if not loop.given_up and (timeout is None or endless):
            loop.given_up = True
            stuck = Stuck("every task waits, and no timer is set" if timeout is None else "the job never ends")
            stuck.add_note("\n".join(sorted(f"waits: {_awaits(task.get_coro())}" for task in asyncio.all_tasks(loop))))
            raise stuck
        if timeout is None or loop.rounds > 2 * _MOST_ROUNDS:
            raise Stuck("the job cannot even be cancelled")
        loop.now += timeout + _ROUND_SECONDS


class VirtualLoop(asyncio.BaseEventLoop):
    """Callbacks keep their order, as asyncio promises. What varies is when timers and turns come."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.rounds = 0
        self.given_up = False
        self._selector = _Waiting(self)

    def time(self):
        return self.now

    def _process_events(self, events):
        """There are no sockets."""

    def _write_to_self(self):
        """There are no threads that could need to wake it."""


class SeededClock(Clock):
    """Work costs time only here: each look at the stopwatch finds that some has passed."""

    def __init__(self, loop, random, cost):
        self._loop = loop
        self._random = random
        self._cost = cost

    def now_ms(self):
        return int(self._loop.now * 1000)

    def stopwatch(self):
        self._loop.now += 3 * self._cost * self._random.random() ** 2
        return self._loop.now

    def call_at(self, at_ms, callback):
        return self._loop.call_at((at_ms + 0.001) / 1000, callback)
