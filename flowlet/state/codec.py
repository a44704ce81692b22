"""How state and in-flight records become bytes. They must come back as the same types, hence pickle."""

import pickle
import sys
from collections import deque
from collections.abc import Iterator
from io import BytesIO
from itertools import chain, count
from operator import getitem
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from flowlet.core.errors import StateError, StepError, type_name

from .classes import PROTOCOL, ChangedClassError, Reducers, StructColumns
from .unpickling import loads

_DEEPEST_SEARCH = 12
_LEVELS_BETWEEN_LANDINGS = 16


class UnloadableError(StateError):
    """The bytes are sound, but the program no longer has their classes."""


class _MayBeShared(Exception):
    pass


class _Pickler(pickle.Pickler):
    dispatch_table = Reducers()


class _InnermostFirst:
    """Pickles as its value. pickle does not descend into what it has seen, so it never recurses far.

    It is stored as `operator.getitem(parts, -1)`: a list of some of its parts, innermost first, that ends with itself.
    """

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        # Each part of a level, with its ancestor on the last landing. Only one with much below it is pickled early:
        # a shallow part may be one that its owner's `__getstate__` leaves out.
        level, seen, early = [(self._value, self._value)], {id(self._value)}, [self._value]
        for depth in count(1):
            parts = {id(part): (part, top) for each, top in level for part in _parts(each) if _may_hold_data(part)}
            level = [pair for identity, pair in parts.items() if identity not in seen]
            seen.update(parts)
            if not level:
                break
            if depth % _LEVELS_BETWEEN_LANDINGS == 0:
                early += [top for _, top in level]
                level = [(part, part) for part, _ in level]
        return getitem, (early[::-1], -1)


def dumps(value: object) -> bytes:
    buffer = BytesIO()
    try:
        # A batch and a journal's chunk are tuples of lists.
        if type(value) is tuple and list in map(type, value[:2]) and (data := _in_columns(value)):
            return data
        _Pickler(buffer, PROTOCOL).dump(value)
    except RecursionError:  # One deep record would otherwise fail this checkpoint, and that of every later start.
        buffer = BytesIO()
        _Pickler(buffer, PROTOCOL).dump(_InnermostFirst(value))
    return buffer.getvalue()


def _in_columns(parts: tuple[Any, ...]) -> bytes | None:
    """None if there are no Structs for it, or if one may be held in two places, which columns would make two."""
    lists = {id(part): part for part in parts[:2] if StructColumns.suit(part)}.values()
    if not lists or len(set(map(id, chain(*lists)))) < sum(map(len, lists)):
        return None
    columns = {id(part): StructColumns(part) for part in lists}
    pickler = pickle.Pickler(buffer := BytesIO(), PROTOCOL)
    pickler.dispatch_table = Reducers(_Pickler.dispatch_table | {type(part[0]): _refuse_shared for part in lists})
    try:
        pickler.dump(tuple([columns.get(id(part), part) for part in parts]))
    except _MayBeShared:
        return None
    return buffer.getvalue()


def _refuse_shared(value: object) -> NoReturn:
    raise _MayBeShared


def encode(value: object, step: str, what: str) -> bytes:
    try:
        return dumps(value)
    except RecursionError as error:
        raise StepError(
            step,
            f"its {what} cannot be checkpointed, because a value is nested too deeply: pickling it passes Python's "
            f"limit of {sys.getrecursionlimit()} levels of recursion. Keep a long chain of objects as a list",
        ) from error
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
    except Exception as error:
        raise unloadable(error, step) from error


def unloadable(error: Exception, step: str) -> UnloadableError:
    if isinstance(error, ChangedClassError):
        problem = f"{error}. Change the class back, convert old values with migrate="
    else:
        problem = f"{type(error).__name__}: {error}. Bring back the class under its old name"
    return UnloadableError(
        f"what is stored for step {step!r} cannot be loaded: {problem}, or give the state up with drop_state=[{step!r}]"
    )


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
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(value)
    if not _pickles(type(value)):
        return []
    names = getattr(type(value), "__struct_fields__", None) or getattr(value, "__slots__", ())
    slots = [getattr(value, name, None) for name in names]
    return [*slots, *getattr(value, "__dict__", {}).values()]


def _may_hold_data(value: object) -> bool:
    return not isinstance(value, str | int | float | bytes | type | FunctionType | ModuleType | None)


def _pickles(value: object) -> bool:
    try:
        dumps(value)
    except Exception:
        return False
    return True
