"""The calls that an async `process` has yet to complete, in the order that a plain one would make them."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

from flowlet.core.times import END_OF_TIME

# Checkpoints store these numbers. A record's is the port it came by.
BROADCAST: Final = 2
EVENT_TIMER: Final = 3
PROCESSING_TIMER: Final = 4


@dataclass(slots=True, eq=False)
class Request:
    kind: int
    key: Any
    # The record or Timer, and what a checkpoint keeps of it.
    subject: Any
    stored: Any
    timestamp_ms: int | None
    # The watermark that the call sees, and holds the step's own back to.
    position_ms: int


class Requests:
    """A lane for each key. Its first request may be running."""

    def __init__(self) -> None:
        self.running: set[Any] = set()
        self._lanes: dict[Any, deque[Request]] = {}
        self._startable: dict[Any, None] = {}
        self._positions: Counter[int] = Counter()
        self._timers: Counter[Any] = Counter()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        return (request for lane in self._lanes.values() for request in lane)

    def __contains__(self, request: Request) -> bool:
        return request in self._lanes.get(request.key, ())

    @property
    def least_position_ms(self) -> int:
        return min(self._positions, default=END_OF_TIME)

    def add(self, request: Request, *, overtaking: bool = False) -> None:
        """An `overtaking` event timer was set for a time that waiting requests are already past."""
        lane = self._lanes.get(request.key)
        if lane is None:
            lane = self._lanes[request.key] = deque()
            self._startable[request.key] = None
        if overtaking:
            at_ms = request.subject.at_ms
            later = (index for index, other in enumerate(lane) if _follows(other, at_ms))
            lane.insert(next(later, len(lane)), request)
        else:
            lane.append(request)
        self._count += 1
        self._positions[request.position_ms] += 1
        if request.kind >= EVENT_TIMER:
            self._timers[request.key] += 1

    def remove(self, request: Request) -> None:
        """A request that has ended, or that waits in a lane in which none is running."""
        lane = self._lanes[request.key]
        lane.remove(request)
        self.running.discard(request.key)
        if lane:
            self._startable[request.key] = None
        else:
            del self._lanes[request.key]
            self._startable.pop(request.key, None)
        self._count -= 1
        _count_down(self._positions, request.position_ms)
        if request.kind >= EVENT_TIMER:
            _count_down(self._timers, request.key)

    def timers_of(self, key: Any) -> list[Request]:
        return [request for request in self._lanes[key] if request.kind >= EVENT_TIMER] if key in self._timers else []

    def start(self) -> list[Request]:
        """The requests that may run now."""
        keys, self._startable = self._startable, {}
        self.running.update(keys)
        return [self._lanes[key][0] for key in keys]


def _follows(request: Request, timer_ms: int) -> bool:
    return bool(request.subject.at_ms > timer_ms if request.kind == EVENT_TIMER else request.position_ms >= timer_ms)


def _count_down(counter: Counter[Any], key: Any) -> None:
    if count := counter.pop(key) - 1:
        counter[key] = count
