"""Watches the process that a job runs in."""

import asyncio
import gc
import mmap
import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from .metrics import ProcessMetrics

_MEMORY = Path("/proc/self/statm")
_KEPT_CONTENTION = 600


class Contention(NamedTuple):
    """How long the event loop's thread has run, and how long it was ready to while other processes had the cores.

    Wall time alone would blame a step for a loaded machine. Only Linux tells.
    """

    time_ms: int
    ran: float
    waited: float


class ProcessFacts(NamedTuple):
    pid: int
    threads: int
    tasks: int


def process_facts() -> ProcessFacts:
    return ProcessFacts(os.getpid(), threading.active_count(), len(asyncio.all_tasks()))


class ProcessWatch:
    """Owns what is known of the process: its CPU time, memory, garbage collections, and the event loop's lag."""

    def __init__(self) -> None:
        self._schedstat = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._contention: deque[Contention] = deque(maxlen=_KEPT_CONTENTION)
        self._cpu_at_start: float | None = None
        self._cpu_seconds = 0.0
        self._lag = self._longest_lag = 0.0
        self._collections = 0
        self._gc_started: float | None = None
        self._gc_seconds = self._pause = self._longest_pause = 0.0

    def start(self) -> None:
        self._cpu_at_start = time.process_time()
        self._contention += self._read_contention()
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        if self._cpu_at_start is not None:
            self._cpu_seconds, self._cpu_at_start = time.process_time() - self._cpu_at_start, None
            gc.callbacks.remove(self._on_collection)

    def note_lag(self, seconds: float) -> None:
        self._lag, self._longest_lag = max(self._lag, seconds), max(self._longest_lag, seconds)
        self._contention += self._read_contention()

    def contention(self) -> list[Contention]:
        """Oldest first, and one for now."""
        return [*self._contention, *self._read_contention()]

    def forget_recent(self) -> None:
        self._lag = self._pause = 0.0

    def metrics(self) -> ProcessMetrics:
        cpu_seconds = self._cpu_seconds if self._cpu_at_start is None else time.process_time() - self._cpu_at_start
        collections = self._collections, self._gc_seconds, self._pause, self._longest_pause
        return ProcessMetrics(cpu_seconds, _resident_bytes(), self._lag, self._longest_lag, *collections)

    def _read_contention(self) -> list[Contention]:
        try:
            ran_ns, waited_ns, _ = map(int, self._schedstat.read_bytes().split())
        except OSError:
            return []
        return [Contention(time.time_ns() // 1_000_000, ran_ns / 1e9, waited_ns / 1e9)]

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._gc_started = time.perf_counter()
        elif self._gc_started is not None:
            pause = time.perf_counter() - self._gc_started
            self._collections += 1
            self._gc_seconds += pause
            if pause > self._pause:
                self._pause, self._longest_pause = pause, max(self._longest_pause, pause)


def _resident_bytes() -> int | None:
    try:
        return int(_MEMORY.read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return None
