"""Carries a feed's records from the process that runs a shared job to the subscribers in another."""

from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from flowlet.core.log import Log
from flowlet.state import codec
from flowlet.state.unpickling import loads

from .feed import Feed, Subscription

_BUFFER = 8192
_RECORDS_AT_ONCE = 1024


class RelaySender(Subscription[Any]):
    """One subscription for all that another process wants of a feed, however many subscribers it has."""

    def __init__(self, feed: Feed[Any]) -> None:
        super().__init__(feed, _BUFFER, "drop_oldest")
        self._wanted: set[Any] = set()

    def want(self, more: Collection[Any], fewer: Collection[Any], blocking: bool) -> None:
        had_all = None in self._wanted
        self._wanted.update(more)
        self._wanted.difference_update(fewer)
        has_all = None in self._wanted
        for key in list(self._audiences) if has_all != had_all else self._audiences.keys() & fewer:
            self._leave(key)
        for key in [None] if has_all else self._wanted if had_all else more:
            self._join(key)
        if blocking != (self._when_full == "block"):
            self._when_full, self._records = "block" if blocking else "drop_oldest", deque(self._records)

    async def take(self) -> tuple[bytes, int]:
        """The next records, and how many it has dropped since the last."""
        while not self._records and not self._ended:
            await self._wait()
        records = [self._records.popleft() for _ in range(min(_RECORDS_AT_ONCE, len(self._records)))]
        dropped, self.dropped = self.dropped, 0
        self._feed._room.set()
        try:
            return codec.dumps(records), dropped
        except Exception:
            return b"", dropped + len(records)


class RelayReceiver:
    """Tells a RelaySender, through `want`, which keys the feed's subscribers here have asked for."""

    def __init__(self, feed: Feed[Any], want: Callable[[list[Any], list[Any], bool], None], log: Log) -> None:
        self._feed = feed
        self._want = want
        self._log = log
        self._wanted = set(feed._audiences)
        self._blocking = bool(feed._blocking)
        self._has_warned = False
        want(list(self._wanted), [], self._blocking)
        feed._on_subscribe = lambda key: self._update([key])

    async def deliver(self, pickled: bytes, dropped: int) -> None:
        if dropped:
            note_gap(self._feed, "its process fell behind the one that runs the job", dropped)
        try:
            records = loads(pickled)
        except Exception:
            problem = "they do not pickle, or the two processes have different classes"
            if not self._has_warned:
                self._log.warning("records cannot reach the subscribers in this process: %s", problem)
            self._has_warned = True
            note_gap(self._feed, problem)
        else:
            await self._feed.write(records)
        self._update([])

    def close(self) -> None:
        self._feed._on_subscribe = lambda key: None

    def _update(self, keys: list[Any]) -> None:
        """A subscriber that is dropped tells no one, so keys are given up when they are found to have gone."""
        audiences, blocking = self._feed._audiences, bool(self._feed._blocking)
        more = [key for key in keys if key not in self._wanted and key in audiences]
        self._wanted.update(more)
        fewer = list(self._wanted.difference(audiences)) if len(self._wanted) > len(audiences) else []
        self._wanted.difference_update(fewer)
        if more or fewer or blocking != self._blocking:
            self._blocking = blocking
            self._want(more, fewer, blocking)


def note_gap(feed: Feed[Any], reason: str, dropped: int = 0) -> None:
    """A subscriber that must not lose records is told that it may have."""
    for subscription in list(feed._subscriptions):
        if subscription._when_full != "drop_oldest":
            subscription._end(f"the subscriber may have missed records, because {reason}: subscribe again")
        elif None in subscription._audiences:
            subscription.dropped += dropped
