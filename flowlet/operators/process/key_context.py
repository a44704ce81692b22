"""One key's view of the state at one moment, and the deadlines that decide what it sees.

Deadlines lie beside the state, not in it, so the state's stored form is the same with any TTL or none.
"""

from collections.abc import Callable
from typing import Any

from flowlet.core.times import START_OF_TIME
from flowlet.core.ttl import Lifetime
from flowlet.operators.guard import Misuse
from flowlet.state.kinds import PairTable
from flowlet.state.timers import PairTimerQueue

from .walks import Walks

# Gives the table of a name and kind, or a draft of it.
Opener = Callable[[str, Any], Any]
# The name of a value, list or map, and the position or subkey within it.
Place = tuple[str, Any]

DEADLINES = "deadlines"


def needs_event_time(what: str) -> Misuse:
    return Misuse(
        f"{what} in event time needs a stream with time: give every source before it time=EventTime(...), "
        "call assign_time first, or pass time='processing'"
    )


class KeyContext:
    def __init__(self, open_table: Opener) -> None:
        self.key: Any = None
        self.timestamp_ms: int | None = None
        # How far event time and processing time have come.
        self.position_ms = START_OF_TIME
        self.now_ms = 0
        self.open_table = open_table
        # {(key, place): (deadline, when the sweeper will look, whether in event time)}
        self.deadlines: PairTable = open_table(DEADLINES, PairTable)
        # Indexed by "in event time". A refresh leaves them alone: the sweeper finds it out when it looks.
        self.expiries: tuple[PairTimerQueue, PairTimerQueue] = (
            open_table("processing expiries", PairTimerQueue),
            open_table("event expiries", PairTimerQueue),
        )
        # False while nothing in the step has a deadline, so that state without a TTL does not pay for them.
        self.expiring = False
        self.walks = Walks()

    def start(self, now_ms: int) -> None:
        self.now_ms = now_ms
        self.expiring = not self.deadlines.empty

    def may_see_expired(self) -> bool:
        processing, event = self.expiries
        return self.expiring and (processing.next_ms <= self.now_ms or event.next_ms <= self.position_ms)

    def sweep(self, limit: int) -> None:
        """Removes expired state of any key, if this context may."""

    def due_in(self, name: str, limit: int) -> list[Any] | None:
        """The parts of this key's list or map that may have expired. None if all keys have more than `limit` such."""
        subkeys = []
        for queue, time in zip(self.expiries, (self.now_ms, self.position_ms)):
            if (due := queue.all_due_by(time, limit)) is None:
                return None
            subkeys += [place[1] for _, (key, place) in due if key == self.key and place[0] == name]
        return subkeys

    def deadline(self, place: Place) -> tuple[int, int, bool] | None:
        found: tuple[int, int, bool] | None = self.deadlines.peek((self.key, place))
        return found

    def expired(self, place: Place) -> bool:
        found = self.deadlines.peek((self.key, place))
        return found is not None and found[0] <= (self.position_ms if found[2] else self.now_ms)

    def refresh(self, place: Place, ttl: Lifetime | None, not_before: int = START_OF_TIME) -> None:
        """Gives what is at `place`, and has not expired, the deadline of a write."""
        if ttl is None:
            self.release(place)
            return
        pair, in_event_time = (self.key, place), ttl.time == "event"
        old = self.deadlines.peek(pair)
        if old is not None and old[2] != in_event_time:
            self.release(place)
            old = None
        if old is not None and ttl.refresh == "never":
            return
        if in_event_time:
            assert self.timestamp_ms is not None
            # A record that is out of order or late does not shorten a life.
            deadline = max(max(self.timestamp_ms, self.position_ms) + ttl.ms, old[0] if old else not_before)
        else:
            deadline = max(self.now_ms + ttl.ms, not_before)
        if old is not None and old[1] <= deadline:
            if old[0] != deadline:
                self.deadlines.put(pair, (deadline, old[1], in_event_time))
            return
        if old is not None:
            self.release(place)
        self.file(place, deadline, in_event_time)

    def file(self, place: Place, deadline: int, in_event_time: bool) -> None:
        pair = (self.key, place)
        self.deadlines.put(pair, (deadline, deadline, in_event_time))
        self.expiries[in_event_time].put((deadline, pair), None)
        self.expiring = True

    def postpone(self, place: Place, deadline: int) -> None:
        pair = (self.key, place)
        _, filed_ms, in_event_time = self.deadlines.peek(pair)
        self.expiries[in_event_time].delete((filed_ms, pair))
        self.file(place, deadline, in_event_time)

    def release(self, place: Place) -> None:
        pair = (self.key, place)
        if (old := self.deadlines.peek(pair)) is not None:
            self.deadlines.delete(pair)
            self.expiries[old[2]].delete((old[1], pair))
