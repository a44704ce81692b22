"""Tracebacks that show the user's code and leave out the engine's."""

import sys
from itertools import dropwhile
from traceback import StackSummary, TracebackException, walk_tb

from flowlet.core.errors import FlowletError

_MACHINERY = {"flowlet", "anyio", *sys.stdlib_module_names}


def users_traceback(error: BaseException) -> str:
    """Empty if none of the user's code was running, as when a line of input is malformed."""
    report = TracebackException.from_exception(error)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_tb(error.__traceback__)]
    from_users_code = dropwhile(lambda pair: pair[0] in _MACHINERY, zip(packages, report.stack))
    frames = [frame for package, frame in from_users_code if package != "flowlet"]
    if frames or isinstance(error, SyntaxError):
        report.stack = StackSummary.from_list(frames)
        return "".join(report.format()).rstrip()
    if isinstance(error, FlowletError) and error.__cause__ is not None:
        return users_traceback(error.__cause__)
    return ""
