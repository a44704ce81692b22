"""The main program of a worker's process on one machine."""

import asyncio
import ctypes
import io
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from flowlet.core.sockets import SocketPeer, listen, serve, serve_all

from .launcher import Make

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PR_SET_PDEATHSIG = 1


def main(index: int, descriptor: int) -> None:
    if sys.platform == "linux":
        # Sooner than the janitor, and also if that was killed, or a fork of the supervisor holds its pipe.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    _leave_signals_to_the_supervisor()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or the workers' lines would be cut and mixed.
    asyncio.run(serve(_Host(index), socket.socket(fileno=descriptor)))


def _leave_signals_to_the_supervisor() -> None:
    def handle(handler: Any) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, handler)

    # Not SIG_IGN, which the programs that user code starts would inherit.
    handle(lambda number, frame: None)
    os.register_at_fork(after_in_child=lambda: handle(signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # To a terminal this is a background process, which it may stop for printing.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)


class _Host:
    """What the supervisor calls. All but its first call go to the worker."""

    def __init__(self, index: int) -> None:
        self._index = index

    async def host_worker(self, make: Make, paths: list[str]) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY:
            wanted = soft + 2 * len(paths)  # A connection to each peer, and one from it.
            with suppress(ValueError, OSError):
                limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        self._worker = make([SocketPeer(f"worker {index}", path) for index, path in enumerate(paths)], None)
        self._serving = asyncio.create_task(serve_all(self._worker, listen(paths[self._index])))

    def __getattr__(self, method: str) -> Any:
        return getattr(object.__getattribute__(self, "_worker"), method)
