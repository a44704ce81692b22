"""Checks of the arguments that users pass."""

import inspect
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import TypeGuard

from .errors import FlowError, brief
from .extras import require_extra

# One slash is enough, since `Path` makes one of two. Some schemes are chained, as `jdbc:sqlite:/x` is.
_URL = re.compile(r"\s*([a-z][a-z0-9+.:-]+):(?:/|$)", re.IGNORECASE)
_REMOTE_SCHEMES = ("s3", "gs", "az", "file")


class Url(str):
    """A prefix in an object store. It holds no credentials, so it may be shown."""

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}")


Place = Path | Url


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


def is_url(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and _URL.match(value) is not None


def require_url(text: str, what: str) -> Url:
    """No error quotes it, since it may hold a password."""
    scheme, _, rest = text.strip().partition("://")
    scheme, (host, _, path) = scheme.lower(), rest.rstrip("/").partition("/")
    problem = None
    if scheme not in _REMOTE_SCHEMES:
        problem = "it must begin with s3://, gs://, az:// or file://"
    elif "?" in rest or "#" in rest or "@" in host or ":" in host:
        problem = "it may have no login, port, `?` or `#`. Credentials and endpoints come from the environment"
    elif scheme == "file" and (host or not path):
        problem = "a folder is given with its absolute path, as in file:///mnt/jobs/orders"
    elif scheme != "file" and not host:
        problem = f"it names no bucket, as {scheme}://bucket/jobs/orders does"
    elif not rest.isprintable() or (path and not {"", ".", ".."}.isdisjoint(path.split("/"))):
        problem = "its path has a control character, or a part that is empty, `.` or `..`"
    if problem:
        raise FlowError(f"{what} is no URL that flowlet can use: {problem}")
    require_extra("remote", f"a URL for {what}", "obstore")
    return Url(f"{scheme}://{rest.rstrip('/')}")


def is_async(fn: object) -> bool:
    candidates = (fn, type(fn).__call__)
    return any(inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in candidates)


def require_sync(fn: object, what: str) -> None:
    if not callable(fn):
        raise FlowError(f"{what} needs a function, not {brief(fn)}")
    if is_async(fn):
        raise FlowError(f"{what} cannot await an `async def` function: use a plain `def`, or map_async")
