"""Records that flowlet itself emits.

Checkpoints pickle them, so each is stored under its public name and its fields keep their order for good.
"""

import traceback
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import InitVar, dataclass
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Any, Generic, Literal

from .errors import message_of
from .times import to_datetime
from .typevars import K_co, V_co

Timing = Literal["early", "on_time", "late"]


@dataclass(slots=True)
class Row(Generic[K_co, V_co]):
    """One key of a table and its value."""

    key: K_co
    value: V_co

    def __reduce__(self) -> tuple[Any, ...]:
        return Row, (self.key, self.value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Row[K_co, V_co]":
        return Row(self.key, deepcopy(self.value, memo))


@dataclass(slots=True)
class Change(Generic[K_co, V_co]):
    """`old` is None for a row that is new, and `new` is None for one that is deleted."""

    key: K_co
    old: V_co | None
    new: V_co | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Change, (self.key, self.old, self.new)


class _Zoned:
    __slots__ = ("_tz",)
    _tz: Any


@dataclass(slots=True, init=False)
class WindowResult(_Zoned, Generic[K_co, V_co]):
    """What one key's window `[start, end)` holds.

    Its event time is `end_ms - 1`. A count or global window has the years 2 and 9999 as its bounds, and its result has
    the time of the record, timer or end of input that fired it.
    """

    key: K_co
    value: V_co
    start_ms: int
    end_ms: int
    timing: Timing = "on_time"
    retracted: bool = False
    # No field, so that `asdict`, frames and sinks leave it out. As an InitVar it is kept by `dataclasses.replace`.
    if not TYPE_CHECKING:
        _tz: InitVar[tzinfo | None] = None

        def __post_init__(self, _tz):
            """For a subclass that is a dataclass too."""
            self._tz = _tz

    def __init__(
        self,
        key: K_co,
        value: V_co,
        start_ms: int,
        end_ms: int,
        timing: Timing = "on_time",
        retracted: bool = False,
        _tz: tzinfo | None = None,
    ) -> None:
        # The generated one would call `__post_init__` for every result.
        self.key = key
        self.value = value
        self.start_ms = start_ms
        self.end_ms = end_ms
        self.timing = timing
        self.retracted = retracted
        self._tz = _tz

    @property
    def start(self) -> datetime:
        """An aware datetime, in the window's `tz` or in UTC."""
        return to_datetime(self.start_ms, self._tz)

    @property
    def end(self) -> datetime:
        """The first instant after the window."""
        return to_datetime(self.end_ms, self._tz)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = (self.key, self.value, self.start_ms, self.end_ms, self.timing, self.retracted, self._tz)
        return WindowResult, fields


del WindowResult._tz  # The default, which would hide the slot.


def on_time_results(
    keys: Iterable[Any], values: Iterable[Any], start_ms: int, end_ms: int, tz: tzinfo | None
) -> list[WindowResult[Any, Any]]:
    """In half the time that calling the class takes."""
    results, new = [], object.__new__
    for key, value in zip(keys, values):
        result: WindowResult[Any, Any] = new(WindowResult)
        result.key = key
        result.value = value
        result.start_ms = start_ms
        result.end_ms = end_ms
        result.timing = "on_time"
        result.retracted = False
        result._tz = tz
        results.append(result)
    return results


@dataclass(frozen=True)
class ErrorInfo:
    """An exception as plain data, because many exceptions do not unpickle."""

    type: str
    message: str
    traceback: str


def describe_error(error: BaseException) -> ErrorInfo:
    return ErrorInfo(type(error).__name__, message_of(error), "".join(traceback.format_exception(error)))


@dataclass(frozen=True)
class Failure:
    """A dead letter: the record that `step` failed on.

    Where a source could not decode its input, `record` is the bytes of the line without its line break, the text of
    the CSV row, or the bytes of the message. With `records=True` a KafkaRecord or PulsarRecord holds those bytes. A
    sink that writes JSON or CSV gives a record that JSON cannot hold as its `repr`.
    """

    step: str
    record: Any
    error: ErrorInfo


for _stored in (Row, Change, WindowResult, ErrorInfo, Failure):
    _stored.__module__ = "flowlet"
