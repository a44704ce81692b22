"""SIGINT and SIGTERM: the first stops the job cleanly, and the second ends the process at once."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# After the stop's timeout, the job still has to checkpoint, publish and close.
_GRACE_SECONDS = 5.0
# Signals this close together are one: `timeout` and other wrappers signal both the process and its group.
_ECHO_SECONDS = 0.1


def handle_signals(stop: Callable[[], object], timeout: float) -> None:
    """For the rest of the process. `stop` is called on the main thread, between any two bytecodes.

    Python runs a handler only when the main thread is free to, so a thread counts the signals and keeps the
    deadline. That thread needs the GIL, so once the handler has run, the next signal is left to the kernel.
    """

    def on_signal(number: int, frame: object) -> None:
        if os.getpid() != 1:  # The kernel drops a signal that a container's first process does not handle.
            time.sleep(_ECHO_SECONDS)
            _restore_defaults()
        stop()

    received, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in _STOP_SIGNALS:
        signal.signal(number, on_signal)
    os.register_at_fork(after_in_child=_detach_child)
    threading.Thread(target=_watch, args=(received, timeout), name="flowlet signals", daemon=True).start()


def _restore_defaults() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _detach_child() -> None:
    """A process that user code forks must not have its signals counted as the worker's."""
    signal.set_wakeup_fd(-1)
    _restore_defaults()


def _watch(received: int, timeout: float) -> None:
    def next_signal() -> signal.Signals:
        while (number := os.read(received, 1)[0]) not in _STOP_SIGNALS:
            pass
        return signal.Signals(number)

    first = next_signal()
    time.sleep(_ECHO_SECONDS)
    while select.select([received], [], [], 0)[0]:
        os.read(received, 1)
    _say(f"{first.name}: stopping. A second signal ends the process at once")
    seconds = min(timeout + _GRACE_SECONDS, threading.TIMEOUT_MAX)
    deadline = threading.Timer(seconds, _give_up, [seconds])
    deadline.daemon = True
    deadline.start()
    os._exit(128 + next_signal())


def _give_up(seconds: float) -> NoReturn:
    _say(f"gave up after {seconds:g} s: a call is blocking the stop. The last checkpoint stands")
    os._exit(1)


def _say(message: str) -> None:
    """Past `sys.stderr`, whose lock the blocked main thread may hold."""
    with suppress(OSError):
        os.write(2, f"\r\x1b[K{message}\n".encode() if os.isatty(2) else f"{message}\n".encode())
