"""How long the event loop's thread was ready to run while other processes had the cores.

Wall time alone would blame a step for a loaded machine. Only Linux tells; elsewhere the answer is always 0.
"""

import threading
import time
from collections import deque
from pathlib import Path

_BETWEEN_READINGS_MS = 100
_KEPT_READINGS = 600


class Contention:
    """Is made on the loop's thread."""

    __slots__ = ("_file", "_readings")

    def __init__(self) -> None:
        self._file = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        # Epoch milliseconds, and the seconds waited until then.
        self._readings: deque[tuple[int, float]] = deque(maxlen=_KEPT_READINGS)
        self._readings.append(self._read())

    def note(self) -> None:
        if not 0 <= time.time() * 1000 - self._readings[-1][0] < _BETWEEN_READINGS_MS:
            self._readings.append(self._read())

    def readings(self) -> list[tuple[int, float]]:
        """Oldest first, and one for now."""
        return [*self._readings, self._read()]

    def _read(self) -> tuple[int, float]:
        try:
            waited = int(self._file.read_bytes().split()[1]) / 1e9
        except OSError:
            waited = self._readings[-1][1] if self._readings else 0.0
        return time.time_ns() // 1_000_000, waited
