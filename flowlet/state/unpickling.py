"""Loads a pickle, and notices a changed class also in the models and Structs that release 0.1 stored.

It left those to their libraries, so their pickles do not say which fields the class had. So a Struct's reordered
fields of one type go unnoticed, and a model keeps a lost field as a stray attribute. A model that `model_construct`
left without a required field looks like a changed class, and needs a default or `migrate`.
"""

import pickle
from functools import lru_cache
from io import BytesIO
from typing import Any, ClassVar

from . import models
from .classes import Names, blank_model, changed, is_model, is_struct, struct

_NAMES_A_CLASS = pickle.STACK_GLOBAL[0]
_STANDARD: dict[int, Any] = pickle._Unpickler.dispatch


def loads(data: bytes) -> Any:
    if _NAMES_A_CLASS not in data:
        return pickle.loads(data)
    try:
        return _Unpickler(BytesIO(data)).load()
    except _WithoutNames:
        pass
    return _CheckingUnpickler(data).load()


class _WithoutNames(Exception):
    pass


class _Unpickler(pickle.Unpickler):
    _has_names = False

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is blank_model or found is struct:
            self._has_names = True
        elif not self._has_names and isinstance(found, type) and _was_left_to_its_library(found):
            raise _WithoutNames
        return found


@lru_cache(maxsize=1024)
def _was_left_to_its_library(cls: type) -> bool:
    return is_model(cls) or is_struct(cls)


class _CheckingUnpickler(pickle._Unpickler):
    """The slow one in Python, because the one in C has no hook for the making of an object."""

    memo: dict[int, Any]

    def __init__(self, data: bytes) -> None:
        super().__init__(BytesIO(data))
        # By the id of each model that waits for its state.
        self._places_in_memo: dict[int, int] = {}

    @property
    def _stack(self) -> Any:
        return vars(self)["stack"]

    def _new_object(self) -> None:
        _STANDARD[pickle.NEWOBJ[0]](self)
        if _was_left_to_its_library(self._stack[-1].__class__):
            self._places_in_memo[id(self._stack[-1])] = len(self.memo)

    def _build(self) -> None:
        value, state = self._stack[-2:]
        place = self._places_in_memo.pop(id(value), None)
        if place is None or not isinstance(state, dict):
            _STANDARD[pickle.BUILD[0]](self)
            return
        if type(checked := blank_model(type(value), _stored_fields(type(value), state))) is not type(value):
            value = self.memo[place] = checked
        models.set_state(value, state)
        self._stack[-2:] = [value]

    def _call(self) -> None:
        function, arguments = self._stack[-2:]
        if isinstance(function, type) and is_struct(function):
            self._stack[-2:] = [_struct_by_position(function, arguments)]
        elif getattr(function, "__name__", None) == "rebuild" and function.__module__.startswith("msgspec."):
            cls, fields = arguments  # Of a Struct with `kw_only`.
            self._stack[-2:] = [struct(cls, tuple(fields), tuple(fields.values()))]
        else:
            _STANDARD[pickle.REDUCE[0]](self)

    dispatch: ClassVar[dict[int, Any]] = _STANDARD | {
        pickle.NEWOBJ[0]: _new_object,
        pickle.BUILD[0]: _build,
        pickle.REDUCE[0]: _call,
    }


def _stored_fields(cls: Any, state: models.State) -> Names:
    """An object may also have attributes that were never fields, such as what a cached property has kept."""
    fields, attributes = models.fields_of(cls) or {}, state.get("__dict__", state)
    unset = [each.name for each in getattr(cls, "__attrs_attrs__", ()) if not each.init and each.name not in state]
    kept = [name for name in fields if name in attributes or name in unset]
    # A class without slots keeps any attribute, as after `model_copy(update=)`. Only a missing field shows a change.
    if len(kept) == len(fields) and (models.is_pydantic(cls) or not hasattr(cls, "__setstate__")):
        return tuple(kept)
    return (*kept, *(name for name in attributes if name not in fields and name[:1] != "_" and not hasattr(cls, name)))


def _struct_by_position(cls: Any, values: tuple[Any, ...]) -> Any:
    names = cls.__struct_fields__
    if len(values) > len(names) or _are_misplaced(values, _types_of(cls)):
        kinds = ", ".join(type(value).__name__ for value in values)
        return changed(f"{cls.__qualname__} was stored as ({kinds}), and now has the fields {names}", values=values)
    return struct(cls, names[: len(values)], values)


def _are_misplaced(values: tuple[Any, ...], types: list[Any]) -> bool:
    """A Struct checks no types, so a value that does not suit its field only counts if it suits a vacant one."""
    strays = [index for index, (value, kind) in enumerate(zip(values, types)) if not _suits(value, kind)]
    vacant = [*(types[index] for index in strays), *types[len(values) :]]
    return bool(strays) and all(any(_suits(values[index], kind) for kind in vacant) for index in strays)


@lru_cache(maxsize=1024)
def _types_of(cls: Any) -> list[Any]:
    from msgspec.structs import fields

    try:
        return [field.type for field in fields(cls)]
    except NameError:  # An annotation that is only for type checkers.
        return []


def _suits(value: Any, kind: Any) -> bool:
    from msgspec import convert

    try:
        convert(value, kind)
    except Exception:
        return False
    return True
