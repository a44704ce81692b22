"""The size of the process's heap, which shows the large values that a sample has missed."""

import gc
import mmap
import os
import resource
import sys
from collections.abc import Callable
from functools import cache
from math import inf
from time import monotonic, thread_time
from typing import Any

_STATM = "/proc/self/statm"
_BETWEEN_READINGS_SECONDS = 0.01
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
# malloc walks its free chunks to add them up, which may take a hundredth of the time.
_PAUSE_PER_WALK = 100


class Heap:
    """It includes the program around the job. So its growth is a reason to measure, and never a measure itself."""

    def __init__(self) -> None:
        self._size = self._in_use = 0
        self._next_reading = self._next_walk = -inf

    def size(self) -> int:
        """As of a few milliseconds ago."""
        if (now := monotonic()) >= self._next_reading:
            self._size, self._next_reading = _private_bytes(), now + _BETWEEN_READINGS_SECONDS
        return self._size

    def in_use(self) -> int:
        """Without what malloc keeps for reuse, where it tells: values that fill that room do not grow the heap."""
        if (now := monotonic()) >= self._next_walk:
            self._size = self._in_use = _private_bytes()
            self._next_reading = now + _BETWEEN_READINGS_SECONDS
            if (mallinfo := _mallinfo()) is not None:
                started = thread_time()
                self._in_use -= mallinfo().fordblks
                self._next_walk = now + (thread_time() - started) * _PAUSE_PER_WALK
        return self._in_use


class SteadyHeap(Heap):
    """For a run that must repeat exactly."""

    def size(self) -> int:
        return 0

    def in_use(self) -> int:
        return 0


def _private_bytes() -> int:
    try:
        file = os.open(_STATM, os.O_RDONLY)
    except OSError:
        # Other systems tell only the peak of the resident size.
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    try:
        # The field "data" leaves out the store's mapped file, and has pages that are yet to be touched.
        return int(os.read(file, 256).split()[5]) * mmap.PAGESIZE
    finally:
        os.close(file)


@cache
def _mallinfo() -> Callable[[], Any] | None:
    """glibc has it from 2.33 on."""
    try:
        import ctypes  # Not at the top: only a job with state needs it.

        # PyDLL keeps the GIL, which would be slow to get back.
        function = ctypes.PyDLL(None).mallinfo2
    except (ImportError, OSError, AttributeError):  # Python can be built without libffi, or linked statically.
        return None

    class Info(ctypes.Structure):
        _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split())

    function.restype = Info
    return function


def tune_collector() -> None:
    """What the imports made lives for ever, and a batch of records should be gone before a collection sees it."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
