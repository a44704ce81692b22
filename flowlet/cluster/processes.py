"""Workers as child processes of this one, which reach each other through Unix sockets."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio

from flowlet.core.peer import Unreachable
from flowlet.core.sockets import Caller, ConnectionLost

from .host import STOP_SIGNALS
from .launcher import Handle, Make
from .together import together

# The path comes first, since flowlet itself may be found only through it.
_WORKER = (
    "import sys; sys.path[:] = sys.argv[3:]; del sys.argv[3:]; "
    "from flowlet.cluster.host import main; main(*map(int, sys.argv[1:]))"
)
# It leads the workers' process group, and its input ends when the supervisor does. So it needs nothing of a worker,
# which may be stopped or hold the GIL.
_JANITOR = 'trap "" HUP INT TERM; read _; rm -rf -- "$1"; kill -s KILL -- "-$$"'
# A socket's whole path must fit into about a hundred bytes.
_LONGEST_TEMP_FOLDER = 70
# For a worker to run its exit handlers and flush its files.
_EXIT_SECONDS = 2.0
# Between the end of a process's connection and its exit status.
_STATUS_SECONDS = 1.0


class Processes:
    """A Launcher. Each worker is a fresh interpreter, since LMDB and obstore do not survive a fork."""

    def __init__(self, make: Make) -> None:
        self._make = make

    @asynccontextmanager
    async def launch(self, count: int, *, briefly: bool = False) -> AsyncIterator[Sequence[Handle]]:
        with _guarded_folder() as (folder, group):
            paths = [os.path.join(folder, str(index)) for index in range(count)]
            children = [_Child(self._make, index, paths, group) for index in range(count)]
            try:
                await together(*[child.replace for child in children])
                yield children
                await together(*[child.dismiss for child in children])
            finally:
                for child in children:
                    child.abandon()
                with anyio.CancelScope(shield=True):
                    await together(*[child.end for child in children])


@contextmanager
def _guarded_folder() -> Iterator[tuple[str, int]]:
    """A private folder and a process group. Both go at the end, and also if this process is killed."""
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
    folder = tempfile.mkdtemp(prefix="flowlet-", dir=None if short else "/tmp")
    try:
        command = ["/bin/sh", "-c", _JANITOR, "flowlet-janitor", folder]
        with _spawn(command, stdin=subprocess.PIPE, process_group=0) as janitor:
            try:
                yield folder, janitor.pid
            finally:
                # The janitor is not reaped yet, so its number is still this group's.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(janitor.pid, signal.SIGKILL)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _spawn(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """The child inherits the blocked signals, so none ends it before it has said what to do with them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return subprocess.Popen(command, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Child:
    """A Handle. Its connection is made with the process, so a call never reaches another than the one it was for."""

    def __init__(self, make: Make, index: int, paths: list[str], group: int) -> None:
        self._make = make
        self._index = index
        self._paths = paths
        self._group = group
        self._running: tuple[subprocess.Popen[bytes], Caller] | None = None
        self._replacing = asyncio.Lock()
        self._ready = self._abandoned = False

    async def call(self, method: str, *arguments: Any) -> Any:
        if not self._ready:
            raise Unreachable(f"worker {self._index} is not running")
        return await self._call(method, *arguments)

    async def replace(self) -> None:
        async with self._replacing:
            await self.end()
            if self._abandoned:
                raise Unreachable(f"worker {self._index} has been ended for good")
            self._start()
            await self._call("host_worker", self._make, self._paths)
            self._ready = True

    async def dismiss(self) -> None:
        """A worker exits when its connection ends."""
        self._abandoned = True
        if self._running:
            process, caller = self._running
            await caller.close()
            await _exit_status(process, _EXIT_SECONDS)

    def abandon(self) -> None:
        self._abandoned = True
        if self._running:
            self._running[0].kill()

    async def end(self) -> None:
        self._ready = False
        if self._running:
            process, caller = self._running
            process.kill()
            await caller.close()
            await _exit_status(process, None)

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-c", _WORKER, str(self._index), str(theirs.fileno()), *map(str, sys.path)]
            try:
                process = _spawn(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=self._group
                )
            except OSError as error:
                ours.close()
                raise Unreachable(f"worker {self._index} could not be started: {error}") from error
        self._running = process, Caller(ours)

    async def _call(self, method: str, *arguments: Any) -> Any:
        assert self._running is not None
        process, caller = self._running
        try:
            return await caller.call(method, *arguments)
        except ConnectionLost:
            status = await _exit_status(process, _STATUS_SECONDS)
            raise Unreachable(f"worker {self._index} (process {process.pid}) {_fate(status)}") from None


async def _exit_status(process: subprocess.Popen[bytes], timeout: float | None) -> int | None:
    """Polls, since asyncio would keep a thread for each child."""
    with anyio.move_on_after(timeout):
        while process.poll() is None:
            await asyncio.sleep(0.005)
    return process.returncode


def _fate(status: int | None) -> str:
    if status is None:
        return "has closed its connection"
    if status >= 0:
        return f"has exited with code {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
