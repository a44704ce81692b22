"""Carries the log records of a worker's process to its supervisor's loggers.

The supervisor's levels count as they were at the start. A record gets the attribute `worker`. A worker that is killed
loses the records that it had not passed on. What it prints, and what a fork of it logs, goes to its own output.
"""

import asyncio
import logging
import os
import pickle
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar
from uuid import uuid4

from flowlet.core.calls import decode_error, encode_error
from flowlet.core.log import worker_prefix
from flowlet.core.rejects import shorten

T = TypeVar("T")
# A receipt, which the next call gives back, and pickled records.
Delivery = tuple[str, list[bytes]]

_MOST_BYTES = 8 << 20
_LONGEST_MESSAGE = 100_000
# The supervisor's handlers take these at a stretch.
_MOST_AT_ONCE = 200
_PLAIN = (str, int, float, bool, type(None))


def log_levels() -> dict[str, int]:
    return {logger.name: logger.level for logger in _loggers() if logger.level or logger is logging.root}


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


class LogBuffer(logging.Handler):
    """Keeps the records of its process until the supervisor has them. When it is full it counts what it drops."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: deque[bytes] = deque()
        self._bytes = self._dropped = 0
        self._offered: Delivery = "", []
        self._loop, self._more = asyncio.get_running_loop(), asyncio.Event()
        # The process whose records are fetched. A fork has a copy of the buffer, which nobody reads.
        self._fetched_from: int | None = os.getpid()
        self._loading = False

    def take_over(self, levels: Mapping[str, int], load: Callable[[], T]) -> T:
        """The supervisor has loaded the same module, so it has logged what that logs, and has the handlers it adds."""
        logging.root.addHandler(self)
        before, self._loading = {logger: logger.handlers.copy() for logger in _loggers()}, True
        try:
            return load()
        finally:
            self._loading = False
            for logger in _loggers():
                if logger.handlers != (handlers := before.get(logger, [])):
                    logger.handlers, logger.propagate = handlers, True
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        if self._fetched_from != os.getpid():
            if logging.lastResort is not None:
                logging.lastResort.handle(record)
        elif self._bytes >= _MOST_BYTES:
            self._dropped += 1
        elif not self._loading:
            try:
                self._keep(record)
            except Exception:
                self.handleError(record)

    async def deliver(self, receipt: str, last: bool) -> Delivery | None:
        """Waits for records, and gives them again until it has their receipt. If `last`, None says that all are out."""
        if receipt == self._offered[0]:
            self._offered = "", []
        while not (self._offered[1] or self._entries or last):
            self._more.clear()
            await self._more.wait()
        if not self._offered[1]:
            self._offered = uuid4().hex, self._take()
        if last:
            self._fetched_from = None  # So that a thread which goes on logging cannot hold up the end.
        return self._offered if self._offered[1] else None

    def _keep(self, record: logging.LogRecord) -> None:
        fields = {name: _portable(value) for name, value in vars(record).items() if name not in ("args", "exc_info")}
        fields["msg"] = shorten(record.getMessage(), _LONGEST_MESSAGE)
        error = record.exc_info[1] if record.exc_info else None
        self._entries.append(entry := pickle.dumps((fields, None if error is None else encode_error(error))))
        self._bytes += len(entry)
        if len(self._entries) == 1:
            with suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(self._more.set)

    def _take(self) -> list[bytes]:
        assert self.lock is not None
        with self.lock:
            entries = [self._entries.popleft() for _ in range(min(len(self._entries), _MOST_AT_ONCE))]
            self._bytes -= sum(map(len, entries))
            if self._dropped:
                message = f"{self._dropped:,} log records were dropped: they came faster than they could be sent"
                self._keep(logging.LogRecord("flowlet", logging.WARNING, "", 0, message, None, None))
                self._dropped = 0
        return entries


def _portable(value: object, depth: int = 0) -> object:
    """What `extra=` gave may be anything."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict) and depth < 4:
        return {str(key): _portable(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple) and depth < 4:
        return [_portable(each, depth + 1) for each in value]
    return str(value)


def relay(entry: bytes, worker: int | None) -> None:
    fields, encoded = pickle.loads(entry)
    if worker is not None:
        fields |= {"msg": worker_prefix(worker) + fields["msg"], "worker": worker}
    record = logging.makeLogRecord(fields)
    if encoded is not None:
        error = decode_error(encoded)
        record.exc_info = type(error), error, error.__traceback__
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)
