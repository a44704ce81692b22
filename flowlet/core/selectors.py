"""A function of a record, or the name, index or path of a field standing in for one."""

import json
from collections import namedtuple
from collections.abc import Callable, Mapping, Sized
from functools import lru_cache
from inspect import getattr_static
from itertools import islice
from keyword import iskeyword
from types import FunctionType, MemberDescriptorType, NoneType
from typing import Any, cast, final

from .errors import FlowError, brief, type_name
from .options import require_sync
from .records import field_names

Field = str | int
Path = tuple[Field, ...]

# Stands for any function in a step's stored definition: code may change between runs.
ANY_FUNCTION = "<function>"

_INDEXED = (tuple, list, dict)
# What a class has for a field whose reading runs no code: a slot, a named tuple's item, a simple default, or nothing.
_PLAIN_ATTRIBUTES = (MemberDescriptorType, type(vars(namedtuple("_", "a"))["a"]), int, float, str, NoneType)
_READS_ATTRIBUTE, _READS_ITEM = (lambda record: record.a).__code__, (lambda record: record["a"]).__code__
_MOST_FIELDS_SHOWN = 30


@final
class FieldPath:
    """What `field` returns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.read = _reader(path)

    def __call__(self, record: Any, /) -> Any:
        return self.read(record)

    def __reduce__(self) -> tuple[Any, ...]:
        return field, self.path

    def __repr__(self) -> str:
        return _spelled(self.path)


def field(*path: Field) -> FieldPath:
    """Reads a nested field: `field("user", "id")` gives `record["user"]["id"]`, or `record.user.id`.

    Each part is a name or an index, and a dot is part of a name. It serves wherever a field or a function does.

    A name reads a mapping's item or any other object's attribute, and an index reads `record[index]`. One stream may
    mix these kinds of record.
    """
    if not path or not all(map(_is_field, path)):
        raise FlowError(f'field needs names or indexes, as in field("user", "id"), not {brief(path)}')
    return FieldPath(path)


class Selector:
    def __init__(self, choice: Field | Callable[[Any], Any], what: str) -> None:
        # Empty for a function.
        self.path: Path = ()
        self.get: Callable[[Any], Any]
        if _is_field(choice):
            choice = field(cast(Field, choice))
        if isinstance(choice, FieldPath):
            self.path, self.get = choice.path, choice.read
        else:
            require_sync(choice, what)
            self.get = cast(Callable[[Any], Any], choice)
        self._plain_read = _plain_read(choice)

    @property
    def definition(self) -> Field | list[Field]:
        """As JSON has it."""
        return list(self.path) if len(self.path) > 1 else self.path[0] if self.path else ANY_FUNCTION

    def whole_column(self, records: list[Any]) -> list[Any] | None:
        """The field of every record, or None if they have to be read one by one.

        Only for built-in containers and declared fields: a property is user code, which must not run again after a
        neighbour fails.
        """
        path, by_attribute = self._plain_read or (self.path, None)
        if not path or not records:
            return None
        for part in path:
            kind: Any = type(records[0])
            if by_attribute is False and kind not in _INDEXED:  # A subclass may run code for the lambda's read.
                return None
            try:
                if not by_attribute and issubclass(kind, _INDEXED if isinstance(part, int) else dict):
                    records = [record[part] for record in records]
                elif by_attribute is not False and isinstance(part, str) and (read := _declared_field(kind, part)):
                    records = read(records)
                else:
                    return None
            except Exception:
                return None
        return records


def _plain_read(fn: Any) -> tuple[Path, bool] | None:
    """The field of a lambda that only reads one, and whether as an attribute. Calling it costs more than the read."""
    if type(fn) is not FunctionType or (code := fn.__code__).co_name != "<lambda>":
        return None
    if code.co_argcount != 1 or len(code.co_varnames) != 1:
        return None
    if code.co_code == _READS_ATTRIBUTE.co_code:
        return code.co_names[:1], True
    if code.co_code == _READS_ITEM.co_code and _is_field(part := code.co_consts[_READS_ITEM.co_consts.index("a")]):
        return (part,), False
    return None


@lru_cache(1024)
def _declared_field(kind: type, name: str) -> Callable[[list[Any]], list[Any]] | None:
    """Reads it of many records. Not for a name such as `items`, which a dict among them would seem to have."""
    is_plain = isinstance(getattr_static(kind, name, None), _PLAIN_ATTRIBUTES) and not issubclass(kind, Mapping)
    if not is_plain or name not in (field_names(kind) or ()) or hasattr(dict, name):
        return None
    if not (name.isascii() and name.isidentifier()) or iskeyword(name):
        return None
    # Code that has the name in it takes half the time of `attrgetter`.
    return cast("Callable[[list[Any]], list[Any]]", eval(f"lambda records: [record.{name} for record in records]"))


def _is_field(choice: object) -> bool:
    return isinstance(choice, str | int) and not isinstance(choice, bool)


def _reader(path: Path, depth: int = 0) -> Callable[[Any], Any]:
    read_first = _part_reader(path, depth)
    if depth + 1 == len(path):
        return read_first
    read_rest = _reader(path, depth + 1)
    first, second, *more = path[depth:]

    def read(holder: Any) -> Any:
        if not more and type(holder) is dict and type(inner := holder.get(first)) is dict and second in inner:
            return inner[second]  # The usual case, without two more calls.
        return read_rest(read_first(holder))

    return read


def _part_reader(path: Path, depth: int) -> Callable[[Any], Any]:
    part: Any = path[depth]
    is_index = isinstance(part, int)
    # A stream mostly has one kind of record, and asking `Mapping` costs ten times the read.
    last_with_attributes = None

    def read(holder: Any) -> Any:
        nonlocal last_with_attributes
        try:
            if type(holder) is dict or is_index:
                return holder[part]
            if type(holder) is not last_with_attributes:
                if isinstance(holder, Mapping):
                    return holder[part]
                last_with_attributes = type(holder)
            return getattr(holder, part)
        except (LookupError, AttributeError) as error:
            _explain(error, holder, path, depth)
            raise

    return read


class _MissingKey(str):
    """A KeyError's message is the repr of its key. This one says more, and is still equal to the name."""

    explanation: str

    def __repr__(self) -> str:
        return self.explanation


