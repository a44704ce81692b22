"""Dicts, text and bytes that know their branch of an Avro union, and otherwise are what they seem."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from fastavro.read import LOGICAL_READERS

from ..payloads import fields_of
from .avro_schemas import Type

_READ_AS = {"record": dict, "map": dict, "enum": str, "string": str, "fixed": bytes, "bytes": bytes}


class _InBranch:
    __slots__ = ()
    _branch: str
    _base: type

    def __reduce__(self) -> tuple[Any, ...]:
        return in_branch, (self._branch, self._base(self))


class _DictInBranch(_InBranch, dict[Any, Any]):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return in_branch, (self._branch, {}), None, None, iter(self.items())  # Its items may lead back to it.

    def copy(self) -> "_DictInBranch":
        return type(self)(self)

    def __or__(self, other: Any) -> Any:
        merged = super().__or__(other)
        return merged if merged is NotImplemented else type(self)(merged)


@cache
def _marked_class(name: str, base: type) -> type:
    """With the name on the class, a value is no larger, and `dataclasses.asdict` can make one of its kind."""
    bases = (_DictInBranch,) if base is dict else (_InBranch, base)
    return type(base.__name__, bases, {"__slots__": (), "_branch": name, "_base": base})


def marker_for(branch: Type, union: Type) -> Callable[[Any], Any] | None:
    """None unless the union has another branch with values of the same Python type."""
    base = _read_as(branch)
    if base is None or list(map(_read_as, union.parts)).count(base) < 2:
        return None
    marked = _marked_class(branch.name, base)
    return lambda value: marked(value) if type(value) is base else value  # The writer may have a logical type.


def _read_as(schema: Type) -> type | None:
    return None if schema.logical in LOGICAL_READERS else _READ_AS.get(schema.kind)


def branch_of(value: object) -> str | None:
    """The full name of the union's branch that a value was read from, or None if its type alone tells the branch."""
    return value._branch if isinstance(value, _InBranch) else None


def in_branch(name: str, value: Any) -> Any:
    """An equal dict, text or bytes that `AvroEncoder` writes as the union's branch of that name.

    A branch's name is its type's full name, or else "map", "string" and so on. With `reader_schema` it is the reader's.
    `AvroDecoder` gives such values where two branches are both dicts, both text or both bytes. Numbers and logical
    types remember no branch, so a copy may write a small long as the union's int, and a float as its double.

    The value is of a subclass. State, checkpoints, `copy()` and `|` keep its branch. `dict(...)`, `str(...)` and
    `bytes(...)` give the plain value, which a library that takes no subclasses needs, as msgspec's encoder and
    `orjson.loads` do for text and bytes. Values that differ only in their branch are equal, so they are one key, and a
    table sees no change between them.
    """
    if isinstance(value, str):
        return _marked_class(name, str)(str.__str__(value))
    if isinstance(value, bytes | bytearray):
        return _marked_class(name, bytes)(value)
    fields: Mapping[Any, Any] | None = fields_of(value)
    if fields is None:
        raise TypeError(f"in_branch takes a record, text or bytes. For {type(value).__name__}, write (name, value)")
    return _marked_class(name, dict)(fields)


# Stored state names it, so this path is fixed for good.
in_branch.__module__ = f"{__package__}.avro"
