"""How much a subtask has lately read back from disk, for the diagnosis."""

from collections import deque
from time import perf_counter
from typing import NamedTuple

_SECONDS_REMEMBERED = 10


class Reading(NamedTuple):
    """The entries and stored bytes that were read in the last `period` seconds, and how long that took."""

    period: float = 0.0
    seconds: float = 0.0
    entries: int = 0
    bytes: int = 0


class Reads:
    def __init__(self) -> None:
        # When each second began, and its totals as in Reading.
        self._seconds: deque[list[float]] = deque(maxlen=_SECONDS_REMEMBERED)

    def note(self, started: float, entries: int, size: int) -> None:
        if not self._seconds or started - self._seconds[-1][0] >= 1:
            self._seconds.append([started, 0, 0, 0])
        second = self._seconds[-1]
        second[1:] = second[1] + perf_counter() - started, second[2] + entries, second[3] + size

    def lately(self) -> Reading:
        now = perf_counter()
        recent = [second for second in self._seconds if now - second[0] <= _SECONDS_REMEMBERED]
        if not recent:
            return Reading()
        _, seconds, entries, size = map(sum, zip(*recent))
        return Reading(now - recent[0][0], seconds, int(entries), int(size))
