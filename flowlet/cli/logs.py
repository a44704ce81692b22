"""The worker's log, on standard error."""

import logging
import sys
from traceback import format_exception

from flowlet.core.errors import JobError

from .tracebacks import users_traceback


class WorkerLog(logging.Handler):
    """Takes over flowlet's logger only: the root logger stays the user's."""

    def __init__(self, level: str) -> None:
        super().__init__()
        self.last_error: BaseException | None = None
        self._debugging = level == "debug"
        self._times = logging.Formatter()
        logger = logging.getLogger("flowlet")
        logger.setLevel(level.upper())
        logger.addHandler(self)
        logger.propagate = False

    def format(self, record: logging.LogRecord) -> str:
        line = f"{self._times.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname} {record.getMessage()}"
        error = record.exc_info[1] if record.exc_info else None
        if error is None:
            return line
        if record.levelno >= logging.ERROR:
            self.last_error = error
        # A JobError wraps what no step is to blame for, which may be a fault of the engine.
        whole = self._debugging or isinstance(error, JobError)
        return f"{line}\n{''.join(format_exception(error)) if whole else users_traceback(error)}".rstrip()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, because the progress bar replaces it to keep lines above itself.
            sys.stderr.write(f"{self.format(record)}\n")
        except Exception:
            self.handleError(record)
