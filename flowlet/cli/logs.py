"""The worker's log, on standard error. Its tracebacks show the user's code and leave out the engine's."""

import json
import logging
import sys
from datetime import UTC, datetime
from traceback import StackSummary, TracebackException, format_exception, walk_tb

from flowlet.core.errors import FlowletError, JobError

# Their frames belong to whoever called them.
_SHARED = {"anyio", *sys.stdlib_module_names}


class WorkerLog(logging.Handler):
    """Takes over flowlet's logger only: the root logger stays the user's."""

    def __init__(self, level: str, as_json: bool = False) -> None:
        super().__init__()
        self.last_error: BaseException | None = None
        self._debugging = level == "debug"
        self.as_json = as_json
        self._times = logging.Formatter()
        logger = logging.getLogger("flowlet")
        self._before = logger.level, logger.propagate
        logger.setLevel(level.upper())
        logger.addHandler(self)
        logger.propagate = False

    def withdraw(self) -> None:
        logger = logging.getLogger("flowlet")
        logger.removeHandler(self)
        level, logger.propagate = self._before
        logger.setLevel(level)

    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        traceback = ""
        if error is not None:
            if record.levelno >= logging.ERROR:
                self.last_error = error
            # A JobError wraps what no step is to blame for, which may be a fault of the engine.
            whole = self._debugging or isinstance(error, JobError)
            traceback = ("".join(format_exception(error)) if whole else users_traceback(error)).rstrip()
        if self.as_json:
            return _json_line(record, traceback)
        line = f"{self._times.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname} {record.getMessage()}"
        return f"{line}\n{traceback}" if traceback else line

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, because the progress bar replaces it to keep lines above itself.
            sys.stderr.write(f"{self.format(record)}\n")
        except Exception:
            self.handleError(record)


def _json_line(record: logging.LogRecord, traceback: str) -> str:
    fields = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname.lower(),
        "logger": record.name,
        "job": getattr(record, "job", None),
        "step": getattr(record, "step", None),
        "worker": getattr(record, "worker", None),
        "message": record.getMessage(),
        "traceback": traceback or None,
        "metrics": getattr(record, "metrics", None),
    }
    # Not orjson, which refuses the lone surrogates that a file's name may hold.
    return json.dumps({name: value for name, value in fields.items() if value is not None}, default=str)


def users_traceback(error: BaseException) -> str:
    """Empty if none of the user's code was running, as when a line of input is malformed."""
    report = TracebackException.from_exception(error)
    frames, in_users_code = [], False
    for (frame, _), summary in zip(walk_tb(error.__traceback__), report.stack):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _SHARED:
            in_users_code = package != "flowlet"
        if in_users_code:
            frames.append(summary)
    if frames or isinstance(error, SyntaxError):
        report.stack = StackSummary.from_list(frames)
        return "".join(report.format()).rstrip()
    if isinstance(error, FlowletError) and error.__cause__ is not None:
        return users_traceback(error.__cause__)
    return ""
