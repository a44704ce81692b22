"""Starts a real worker, kills it with SIGKILL, and starts it again."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

READY = "ready"
_ROOT = Path(__file__).parents[2]
# It only keeps a broken test from hanging.
_TIMEOUT = 120


@contextmanager
def worker(module, *arguments):
    """Runs `python -m module`, which is dead after the block. What it writes to stderr reaches the test's."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, cwd=_ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def live(module, *arguments, kill_after=None):
    """One life of a worker, killed `kill_after` seconds after it has printed READY.

    Returns whether it was killed, by anyone, and the words it printed. Any other bad end fails the test.
    """
    with worker(module, *arguments) as process:
        if kill_after is not None:
            assert process.stdout.readline().strip() == READY
            with suppress(subprocess.TimeoutExpired):
                process.wait(kill_after)
            process.kill()
        process.wait(_TIMEOUT)
        assert process.returncode in (0, -signal.SIGKILL)
        return process.returncode != 0, process.stdout.read().split()


def kill_until_finished(module, *arguments, delays):
    """Kills the worker after each delay in turn, and yields after each kill, until a life ends by itself."""
    for delay in delays:
        killed, _ = live(module, *arguments, kill_after=delay)
        if not killed:
            return
        yield


def say(word):
    """For the worker."""
    print(word, flush=True)


def die(last_word):
    """For the worker."""
    say(last_word)
    os.kill(os.getpid(), signal.SIGKILL)
