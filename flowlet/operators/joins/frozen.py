"""A waiting record is kept in a form that the collector need not visit, and every result gets a copy of its own."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from flowlet.core.errors import type_name
from flowlet.core.records import struct_reader
from flowlet.core.results import WindowResult
from flowlet.state import codec
from flowlet.state.classes import struct

_KEPT_AS_THEY_ARE = frozenset({type(None), bool, int, float, str})
_are_flat = _KEPT_AS_THEY_ARE.issuperset


class Freezer:
    """A flat record is frozen as its values, in a fifth of a pickle's time.

    For a class those are `(maker, arguments)`, where the maker is a pickled function that all of the class share.
    """

    def __init__(self, step: str) -> None:
        self._step = step
        self._pickled: dict[type, bytes] = {WindowResult: codec.dumps(WindowResult)}
        self._makers: dict[bytes, Callable[..., Any]] = {}

    def freeze(self, record: Any) -> Any:
        kind: Any = type(record)
        if kind in _KEPT_AS_THEY_ARE:
            return record
        if kind is dict and _are_flat(map(type, record.values())):
            return record.copy()
        try:
            if kind is WindowResult and _are_flat(map(type, values := record.__reduce__()[1])):
                return self._pickled[kind], values
            if (read := struct_reader(kind)) and _are_flat(map(type, values := read(record))):
                if kind not in self._pickled:
                    self._pickled[kind] = codec.dumps(partial(struct, kind, kind.__struct_fields__))
                return self._pickled[kind], (values,)
            return codec.dumps(record)
        except Exception:  # Such as an instance of a local class, which a job without checkpoints can do with.
            return (_deep_copy(record),)

    def thaw(self, frozen: Any) -> Any:
        if type(frozen) is dict:
            return frozen.copy()
        if type(frozen) is bytes:
            return codec.decode(frozen, self._step)
        if type(frozen) is not tuple:
            return frozen
        if len(frozen) == 1:
            return deepcopy(frozen[0])
        pickled, arguments = frozen
        if (make := self._makers.get(pickled)) is None:
            make = self._makers[pickled] = codec.decode(pickled, self._step)
        try:
            return make(*arguments)
        except Exception as error:
            raise codec.unloadable(error, self._step) from error


def _deep_copy(record: Any) -> Any:
    try:
        return deepcopy(record)
    except Exception as error:
        raise TypeError(
            f"a join keeps a copy of each record, and this {type_name(record)} cannot be copied ({error}): "
            "map it to plain data first"
        ) from error
