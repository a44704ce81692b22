"""The figures that the engine keeps as it runs."""

from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from dataclasses import dataclass
from types import coroutine
from typing import Any

from .clock import Clock
from .pace import QUANTUM_SECONDS

LONG_HOLD_SECONDS = 0.05


@dataclass(slots=True)
class Counters:
    """One subtask's totals since the job started. Every `now` is a reading of the clock's stopwatch."""

    records_in: int = 0
    records_out: int = 0
    late: int = 0
    failed: int = 0
    dead_lettered: int = 0
    loop_seconds: float = 0.0
    busy_seconds: float = 0.0
    backpressured_seconds: float = 0.0
    idle_seconds: float = 0.0
    long_holds: int = 0
    # The longest hold of the event loop since the last sample, and the longest before that.
    recent_hold: float = 0.0
    earlier_hold: float = 0.0
    # What it has been waiting for since `since`: room in its output, and calls of the user's.
    stalled: bool = False
    calls: int = 0
    since: float = 0.0

    def hold(self, seconds: float, busy: bool = True) -> None:
        """Books one stretch on the event loop. While it waits, the wait has been booked for that time already."""
        self.loop_seconds += seconds
        if busy and not (self.calls or self.stalled):
            self.busy_seconds += seconds
        if seconds > self.recent_hold:
            self.recent_hold = seconds
        if seconds > LONG_HOLD_SECONDS:
            self.long_holds += 1

    def book_wait(self, now: float) -> None:
        if self.stalled:
            self.backpressured_seconds += now - self.since
        elif self.calls:
            self.busy_seconds += now - self.since
        self.since = now

    def book_idle(self, unexplained_seconds: float) -> None:
        """It is what is left of the uptime, and rounding must not make it look like a reset."""
        self.idle_seconds = max(self.idle_seconds, unexplained_seconds)

    def forget_recent(self) -> None:
        self.earlier_hold, self.recent_hold = max(self.earlier_hold, self.recent_hold), 0.0

    def set_stalled(self, stalled: bool, now: float) -> None:
        self.book_wait(now)
        self.stalled = stalled

    def begin_call(self, stopwatch: Callable[[], float]) -> None:
        if not self.calls:
            self.book_wait(stopwatch())
        self.calls += 1

    def end_call(self, stopwatch: Callable[[], float]) -> None:
        if self.calls == 1:
            self.book_wait(stopwatch())
        self.calls -= 1


# Those of the subtask that the running coroutine works for.
current_counters: ContextVar[Counters] = ContextVar("flowlet counters")


@coroutine
def timed(
    work: Coroutine[Any, Any, None], counters: Counters, clock: Clock, *, busy: bool = False, others: int = 0
) -> Generator[Any, None, None]:
    """Awaits `work`, and books each stretch between two of its suspensions as a hold of the event loop.

    It may stand for so many `others` like it that are not timed, but only with stretches short enough to be usual.
    """
    current_counters.set(counters)
    stopwatch = clock.stopwatch
    thrown: BaseException | None = None
    while True:
        started = stopwatch()
        try:
            awaited = work.send(None) if thrown is None else work.throw(thrown)
        except StopIteration:
            return
        finally:
            thrown, seconds = None, stopwatch() - started
            counters.hold(seconds, busy)
            if others and seconds < QUANTUM_SECONDS:
                counters.loop_seconds += others * seconds
        try:
            yield awaited
        except GeneratorExit:
            work.close()
            raise
        except BaseException as error:
            thrown = error
