"""Loggers whose records carry the job and the step."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .errors import StepError


def worker_prefix(worker: int | None) -> str:
    return "" if worker is None else f"[worker {worker}] "


class Log(logging.LoggerAdapter[logging.Logger]):
    def __init__(self, job: str, step: str | None = None, worker: int | None = None) -> None:
        extra = {"job": job, "step": step} | ({} if worker is None else {"worker": worker})
        super().__init__(logging.getLogger("flowlet"), extra)
        self._job = job
        prefix = job if step is None else f"{job}/{step}"
        # A name with a line break must not pass for a line of the log.
        self._prefix = worker_prefix(worker) + (prefix if prefix.isprintable() else repr(prefix))

    def for_step(self, step: str) -> "Log":
        return Log(self._job, step)

    def for_worker(self, worker: int | None) -> "Log":
        return Log(self._job, worker=worker)

    @contextmanager
    def serving_connector(self) -> Iterator[None]:
        """Meanwhile `connector_log` writes here, also from the tasks that are started."""
        token = _serving.set(self)
        try:
            yield
        finally:
            _serving.reset(token)

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        """The job itself logs a step's failure, and the record still names that step."""
        error = kwargs.get("exc_info")
        blamed = {"step": error.step} if isinstance(error, StepError) else {}
        return msg, {**kwargs, "extra": {**(self.extra or {}), **blamed}}

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        # The prefix is an argument, so that a % in a name stays text.
        super().log(level, f"%s: {msg}", self._prefix, *args, **kwargs)


_serving: ContextVar[Log] = ContextVar("flowlet log")


class _ConnectorLog(logging.LoggerAdapter[logging.Logger]):
    """A logger for sources and sinks. Its records name the job and step that are calling, and have secrets masked."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        _serving.get(self.logger).log(level, msg, *args, **kwargs)


connector_log: logging.LoggerAdapter[logging.Logger] = _ConnectorLog(logging.getLogger("flowlet"))
