"""A waiting record is kept as its pickle. Every result gets a copy of its own, and the collector has less to visit."""

from copy import deepcopy
from typing import Any

from flowlet.core.errors import type_name
from flowlet.state import codec

_KEPT_AS_THEY_ARE = frozenset({type(None), bool, int, float, str})


def freeze(record: Any) -> Any:
    if type(record) in _KEPT_AS_THEY_ARE:
        return record
    try:
        return codec.dumps(record)
    except Exception:  # Such as an instance of a local class, which a job without checkpoints can do with.
        return (_deep_copy(record),)


def thaw(frozen: Any, step: str) -> Any:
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
