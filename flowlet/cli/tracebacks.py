"""Tracebacks that show the user's code and leave out the engine's."""

import sys
from traceback import StackSummary, TracebackException, walk_tb

from flowlet.core.errors import FlowletError

# Their frames belong to whoever called them.
_SHARED = {"anyio", *sys.stdlib_module_names}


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
