"""The methods of the object that `process` is given."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from flowlet.core.errors import FlowError, brief
from flowlet.core.options import is_async
from flowlet.operators.guard import Misuse

Method = Callable[[Any, Any], Any]
SecondMethod = Literal["on_other", "on_broadcast"]

_PARAMETERS = {"on_record": "record, ctx", "on_other": "record, ctx", "on_broadcast": "record, state"}


@dataclass(frozen=True)
class Function:
    # By the port of their input.
    on_input: tuple[Method, ...]
    on_timer: Method | None
    broadcast: bool
    keyed: bool
    timed: bool

    @classmethod
    def of(cls, fn: object, second: SecondMethod | None, *, keyed: bool, timed: bool) -> "Function":
        if isinstance(fn, type):
            raise FlowError(f"process needs an object, not a class: pass {fn.__name__}()")
        on_input = tuple(_method(fn, name, _PARAMETERS[name]) for name in ("on_record", second) if name)
        on_timer = _method(fn, "on_timer", "timer, ctx") if hasattr(fn, "on_timer") else None
        return cls(on_input, on_timer, second == "on_broadcast", keyed, timed)

    @property
    def is_async(self) -> bool:
        return any(is_async(method) for method in (*self.on_input, self.on_timer) if method is not None)


def refuse_coroutine(returned: object) -> None:
    """A lambda or a decorator can hide an `async def`, whose records would vanish unawaited."""
    if inspect.iscoroutine(returned):
        returned.close()
        raise Misuse("a plain method returned a coroutine, which nothing awaits: make the method itself an `async def`")


def _method(fn: object, name: str, parameters: str) -> Method:
    method: Method | None = getattr(fn, name, None)
    if method is None or not callable(method) or not _takes_two(method):
        raise FlowError(f"process needs an object with the method {name}({parameters}), which {brief(fn)} lacks")
    if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        raise FlowError(f"{name} must not yield: call ctx.emit(value)")
    return method


def _takes_two(method: Method) -> bool:
    try:
        inspect.signature(method).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # Compiled code need not have a signature.
        pass
    return True
