"""The client's log, which is the only place where it tells of an entry that it has received and dropped.

The log is one for the process, and belongs to the first client that names a logger. A Python logger would need the
GIL while the client holds its own locks, so the client writes to a file without a name, which is read from here.

The client's threads write without a lock, so a line can be lost when two write within microseconds. A dropped message
goes unnoticed if all its lines are lost.
"""

import atexit
import ctypes
import mmap
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakSet

import _pulsar
import pulsar

from flowlet import ConnectorError, connector_log

from .ids import Entry

_DROP = re.compile(
    rb"\[(?P<thread>0x[0-9a-f]+|[1-9]\d*)\] \S+ \| (?:"
    rb"Received (?:an uncached chunk|a chunk whose chunk id is (?P<misfit>invalid)) "
    rb"\(uuid: (?P<uuid>.*) chunkId: (?P<chunk>\d+), messageId: \("
    rb"|.* Discarding corrupted message at "
    rb")(?P<ledger>\d+)[,:](?P<entry>\d+)"
)
# The client logs an error about this name before it would connect.
_CANARY = "flowlet://whose-log-is-this"
_RESET_LOGGER = "_ZN6pulsar8LogUtils18resetLoggerFactoryEv"
_FREED_AT_ONCE = 1 << 20
_COPY_SECONDS = 0.2


class Drop(NamedTuple):
    entry: Entry
    uuid: str | None
    """Of the message that the chunk is a part of. None for an entry that is damaged."""
    chunk: int
    misfit: bool
    """The client had begun this message and expected another chunk. Otherwise it had none of it."""


class Listener:
    """Hears of the drops on one thread of the client, or with None on all that are not set apart."""

    def __init__(self, thread: int | None = None) -> None:
        self.thread = thread
        self._log = client_log()
        self._drops: list[Drop] = []
        self._log.add(self)

    def hear(self, drop: Drop) -> None:
        self._drops.append(drop)

    def take(self) -> list[Drop]:
        """The client logs a drop before it queues any later message."""
        with self._log.lock:
            self._log.read()
            drops, self._drops = self._drops, []
        return drops


class ClientLog:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.threads_apart: set[int] = set()
        self._file = _nameless_file()
        self._read_to = self._freed_to = 0
        self._ours: bool | None = None
        self._copy_to: Any = None
        self._listeners: WeakSet[Listener] = WeakSet()

    def new_client(self, create: Callable[[Any], Any], wanted: Any, *, insist: bool) -> Any:
        """`wanted` is the user's logger, which gets a copy. `insist` takes the log from a client that has it."""
        with self.lock:
            if self._copy_to is None and wanted is not None:
                self._copy_to = wanted
                threading.Thread(target=self._keep_copying, name="pulsar-client-log", daemon=True).start()
                atexit.register(lambda: client_log().read())
            level = pulsar.LoggerLevel.Error if self._copy_to is None else self._copy_to.log_level
            logger = pulsar.FileLogger(level, f"/dev/fd/{self._file}")
            client = create(logger)
            if self._ours is None:
                self._ours = self._hears(client)
            if insist and not self._ours:
                client.shutdown()
                with suppress(OSError, AttributeError):
                    ctypes.CDLL(_pulsar.__file__)[_RESET_LOGGER]()
                client = create(logger)
                self._ours = self._hears(client)
                _report_takeover(self._ours)
            return client

    def add(self, listener: Listener) -> None:
        with self.lock:
            self.read()
            self._listeners.add(listener)

    def read(self) -> None:
        with self.lock:
            text = self._unread()
            text = text[: text.rfind(b"\n") + 1]
            if not text:
                return
            self._read_to += len(text)
            for line in _DROP.finditer(text):
                self._tell(line)
            self._copy(text)
            self._free()

    def _keep_copying(self) -> None:
        """The program's own clients log here too, also while no job runs."""
        while True:
            time.sleep(_COPY_SECONDS)
            self.read()

    def _unread(self) -> bytes:
        return os.pread(self._file, os.fstat(self._file).st_size - self._read_to, self._read_to)

    def _hears(self, client: Any) -> bool:
        client.get_topic_partitions_async(_CANARY, lambda *outcome: None)
        text = self._unread()
        self._read_to += len(text)
        return _CANARY.encode() in text

    def _tell(self, line: re.Match[bytes]) -> None:
        uuid = None if line["uuid"] is None else line["uuid"].decode(errors="replace")
        drop = Drop((int(line["ledger"]), int(line["entry"])), uuid, int(line["chunk"] or 0), bool(line["misfit"]))
        thread = int(line["thread"], 0)
        for listener in self._listeners:
            if listener.thread == (thread if thread in self.threads_apart else None):
                listener.hear(drop)

    def _copy(self, text: bytes) -> None:
        with suppress(OSError):  # The client too ignores a log that it cannot write.
            if isinstance(self._copy_to, pulsar.FileLogger):
                with open(self._copy_to.log_file, "ab") as file:
                    file.write(text)
            elif self._copy_to is not None:
                print(text.decode(errors="replace"), end="", flush=True)

    def _free(self) -> None:
        """It punches a hole, because truncating could cut off a line that is being written."""
        end = self._read_to - self._read_to % _FREED_AT_ONCE
        if end > self._freed_to and sys.platform == "linux":
            with suppress(OSError), mmap.mmap(self._file, end - self._freed_to, offset=self._freed_to) as pages:
                pages.madvise(mmap.MADV_REMOVE)
            self._freed_to = end


_creating = threading.Lock()


def client_log() -> ClientLog:
    with _creating:
        return _log_of(os.getpid())


@cache
def _log_of(process: int) -> ClientLog:
    """A forked child must not share its parent's file."""
    return ClientLog()


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):  # No full or read-only disk can silence it.
        return os.memfd_create("pulsar-client-log")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _report_takeover(succeeded: bool) -> None:
    if not succeeded:
        raise ConnectorError(
            "PulsarSource cannot read the log of Pulsar's client, where it learns of dropped chunks. Give no other "
            'pulsar.Client of this process a logger, or pass config={"expect_chunks": False}'
        )
    connector_log.warning(
        "PulsarSource has taken over the log of Pulsar's client, which is one for the process, to learn of dropped "
        "chunks. To get a copy, pass logger in its config"
    )
