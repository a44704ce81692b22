"""The file in a state directory that carries a job's timeline from one process to the next.

Each line is an `Event` or a `SavepointEvent` of timeline.py, as a JSON object whose `kind` is "status" or "savepoint".
Fields at their defaults are left out, and so is `message`, which may quote a record. A reader skips a line that is torn
or of a later release. Nothing depends on the file, so it is in no savepoint or remote.
"""

import os
from contextlib import closing, suppress
from pathlib import Path

from flowlet.core.log import Log
from flowlet.store.lock import in_place

FILE_NAME = "timeline.jsonl"
MOST_BYTES = 128 * 1024

_FLAGS = os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK


class TimelineFile:
    """Owns a bounded file of lines. No call raises, and none waits for the disk to make anything durable.

    It stays open, so a job whose directory is moved never writes to that of the next job at the same path.
    """

    def __init__(self, directory: Path, log: Log) -> None:
        self._path, self._log, self._has_warned = directory / FILE_NAME, log, False
        self._descriptor: int | None = None
        self._opened: os.stat_result | None = None
        try:
            self._descriptor = os.open(self._path, _FLAGS | os.O_CREAT, 0o600)
            self._opened = os.fstat(self._descriptor)
        except OSError as error:
            self._warn(error)

    def lines(self) -> list[bytes]:
        """The first may lack its beginning, and any may be torn."""
        with suppress(OSError):
            return self._tail(MOST_BYTES).splitlines()
        return []

    def append(self, line: bytes) -> None:
        if self._descriptor is None:
            return
        try:
            # A torn line must not take the next one with it.
            data = (b"" if self._tail(1) in (b"", b"\n") else b"\n") + line + b"\n"
            size = os.fstat(self._descriptor).st_size
            if size + len(data) <= MOST_BYTES:
                with suppress(OSError):
                    if os.write(self._descriptor, data) == len(data):
                        return
            # The older half makes room, also on a full disk: there a lost end would pass for a kill.
            os.ftruncate(self._descriptor, size)
            kept = self._tail(min(size, MOST_BYTES) // 2).partition(b"\n")[2]
            os.ftruncate(self._descriptor, 0)
            os.write(self._descriptor, kept + data)
        except OSError as error:
            self._warn(error)

    def append_after_close(self, line: bytes) -> None:
        """Only if the path still leads to the same file."""
        with suppress(OSError), closing(self):
            if self._opened is not None and in_place(self._path, self._opened):
                self._descriptor = os.open(self._path, _FLAGS)
                self.append(line)

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None

    def _tail(self, size: int) -> bytes:
        if self._descriptor is None:
            return b""
        return os.pread(self._descriptor, size, max(0, os.fstat(self._descriptor).st_size - size))

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._log.warning("goes on without storing its timeline in %s: %s", self._path, error.strerror)
