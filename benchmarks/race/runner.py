"""Runs a contestant's jobs in a process tree of its own, and measures the whole tree from outside."""

import gc
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import CACHE, memory_mb
from benchmarks.race.environments import python_of

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 300
SAMPLE_SECONDS = 0.25


class JobFailed(Exception):
    pass


class Runner:
    """Between jobs the tree is frozen, so a JVM that waits for its turn takes nothing from the others."""

    def __init__(self, environment, module):
        CACHE.mkdir(parents=True, exist_ok=True)
        self._log = CACHE / f"race-{module}.log"
        command = [python_of(environment), "-m", "benchmarks.race.serve", module, *map(str, gc.get_threshold())]
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        with self._log.open("wb") as log:
            # A group in our own session, so that the kernel sends it SIGHUP if it is frozen when we are killed.
            self._process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": self._scratch.name},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                process_group=0,
            )
        self._root = psutil.Process(self._process.pid)
        self._cpu_seconds = {}
        self._peak_mb = 0

    def run(self, job, source, keep_rows=False):
        if not self._cpu_seconds:
            self._reply()  # The imports are done.
        os.killpg(self._process.pid, signal.SIGCONT)
        cpu_before, began = sum(self._cpu_seconds.values()), time.perf_counter()
        print(json.dumps([job, source, keep_rows]), file=self._process.stdin, flush=True)
        reply = self._reply()
        os.killpg(self._process.pid, signal.SIGSTOP)
        return {
            **reply,
            "cpu_seconds": sum(self._cpu_seconds.values()) - cpu_before,
            "wall_seconds": time.perf_counter() - began,
            "peak_mb": self._peak_mb,
        }

    def close(self):
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._scratch.cleanup()

    def _reply(self):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not select.select([self._process.stdout], [], [], SAMPLE_SECONDS)[0]:
            self._sample()
            if time.monotonic() > deadline:
                raise JobFailed(f"no end after {PATIENCE_SECONDS} s (see {self._log.name})")
        self._sample()
        reply = json.loads(self._process.stdout.readline() or '{"failure": "its process died"}')
        if "failure" in reply:
            raise JobFailed(f"{reply['failure']} (see {self._log.name})")
        return reply

    def _sample(self):
        """A process that ends keeps the CPU time that it was last seen with."""
        peak_mb = 0
        for process in (self._root, *self._root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess, OSError, StopIteration):
                times = process.cpu_times()
                self._cpu_seconds[process] = times.user + times.system
                peak_mb += memory_mb(process=process.pid)
        self._peak_mb = max(self._peak_mb, peak_mb)
