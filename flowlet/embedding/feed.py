"""A sink that the surrounding program's tasks subscribe to."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, Generic, Literal, Self, get_args
from weakref import WeakSet, WeakValueDictionary

from flowlet.core.errors import FlowError
from flowlet.core.keys import checked_key
from flowlet.core.log import connector_log
from flowlet.core.options import require_choice, require_count
from flowlet.core.selectors import Field, Selector
from flowlet.core.sink import Sink
from flowlet.core.status import ENDED, JobStatus
from flowlet.core.typevars import T

from .errors import FeedOverflow

WhenFull = Literal["drop_oldest", "disconnect", "block"]

# About half a millisecond of work, counted in records. Reaching a subscriber costs as much as copying some.
_DELIVERIES_PER_QUANTUM = 50_000
_COST_OF_A_SUBSCRIBER = 200
# A subscription that is dropped without `close` tells no one, so a blocked write looks again this often.
_ABANDONED_CHECK_SECONDS = 0.25


class Feed(Sink[T]):
    """Gives each subscriber the records that arrive while it is subscribed. They share them, and must not change them.

    With `key`, a field or a function, a subscriber can ask for the records of one key.
    `buffer` and `when_full` are the defaults for `subscribe`.

    A subscriber of one key costs nothing while that key has no records. One without a key gets every record, also a
    record whose key cannot be read.

    In a shared job, a subscription goes on when the job moves to another process. It may miss records then, or when
    its own process falls 8,192 records behind. With "block" or "disconnect" it is told so, by FeedOverflow.
    """

    embedded = True

    def __init__(
        self, *, key: Callable[[T], Any] | Field | None = None, buffer: int = 8192, when_full: WhenFull = "drop_oldest"
    ) -> None:
        self._key = None if key is None else Selector(key, "a feed's key")
        self._buffer, self._when_full = _checked(buffer, when_full)
        # Weak, so that a subscriber that goes away leaves nothing. An audience lives through its members.
        self._subscriptions: WeakSet[Subscription[T]] = WeakSet()
        self._audiences: WeakValueDictionary[Any, WeakSet[Subscription[T]]] = WeakValueDictionary()
        self._blocking: WeakSet[Subscription[T]] = WeakSet()
        self._full: WeakSet[Subscription[T]] = WeakSet()
        # Strong, because a task that nothing else refers to lives only through what it awaits.
        self._awaited: set[asyncio.Event] = set()
        self._room = asyncio.Event()
        self._jobs = 0
        # Whether there has been a job, and is none now.
        self._over = False
        self._has_warned = False
        self._on_subscribe: Callable[[Any], None] = lambda key: None

    @property
    def subscribers(self) -> int:
        """Those in this process."""
        return len(self._subscriptions)

    def subscribe(
        self, *, key: Hashable = None, buffer: int | None = None, when_full: WhenFull | None = None
    ) -> "Subscription[T]":
        """Starts at once, also before the job has, and ends when the job does, or at once if it has.

        With `key` it gets only that key's records. A subscriber that is `buffer` records behind loses the oldest
        ("drop_oldest"), gets FeedOverflow ("disconnect"), or holds up the job ("block").
        """
        if key is not None and self._key is None:
            raise FlowError("a subscriber can ask for a key only if the feed knows its records' keys: use Feed(key=)")
        try:
            key = checked_key(key)
        except (TypeError, ValueError) as error:
            raise FlowError(f"the feed can have no such key: {error}") from None
        buffer = self._buffer if buffer is None else buffer
        subscription = Subscription(self, *_checked(buffer, self._when_full if when_full is None else when_full))
        self._subscriptions.add(subscription)
        subscription._join(key)
        if subscription._when_full == "block":
            self._blocking.add(subscription)
        if self._over:
            subscription._end()
        self._on_subscribe(key)
        return subscription

    def describe(self) -> Mapping[str, object]:
        key = {} if self._key is None else {"key": self._key.definition}
        return {"buffer": self._buffer, "when_full": self._when_full, **key}

    def on_status(self, status: JobStatus, failure: BaseException | None) -> None:
        if status is JobStatus.STARTING:
            if not self._jobs:
                self._room = asyncio.Event()  # An Event keeps to the first loop that waits on it.
            self._jobs += 1
        elif status in ENDED:
            self._jobs -= 1
        self._over = not self._jobs
        if self._over:
            for subscription in list(self._subscriptions):
                subscription._end()

    async def write(self, records: list[T]) -> None:
        while any(subscription._blocks for subscription in self._full):
            self._room.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_ABANDONED_CHECK_SECONDS):
                    await self._room.wait()
        self._full.clear()
        work = 0
        for subscription, own in self._deliveries(records):
            subscription._deliver(own)
            if subscription._blocks:
                self._full.add(subscription)
            if (work := work + len(own) + _COST_OF_A_SUBSCRIBER) > _DELIVERIES_PER_QUANTUM:
                work = 0
                await asyncio.sleep(0)

    def _deliveries(self, records: list[T]) -> "list[tuple[Subscription[T], list[T]]]":
        """It looks up the records' keys, so the subscribers of other keys cost nothing."""
        everyone = self._audiences.get(None)
        shares = [] if everyone is None else [(everyone, records)]
        if self._key is not None and len(self._audiences) > len(shares):
            by_key = self._by_key(self._key, records)
            by_key.pop(None, None)
            shares += [(audience, own) for key, own in by_key.items() if (audience := self._audiences.get(key))]
        return [(subscription, own) for audience, own in shares for subscription in audience]

    def _by_key(self, selector: Selector, records: list[T]) -> dict[Any, list[T]]:
        """A bad key is no failure of the job, which must not depend on who is listening."""
        by_key: defaultdict[Any, list[T]] = defaultdict(list)
        for record in records:
            try:
                by_key[selector.get(record)].append(record)
            except Exception as error:
                if not self._has_warned:
                    connector_log.warning(
                        "a record has no key (%s), so no key's subscriber gets it", type(error).__name__
                    )
                self._has_warned = True
        return by_key


