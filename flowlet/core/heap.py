"""The size of the process's heap, which shows the large values that a sample has missed."""

import mmap
import os
import resource
import sys
from math import inf
from time import monotonic

_STATM = "/proc/self/statm"
_BETWEEN_READINGS_SECONDS = 0.005
_LEAP_BYTES = 8 << 20


class Heap:
    """It includes the program around the job. So its growth is a reason to measure, and never a measure itself."""

    def __init__(self) -> None:
        self._leaps = 0
        self._low = inf
        self._next_reading = -inf

    def size(self) -> int:
        size = self._read()
        self._next_reading = monotonic() + _BETWEEN_READINGS_SECONDS
        if size > self._low + _LEAP_BYTES:
            self._leaps, self._low = self._leaps + 1, size
        self._low = min(self._low, size)
        return size

    def leaps(self) -> int:
        """How often it has grown by some megabytes."""
        if monotonic() >= self._next_reading:
            self.size()
        return self._leaps

    def _read(self) -> int:
        try:
            file = os.open(_STATM, os.O_RDONLY)
        except OSError:
            # Other systems tell only the peak of the resident size.
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        try:
            # Private data. It leaves out the store's mapped file, and has pages that are yet to be touched.
            return int(os.read(file, 256).split()[5]) * mmap.PAGESIZE
        finally:
            os.close(file)


class SteadyHeap(Heap):
    """For a run that must repeat exactly."""

    def _read(self) -> int:
        return 0
