"""The columns that a record class asks for, and how their cells are read."""

from collections.abc import Collection, Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

import msgspec

from flowlet import FlowError

from ..arguments import alternatives, field_names, no_such_field
from ..decoding import loads
from ..stand_ins import inputs_of, is_validated
from ..typed import Converter
from .csv_cells import cell_of
from .csv_types import Parser

_KNOWN: tuple[Any, ...] = (str, int, float, Decimal, bool, date, datetime, time, UUID)
_PARSERS: dict[Any, Parser] = {kind: kind for kind in _KNOWN} | {Any: str, bytes: str.encode}


class Fields:
    """Names are those of the input, so a renamed field goes by its other name."""

    def __init__(self, cls: Any, types: Mapping[str, Parser], columns: Sequence[str] | None) -> None:
        self.converter = Converter(cls, "CsvSource's type")
        inputs = _inputs_of_pydantic(cls) if is_validated(cls) else inputs_of(cls)
        self.optional = {key for key, _, required in inputs.values() if not required}
        self.nullable = {key for key, hint, _ in inputs.values() if _takes_none(hint)}
        self.types = {key: _parser(hint) for key, hint, _ in inputs.values()}
        # They are read as Decimals, since a float would round a long int.
        self._numbers = [key for key, hint, _ in inputs.values() if _is_int_or_float(hint)]
        for name, (key, _, _) in inputs.items():
            if _has_own_parser(cls, name):
                self.types[key] = str
        # Such a class keeps the other columns, or refuses them.
        self.sees_others = getattr(cls, "model_config", {}).get("extra") in ("allow", "forbid") or (
            issubclass(cls, msgspec.Struct) and cls.__struct_config__.forbid_unknown_fields
        )
        for name, kind in types.items():
            key = inputs[name][0] if name in inputs and name not in self.types else name
            if key not in self.types and not self.sees_others and columns is None:
                raise no_such_field(name, cls.__name__, tuple(self.types))
            self.types[key] = kind
        if columns is not None:
            if missing := [name for name in self.types if name not in columns and name not in self.optional]:
                raise FlowError(f"{cls.__name__} needs {missing}, which columns leaves out")
            self.types = {name: kind for name, kind in self.types.items() if name in columns}

    def record(self, cells: dict[str, Any]) -> Any:
        """An empty cell is None where the field takes that, and otherwise gives way to a default."""
        for name in self._numbers:
            if type(number := cells.get(name)) is Decimal:
                cells[name] = int(number) if number.as_tuple().exponent == 0 else float(number)
        for name in self.nullable:
            if cells.get(name) == "":
                cells[name] = None
        for name in self.optional:
            if name not in self.nullable and cells.get(name, "") is None:
                del cells[name]
        return self.converter.convert(cells)


def _inputs_of_pydantic(cls: Any) -> dict[str, tuple[str, Any, bool]]:
    inputs = {}
    for name, field in _pydantic_fields(cls).items():
        aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
        key = next((alias for alias in aliases if isinstance(alias, str)), name)
        if field.init is not False:
            inputs[name] = key, field.annotation, field.is_required()
    return inputs


def _pydantic_fields(cls: Any) -> Any:
    return getattr(cls, "__pydantic_fields__", None) or cls.model_fields


def _has_own_parser(cls: Any, name: str) -> bool:
    """A validator of pydantic's that runs before the type's own expects the text."""
    if not is_validated(cls):
        return False
    marks = {type(each).__name__ for each in _pydantic_fields(cls)[name].metadata}
    validators = [each.info for each in cls.__pydantic_decorators__.field_validators.values()]
    decorated = any(each.mode != "after" and name in each.fields for each in validators)
    return decorated or not marks.isdisjoint(("BeforeValidator", "PlainValidator", "WrapValidator"))


def _takes_none(hint: Any) -> bool:
    if get_origin(hint) is Literal:
        return None in get_args(hint)
    return type(None) in alternatives(hint, with_none=True)


def _kinds(hint: Any) -> list[Any]:
    return [kind for kind in alternatives(hint) if kind is not msgspec.UnsetType]


def _is_int_or_float(hint: Any) -> bool:
    return _kinds(hint) in ([int, float], [float, int])


def _parser(hint: Any) -> Parser:
    kinds = _kinds(hint)
    if len(kinds) != 1:
        return Decimal if _is_int_or_float(hint) else str
    kind: Any = get_origin(kinds[0]) or kinds[0]
    if kind in _PARSERS:
        return _PARSERS[kind]
    if kind is Literal or (isinstance(kind, type) and issubclass(kind, Enum)):
        choices = {cell_of(each): each for each in get_args(kinds[0]) or kinds[0]}
        return lambda text: choices.get(text, text)
    holds_several = isinstance(kind, type) and issubclass(kind, Collection)
    return loads if holds_several or field_names(kind) is not None else str.strip
