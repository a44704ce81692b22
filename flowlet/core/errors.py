"""Every error that flowlet raises."""

import reprlib
from typing import Any

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
_brief.maxdict = _brief.maxlist = _brief.maxtuple = 8

NO_RECORD: Any = object()


def brief(value: object) -> str:
    """A repr short enough for a message."""
    try:
        return _brief.repr(value)
    except Exception:  # Such as an int of thousands of digits. A bad record must not break its own report.
        return f"<{type_name(value)}>"


def message_of(error: BaseException) -> str:
    try:
        # Half a surrogate pair, as from a file's name, would keep its line out of a log file.
        return str(error).encode(errors="backslashreplace").decode()
    except Exception:
        return "<its __str__ failed>"


def type_name(value: object) -> str:
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


class FlowletError(Exception):
    """The base of all of flowlet's errors."""


class FlowError(FlowletError, ValueError):
    """A mistake in a flow or an option, found before any record is read."""


class JobError(FlowletError):
    """A call that the job cannot serve in its present status."""


class CheckpointError(FlowletError):
    """A checkpoint failed or timed out. The one before it still stands."""


class StateError(FlowletError):
    """The state directory or its remote is in use, cannot be read, is damaged, or does not fit the flow."""


class FencedError(StateError):
    """A newer start has taken over the job's remote. This copy can make nothing durable any more."""


class ConnectorError(FlowletError):
    """A source or sink cannot do its work."""


class MarkerError(ConnectorError):
    """The marker that a transactional sink found at its target does not belong to the job's state."""


class MissingExtra(FlowletError, ImportError):
    """An optional dependency is not installed."""


class StepError(FlowletError):
    """A step failed. `__cause__` is what it raised, and `record` is None if no one record is to blame."""

    def __init__(
        self, step: str, problem: BaseException | str, record: Any = NO_RECORD, *, quoted: bool = True
    ) -> None:
        self.step = step
        self.record = None if record is NO_RECORD else record
        if isinstance(problem, BaseException):
            self.__cause__ = problem
            prefix = "" if isinstance(problem, FlowletError) else f"{type(problem).__name__}: "
            problem = prefix + message_of(problem)
        where = "" if record is NO_RECORD or not quoted else f" on {brief(record)}"
        super().__init__(f"step {step!r} failed{where}: {problem}")

    def __reduce__(self) -> tuple[Any, ...]:
        """An exception is unpickled by a call with its message, which does not fit here."""
        return FlowletError.__new__, (type(self), *self.args), vars(self)
