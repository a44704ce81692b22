"""Finds output that shares a mutable object with the state. It is too dear for anything but tests."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from itertools import islice
from typing import Any

from flowlet.core.errors import type_name
from flowlet.core.records import field_names
from flowlet.operators.guard import Misuse

from .handles import UNCHANGING, Handle

_COLLECTIONS = (list, set, deque, bytearray)
_MOST_PARTS = 200


def require_copies(outputs: Iterable[Any], states: Iterable[Any], record: Any) -> None:
    """A state's own collections count too, but not the items in them: those are records, as a rule."""
    of_record = {id(part) for part in _walk(record)}
    guarded = set()
    for state in states:
        for whole in state if isinstance(state, tuple) else (state,):
            if _mutable(whole):
                guarded.add(id(whole))
            if not isinstance(whole, _COLLECTIONS):
                guarded |= {id(part) for part in _parts(whole) if isinstance(part, _COLLECTIONS)} - of_record
    for output in outputs:
        for part in _walk(output):
            if isinstance(part, Handle):
                raise Misuse(f"it emitted {part!r} itself. Emit what that holds: get(), list(...) or dict(...) of it")
            if id(part) in guarded:
                raise Misuse(
                    f"it emitted a {type_name(part)} that is also its state, so a change to either would change "
                    "both. Emit a copy, such as list(state), dict(state) or copy.deepcopy(state)"
                )


def _mutable(value: Any) -> bool:
    if isinstance(value, (*_COLLECTIONS, dict)):
        return True
    if is_dataclass(value):
        return not value.__dataclass_params__.frozen  # type: ignore[union-attr]
    if hasattr(type(value), "__struct_config__"):
        return not value.__struct_config__.frozen
    # A class that defines its own hash promises not to change.
    hashing: object = type(value).__hash__
    return not isinstance(value, Enum) and hasattr(value, "__dict__") and hashing in (None, object.__hash__)


def _parts(value: Any) -> Iterable[Any]:
    if type(value) in UNCHANGING or isinstance(value, Handle | type | Enum):
        return ()
    if isinstance(value, Mapping):
        return islice(value.values(), _MOST_PARTS)
    if isinstance(value, list | tuple | deque):
        return islice(value, _MOST_PARTS)
    fields = {name: getattr(value, name, None) for name in field_names(value.__class__) or ()}
    return (fields if is_dataclass(value) else {**fields, **getattr(value, "__dict__", {})}).values()


def _walk(value: Any) -> Iterator[Any]:
    """The value and its nearest parts."""
    found = [value]
    for part in islice(found, _MOST_PARTS):
        if len(found) < _MOST_PARTS:
            found += _parts(part)
    return iter(found)
