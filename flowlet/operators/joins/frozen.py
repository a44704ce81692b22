"""A waiting record is kept in a form that the collector need not visit, and every result gets a copy of its own."""

from copy import deepcopy
from typing import Any

from flowlet.core.errors import type_name
from flowlet.state import codec

_KEPT_AS_THEY_ARE = frozenset({type(None), bool, int, float, str})


def freeze(record: Any) -> Any:
    if type(record) in _KEPT_AS_THEY_ARE:
        return record
    if type(record) is dict and _KEPT_AS_THEY_ARE.issuperset(map(type, record.values())):
        return record.copy()  # In a fifth of a pickle's time.
    try:
        return codec.dumps(record)
    except Exception:  # Such as an instance of a local class, which a job without checkpoints can do with.
        return (_deep_copy(record),)


def thaw(frozen: Any, step: str) -> Any:
    if type(frozen) is dict:
        return frozen.copy()
    if type(frozen) is bytes:
        return codec.decode(frozen, step)
    return deepcopy(frozen[0]) if type(frozen) is tuple else frozen


def _deep_copy(record: Any) -> Any:
    try:
        return deepcopy(record)
    except Exception as error:
        raise TypeError(
            f"a join keeps a copy of each record, and this {type_name(record)} cannot be copied ({error}): "
            "map it to plain data first"
        ) from error