def _explain(error: Exception, holder: Any, path: Path, depth: int) -> None:
    """Changes only the error's message, and leaves alone one that comes from within a property."""
    part = path[depth]
    if isinstance(error, AttributeError):
        missing = error.name == part and not hasattr(type(holder), str(part))
    elif isinstance(error, KeyError):
        missing = isinstance(holder, Mapping) and error.args == (part,)
    else:
        missing = isinstance(part, int) and isinstance(holder, Sized)
    if not missing:
        return
    where = f"the record's {_spelled(path[:depth])}" if depth else "the record"
    message = f"{part!r} is not a field of {where}, which {_contents(holder)}"
    if isinstance(part, str) and "." in part:
        nested = [int(name) if name.isdecimal() else name for name in part.split(".")]
        fix = _spelled((*path[:depth], *nested, *path[depth + 1 :]))
        message += f". A dot is part of a name: for a nested field, use flowlet.{fix}"
    if isinstance(error, KeyError):
        error.args = (key := _MissingKey(part),)
        key.explanation = message
    else:
        error.args = (message,)


def _contents(holder: Any) -> str:
    if holder is None:
        return "is None"
    if isinstance(holder, Mapping):
        names = list(islice(holder, _MOST_FIELDS_SHOWN + 1))
    elif isinstance(holder, list | tuple) and not hasattr(holder, "_fields"):
        return f"is a {type_name(holder)} of length {len(holder)}"
    else:
        names = [name for name in (*_declared(type(holder)), *getattr(holder, "__dict__", ())) if name[:1] != "_"]
        if not names:
            return f"is of type {type_name(holder)}"
    more = ", ..." if len(names) > _MOST_FIELDS_SHOWN else ""
    return f"has the fields {', '.join(map(brief, names[:_MOST_FIELDS_SHOWN]))}{more}" if names else "is empty"


def _declared(cls: Any) -> list[str]:
    slots = [vars(base).get("__slots__", ()) for base in reversed(cls.__mro__)]
    return [*getattr(cls, "_fields", ()), *(name for names in slots if not isinstance(names, str) for name in names)]


def _spelled(path: Path) -> str:
    return f"field({json.dumps(path, ensure_ascii=False)[1:-1]})"
