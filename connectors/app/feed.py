"""A sink that the surrounding program's tasks subscribe to."""

import asyncio
from collections import deque
from collections.abc import Mapping
from typing import Any, Generic, Literal, Self, get_args
from weakref import WeakSet

from flowlet import JobStatus, Sink

from ..arguments import require_choice, require_count
from ..typevars import T
from ..waiting import wait_for
from .errors import FeedOverflow

WhenFull = Literal["drop_oldest", "disconnect", "block"]

# About half a millisecond of work, counted in records. Reaching a subscriber costs as much as copying some.
_DELIVERIES_PER_QUANTUM = 50_000
_COST_OF_A_SUBSCRIBER = 200
# A subscription that is dropped without `close` tells no one, so a blocked write looks again this often.
_ABANDONED_CHECK_SECONDS = 0.25


class Feed(Sink[T]):
    """Gives each subscriber the records that arrive while it is subscribed. They share them, and must not change them.

    `buffer` and `when_full` are the defaults for `subscribe`.
    """

    embedded = True

    def __init__(self, *, buffer: int = 8192, when_full: WhenFull = "drop_oldest") -> None:
        self._buffer, self._when_full = _checked(buffer, when_full)
        # Weak, so that a subscriber that goes away leaves nothing.
        self._subscriptions: WeakSet[Subscription[T]] = WeakSet()
        # Strong, because a task that nothing else refers to lives only through what it awaits.
        self._awaited: set[asyncio.Event] = set()
        self._room = asyncio.Event()
        self._jobs = 0
        # Whether there has been a job, and is none now.
        self._over = False

    @property
    def subscribers(self) -> int:
        return len(self._subscriptions)

    def subscribe(self, *, buffer: int | None = None, when_full: WhenFull | None = None) -> "Subscription[T]":
        """Starts at once, also before the job has, and ends when the job does, or at once if it has.

        A subscriber that is `buffer` records behind loses the oldest ("drop_oldest"), gets FeedOverflow
        ("disconnect"), or holds up the job ("block").
        """
        buffer = self._buffer if buffer is None else buffer
        subscription = Subscription(self, *_checked(buffer, self._when_full if when_full is None else when_full))
        self._subscriptions.add(subscription)
        if self._over:
            subscription._end()
        return subscription

    def describe(self) -> Mapping[str, object]:
        return {"buffer": self._buffer, "when_full": self._when_full}

    def on_status(self, status: JobStatus, failure: BaseException | None) -> None:
        if status is JobStatus.STARTING:
            if not self._jobs:
                self._room = asyncio.Event()  # An Event keeps to the first loop that waits on it.
            self._jobs += 1
        elif status in (JobStatus.STOPPED, JobStatus.FINISHED, JobStatus.FAILED):
            self._jobs -= 1
        self._over = not self._jobs
        if self._over:
            for subscription in list(self._subscriptions):
                subscription._end()

    async def write(self, records: list[T]) -> None:
        while any(subscription._blocks for subscription in self._subscriptions):
            self._room.clear()
            await wait_for(self._room, _ABANDONED_CHECK_SECONDS)
        per_quantum = max(1, _DELIVERIES_PER_QUANTUM // (len(records) + _COST_OF_A_SUBSCRIBER))
        for served, subscription in enumerate(list(self._subscriptions), 1):
            subscription._deliver(records)
            if served % per_quantum == 0:
                await asyncio.sleep(0)


class Subscription(Generic[T]):
    """An async iterator of a feed's records. `async with` closes it, and so does dropping it."""

    def __init__(self, feed: Feed[T], buffer: int, when_full: WhenFull) -> None:
        self.dropped = 0
        """How many records it has lost by being slow."""
        self._feed = feed
        self._buffer = buffer
        self._when_full = when_full
        self._records: deque[T] = deque()
        self._arrival = asyncio.Event()
        self._readers_waiting = 0
        self._ended = False
        self._overflowed = False

    def close(self) -> None:
        self._records.clear()
        self._end()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._records:
            if self._overflowed:
                raise FeedOverflow(
                    f"the subscriber fell more than {self._buffer} records behind: "
                    'read sooner, or subscribe with a larger buffer or when_full="drop_oldest"'
                )
            if self._ended:
                raise StopAsyncIteration
            await self._wait()
        if len(self._records) == self._buffer and self._blocks:
            self._feed._room.set()
        return self._records.popleft()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: Any) -> None:
        self.close()

    @property
    def _blocks(self) -> bool:
        return self._when_full == "block" and len(self._records) >= self._buffer

    async def _wait(self) -> None:
        self._arrival.clear()
        self._readers_waiting += 1
        self._feed._awaited.add(self._arrival)
        try:
            await self._arrival.wait()
        finally:
            self._readers_waiting -= 1
            if not self._readers_waiting:
                self._feed._awaited.discard(self._arrival)

    def _deliver(self, records: list[T]) -> None:
        if self._ended:
            return
        # One that has read everything is not slow, however large the batch.
        keeps_up = self._readers_waiting and not self._records
        excess = 0 if keeps_up or self._when_full == "block" else len(self._records) + len(records) - self._buffer
        if excess > 0 and self._when_full == "disconnect":
            self._records += records[:-excess]
            self._overflowed = True
            self._end()
            return
        if excess > 0:
            self.dropped += excess
            # A deque with a bound drops its oldest without a loop in Python.
            if self._records.maxlen is None:
                self._records = deque(self._records, self._buffer)
        elif keeps_up and self._records.maxlen is not None:
            self._records = deque()
        self._records += records
        self._arrival.set()

    def _end(self) -> None:
        self._ended = True
        self._feed._subscriptions.discard(self)
        self._feed._room.set()
        self._arrival.set()


def _checked(buffer: int, when_full: WhenFull) -> tuple[int, WhenFull]:
    require_count(buffer, "a feed's buffer")
    require_choice(when_full, "when_full", get_args(WhenFull))
    return buffer, when_full