class Subscription(Generic[T]):
    """An async iterator of a feed's records. `async with` closes it, and so does dropping it."""

    def __init__(self, feed: Feed[T], buffer: int, when_full: WhenFull) -> None:
        self.dropped = 0
        """How many records it has lost by being slow."""
        self._feed = feed
        self._buffer = buffer
        self._when_full = when_full
        # By key, or under None for all records.
        self._audiences: dict[Any, WeakSet[Subscription[T]]] = {}
        self._records: deque[T] = deque()
        self._arrival = asyncio.Event()
        self._readers_waiting = 0
        self._ended = False
        self._overflow: str | None = None

    def close(self) -> None:
        self._records.clear()
        self._end()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._records:
            if self._overflow is not None:
                raise FeedOverflow(self._overflow)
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
        return self._when_full == "block" and len(self._records) >= self._buffer and not self._ended

    def _join(self, key: Any) -> None:
        self._audiences[key] = audience = self._feed._audiences.setdefault(key, WeakSet())
        audience.add(self)

    def _leave(self, key: Any) -> None:
        self._audiences.pop(key).discard(self)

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
            self._end(
                f"the subscriber fell more than {self._buffer} records behind: "
                'read sooner, or subscribe with a larger buffer or when_full="drop_oldest"'
            )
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

    def _end(self, overflow: str | None = None) -> None:
        self._ended, self._overflow = True, self._overflow or overflow
        for key in list(self._audiences):
            self._leave(key)
        self._feed._subscriptions.discard(self)
        self._feed._blocking.discard(self)
        self._feed._room.set()
        self._arrival.set()


def _checked(buffer: int, when_full: WhenFull) -> tuple[int, WhenFull]:
    require_count(buffer, "a feed's buffer")
    require_choice(when_full, "when_full", get_args(WhenFull))
    return buffer, when_full
