"""How long the event loop's thread has run, and how long it was ready to while other processes had the cores.

Wall time alone would blame a step for a loaded machine. Only Linux tells; elsewhere there are no readings.
"""

import threading
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

_BETWEEN_READINGS_SECONDS = 0.1
_KEPT_READINGS = 600


class Reading(NamedTuple):
    time_ms: int
    ran: float
    waited: float


class Contention:
    """Is made on the loop's thread."""

    __slots__ = ("_due", "_file", "_readings")

    def __init__(self) -> None:
        self._file = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._readings = deque(self._read(), maxlen=_KEPT_READINGS)
        self._due = time.monotonic() + _BETWEEN_READINGS_SECONDS

    def note(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._readings += self._read()
            self._due = now + _BETWEEN_READINGS_SECONDS

    def readings(self) -> list[Reading]:
        """Oldest first, and one for now."""
        return [*self._readings, *self._read()]

    def _read(self) -> list[Reading]:
        try:
            ran_ns, waited_ns, _ = map(int, self._file.read_bytes().split())
        except OSError:
            return []
        return [Reading(time.time_ns() // 1_000_000, ran_ns / 1e9, waited_ns / 1e9)]
