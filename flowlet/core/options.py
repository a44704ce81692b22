"""Checks of the arguments that users pass."""

import inspect
import os
import re
from collections.abc import Collection
from pathlib import Path

from .errors import FlowError, brief

# One slash is enough, since `Path` makes one of two. Some schemes are chained, as `jdbc:sqlite:/x` is.
_URL = re.compile(r"\s*([a-z][a-z0-9+.:-]+):(?:/|$)", re.IGNORECASE)


def require_count(value: object, what: str, most: int | None = None, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise FlowError(f"{what} must be a whole number of at least {least}, not {brief(value)}")
    if most is not None and value > most:
        raise FlowError(f"{what} can be at most {most}, not {value}")
    return value


def require_choice(value: object, what: str, choices: Collection[object], *, kind: type = str) -> None:
    if not isinstance(value, kind) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise FlowError(f"{what} must be {'one of ' if len(choices) > 1 else ''}{listed}, not {brief(value)}")


def local_path(path: object, what: str) -> Path:
    """With `~` expanded. The error leaves out all of a URL but its scheme, since the rest may hold a password."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise FlowError(f"{what} must be a path, not {brief(path)}")
    if url := _URL.match(text):
        raise FlowError(
            f"{what} is a URL ({url[1]}://...), but must be a path on this machine, such as that of a mounted volume. "
            f"If a folder is really called '{url[1]}:', give its absolute path"
        )
    return Path(text).expanduser()


def is_async(fn: object) -> bool:
    candidates = (fn, type(fn).__call__)
    return any(inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in candidates)


def require_sync(fn: object, what: str) -> None:
    if not callable(fn):
        raise FlowError(f"{what} needs a function, not {brief(fn)}")
    if is_async(fn):
        raise FlowError(f"{what} cannot await an `async def` function: use a plain `def`, or map_async")
