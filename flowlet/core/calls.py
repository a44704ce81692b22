"""A call and its outcome as bytes, so that whatever carries them never meets a value that it cannot pickle."""

import asyncio
import pickle
import sys
import traceback
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace, TracebackType
from typing import Any

from .errors import FlowletError, brief, message_of, type_name

Pieces = list[bytes]
# Module, file, function and line.
_Frame = tuple[str, str, str, int]
_OWN_FRAME = compile("sys._getframe()", "", "eval")


def encode_call(method: str, arguments: Sequence[Any]) -> Pieces:
    return _dump((method, arguments), f"the arguments of {method}()")


async def answer(target: object, call: bytes | bytearray) -> Pieces:
    """Makes the call, and encodes what it returns or raises."""
    try:
        method, arguments = _load(call, "the arguments of a call")
        work = getattr(target, method)(*arguments)
    except Exception as error:
        return _failure(error)
    return await outcome_of(method, work)


async def outcome_of(method: str, work: Awaitable[object]) -> Pieces:
    try:
        return _dump((await work, []), f"the result of {method}()")
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return _failure(FlowletError(f"{method}() was cancelled inside the other process"))
    except (Exception, BaseExceptionGroup) as error:
        return _failure(error)


def result_of(method: str, outcome: bytes | bytearray) -> Any:
    """Returns or raises what `answer` has encoded."""
    result, chain = _load(outcome, f"the result of {method}()")
    if not chain:
        return result
    raise _rebuild(chain)


def encode_error(error: BaseException) -> bytes:
    return b"".join(_failure(error))


def decode_error(data: bytes) -> BaseException:
    return _rebuild(_load(data, "an error")[1])


def _rebuild(chain: "list[_Raised]") -> BaseException:
    errors = [each.rebuild() for each in chain]
    for error, cause in pairwise(errors):
        object.__setattr__(error, "__cause__", cause)  # It may be a frozen dataclass.
    return errors[0]


def _dump(value: object, what: str) -> Pieces:
    pieces: Pieces = []
    try:
        # A pickler hands large `bytes` to its file as they are, with no copy.
        pickle.dump(value, SimpleNamespace(write=lambda piece: pieces.append(bytes(piece))), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise FlowletError(f"{what} cannot be pickled: {message_of(error)}") from error
    return pieces


def _load(data: bytes | bytearray, what: str) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise FlowletError(f"{what} cannot be unpickled: {message_of(error)}") from error


def _failure(error: BaseException) -> Pieces:
    """Pickle drops an error's cause and its traceback, so they go beside it."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and not any(cause is each for each in chain):
        chain.append(cause)
    return _dump((None, [_Raised.of(each) for each in chain]), "an error")


@dataclass
class _Raised:
    kind: str
    message: str
    frames: list[_Frame]
    pickles: list[bytes]

    @classmethod
    def of(cls, error: BaseException) -> "_Raised":
        frames = [
            (str(frame.f_globals.get("__name__", "")), frame.f_code.co_filename, frame.f_code.co_name, line or 0)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        pickles = []
        for form in (error, _Outline(error)):
            with suppress(Exception):
                pickles.append(pickle.dumps(form))
        return cls(type_name(error), message_of(error), frames, pickles)

    def rebuild(self) -> BaseException:
        copies: list[BaseException] = []
        for data in self.pickles:
            with suppress(Exception):
                copies.append(pickle.loads(data))
        copies.append(FlowletError(f"{self.kind}: {self.message} (this error cannot be pickled and unpickled)"))
        # Unpickling calls the class with its message, which many take for something else.
        error = next((copy for copy in copies if message_of(copy) == self.message), copies[0])
        return error.with_traceback(_traceback(self.frames))


def _traceback(frames: list[_Frame]) -> TracebackType | None:
    """A real one, of empty frames, so that the log can still tell the user's code from the engine's."""
    rest = None
    for module, file, function, line in reversed(frames):
        code = _OWN_FRAME.replace(co_filename=file, co_name=function, co_firstlineno=max(line, 1))
        rest = TracebackType(rest, eval(code, {"__name__": module, "sys": sys}), -1, line)
    return rest


@dataclass
class _Outline:
    """Unpickles as an error of the same class and message, with a repr for each attribute that is not plain."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        plain = (str, int, float, type(None))
        fields = {name: each if type(each) in plain else brief(each) for name, each in vars(self.error).items()}
        fields.pop("__notes__", None)
        return _blank, (type(self.error), message_of(self.error)), fields


def _blank(kind: type[BaseException], message: str) -> BaseException:
    return kind.__new__(kind, message)
