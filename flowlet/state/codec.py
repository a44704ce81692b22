"""How state and in-flight records become bytes. They must come back as the same types, hence pickle."""

import pickle
from collections.abc import Iterator
from io import BytesIO
from typing import Any

from flowlet.core.errors import StateError, StepError, type_name

from .classes import PROTOCOL, ChangedClassError, Reducers
from .unpickling import loads

_DEEPEST_SEARCH = 12


class UnloadableError(StateError):
    """The bytes are sound, but the program no longer has their classes."""


class _Pickler(pickle.Pickler):
    dispatch_table = Reducers()


def dumps(value: object) -> bytes:
    buffer = BytesIO()
    _Pickler(buffer, PROTOCOL).dump(value)
    return buffer.getvalue()


def encode(value: object, step: str, what: str) -> bytes:
    try:
        return dumps(value)
    except Exception as error:
        path = [type_name(part) for part in _path_to_unpicklable(value)]
        holder = next((name for name in path[:-1] if "." in name), None)
        inside = f" (inside a {holder})" if holder else ""
        raise StepError(
            step,
            f"its {what} cannot be checkpointed, because a value of type {path[-1]}{inside} does not pickle "
            f"({error}). Use plain data, or classes defined at the top of a module",
        ) from error


def decode(data: bytes, step: str) -> Any:
    try:
        return loads(data)
    except ChangedClassError as error:
        raise UnloadableError(
            f"what is stored for step {step!r} cannot be loaded: {error}. Change the class back, convert old values "
            f"with migrate=, or give the state up with drop_state=[{step!r}]"
        ) from error
    except Exception as error:
        raise UnloadableError(
            f"what is stored for step {step!r} cannot be loaded: {type(error).__name__}: {error}. "
            f"Bring back the class under its old name, or give the state up with drop_state=[{step!r}]"
        ) from error


def _path_to_unpicklable(value: object) -> Iterator[object]:
    for _ in range(_DEEPEST_SEARCH):
        yield value
        for part in _parts(value):
            if not _pickles(part):
                value = part
                break
        else:
            return


def _parts(value: object) -> list[object]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if not _pickles(type(value)):
        return []
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return [*slots, *getattr(value, "__dict__", {}).values()]


def _pickles(value: object) -> bool:
    try:
        dumps(value)
    except Exception:
        return False
    return True
