"""Checks a value against its schema, and chooses the branch of each union.

fastavro's writer would cut 1.5 to 1, and its validator takes a union's first branch that would do, such as a date for
a datetime. So the writer gets raw values, with each choice made.
"""

import reprlib
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, time
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation
from enum import Enum
from functools import lru_cache, partial
from io import BytesIO
from numbers import Integral, Real
from typing import Any

from fastavro.write import LOGICAL_WRITERS

from ..arguments import field_names
from ..payloads import fields_of
from .avro_branches import branch_of
from .avro_defaults import default_of, has_default
from .avro_schemas import Type
from .avro_wire import Wire

Check = Callable[[Any], Any]
"""Gives the raw value, or raises Misfit."""

_MOST_CLASSES = 256
# fastavro's way to name a record's type within the record.
_TYPE_KEY = "-type"
# The branches that hold such a value unchanged, and so are tried first.
_PREFERRED: list[tuple[Any, set[str]]] = [
    (type(None), {"null"}),
    (Integral, {"int", "long"}),
    (str | Enum, {"string", "enum"}),
    (bytes | bytearray, {"bytes", "fixed"}),
    (datetime, {f"long-{zone}timestamp-{unit}" for zone in ("", "local-") for unit in ("millis", "micros")}),
    (time, {"long-time-micros"}),
    (Mapping, {"map"}),
]


class Misfit(ValueError):
    """It puts its message together only when that is read, since in a union most are not."""

    def __str__(self) -> str:
        place, value, problem = self.args
        return f"{place} is <{reprlib.repr(value)}>, which {problem}"


def writer_for(schema: Type) -> Callable[[BytesIO, Any], object]:
    wire = Wire(schema, raw=True)
    # Confluent's serializers leave out the length.
    write: Callable[[BytesIO, Any], object] = BytesIO.write if schema.kind == "bytes" else wire.write
    check = _Checks(wire).of(schema, "the value")
    return lambda stream, value: write(stream, check(value))


class _Checks:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._records: dict[Type, Check] = {}

    def of(self, schema: Type, place: str) -> Check:
        check: Check
        if schema.kind == "record":
            check = self._records.get(schema) or self._record(schema)
        elif schema.kind == "union":
            checks = [self.of(branch, place) for branch in schema.parts]
            choosers = [self._wire.chooser(schema, index) for index in range(len(checks))]
            check = _Union(schema, place, checks, choosers).check
        elif schema.parts:
            check = partial(_array if schema.kind == "array" else _map, place, self.of(schema.parts[0], place))
        else:
            check = _scalar(schema, place)
        is_decimal = schema.logical in ("bytes-decimal", "fixed-decimal")
        prepare = _decimal if is_decimal else LOGICAL_WRITERS.get(schema.logical or "")
        return check if prepare is None else partial(_logical, schema, place, prepare, check)

    def _record(self, schema: Type) -> Check:
        names = {field["name"] for field, _ in schema.fields}
        defaults = _defaults(schema)
        checks: list[tuple[str, Check]] = []

        def completed(value: Any) -> Mapping[str, Any]:
            if (fields := fields_of(_unless_member(value))) is None:
                raise Misfit(schema.name, value, "is not a record")
            for name in fields:
                if name not in names and (name, fields[name]) != (_TYPE_KEY, schema.name):
                    raise Misfit(schema.name, value, f"has a field that the schema lacks: {name!r}")
            if missing := names.difference(fields, defaults):
                raise Misfit(schema.name, value, f"lacks {min(missing)!r}, and that has no valid default")
            return {**defaults, **fields}

        def check(value: Any) -> dict[str, Any]:
            if not isinstance(value, dict) or value.keys() != names:
                value = completed(value)
            return {name: each(value[name]) for name, each in checks}

        self._records[schema] = check  # Before its fields, which may lead back to it.
        checks += ((field["name"], self.of(part, f"{schema.name}.{field['name']}")) for field, part in schema.fields)
        return check


class _Union:
    def __init__(self, schema: Type, place: str, checks: list[Check], choosers: list[Check]) -> None:
        self._schema, self._place, self._checks, self._choosers = schema, place, checks, choosers
        self._order = lru_cache(_MOST_CLASSES)(self._order_for)
        self._index = lru_cache(_MOST_CLASSES)(self._index_of)

    def check(self, value: Any) -> Any:
        kind: type = type(value)
        if kind is tuple:
            if (index := self._index_in(value)) is None:
                raise Misfit(self._place, value, f"is not a pair of a value and one of {self._schema}")
            return self._choosers[index](self._checks[index](value[1]))
        name = branch_of(value)
        if name is not None and (index := self._index(name)) is not None:
            try:
                return self._choosers[index](self._checks[index](value))
            except Misfit:
                if _has_its_fields(self._schema.parts[index], value):  # Otherwise it was made into something else.
                    raise
        fitting, misfits = {}, []
        for index in self._order(kind):
            try:
                chosen = self._choosers[index](self._checks[index](value))
            except Misfit as misfit:
                if self._schema.parts[index].kind != "null":
                    misfits.append(misfit.with_traceback(None))
                continue
            if name is None:
                return chosen
            fitting[self._schema.parts[index]] = chosen
        if fitting:
            first, *others = fitting
            if _outline(first) in map(_outline, others):  # Only the name could tell them apart.
                raise Misfit(self._place, value, f"is of the branch {name}, and could be several of {self._schema}")
            return fitting[first]
        if isinstance(value, tuple) and self._index_in(value) is not None:  # A named tuple that is no record.
            return self.check(tuple(value))
        if len(misfits) == 1:
            raise misfits[0]
        raise Misfit(self._place, value, f"fits none of {self._schema}: {'; '.join(map(str, misfits))}"[:1000])

    def _index_in(self, pair: tuple[Any, ...]) -> int | None:
        return self._index(pair[0]) if len(pair) == 2 and isinstance(pair[0], str) else None

    def _index_of(self, name: str) -> int | None:
        ranks = [branch.closeness(name) for branch in self._schema.parts]
        best = max(ranks, default=0)
        return ranks.index(best) if best and ranks.count(best) == 1 else None

    def _order_for(self, kind: type) -> list[int]:
        is_record = field_names(kind) is not None
        namesake = self._index_of(kind.__name__) if is_record or issubclass(kind, Enum) else None
        preferred = next((each for base, each in _PREFERRED if issubclass(dict if is_record else kind, base)), set())
        labels = [each.logical if each.logical in LOGICAL_WRITERS else each.kind for each in self._schema.parts]

        def rank(index: int) -> tuple[bool, ...]:
            return index != namesake, labels[index] not in preferred, labels[index] == "float" and "double" in labels

        return sorted(range(len(labels)), key=rank)


def _defaults(record: Type) -> dict[str, Any]:
    return {field["name"]: default_of(field, part) for field, part in record.fields if has_default(field, part)}


def _outline(schema: Type) -> tuple[str, set[str]]:
    return schema.kind, {field["name"] for field, _ in schema.fields}


def _has_its_fields(schema: Type, value: Any) -> bool:
    return isinstance(value, dict) and _outline(schema) == ("record", {*value, *_defaults(schema)})


def _unless_member(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value


def _array(place: str, check: Check, value: Any) -> list[Any]:
    if type(value) is not list:
        value = _unless_member(value)
        if isinstance(value, str) or not isinstance(value, Sequence | array):
            raise Misfit(place, value, "is not an array")
    return list(map(check, value))


def _map(place: str, check: Check, value: Any) -> dict[str, Any]:
    if (items := fields_of(_unless_member(value))) is None or not all(isinstance(key, str) for key in items):
        raise Misfit(place, value, "is not a map with text as its keys")
    return dict(zip(items, map(check, items.values())))


def _logical(schema: Type, place: str, prepare: Callable[..., Any], check: Check, value: Any) -> Any:
    """A user's `prepare` may expect an enum member or a dataclass as it is, or else its plain form."""
    try:
        return check(prepare(value, schema.definition))
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, struct.error) as error:
        plain = value.value if isinstance(value, Enum) else fields_of(value)
        if plain is not value and (plain is not None or isinstance(value, Enum)):
            return _logical(schema, place, prepare, check, plain)
        if isinstance(error, Misfit):
            raise
        raise Misfit(place, value, f"does not fit {schema}: {error}") from None


def _decimal(value: Any, definition: Mapping[str, Any]) -> Any:
    """Older releases of fastavro write a negative zero, or a number that is too large, as another number."""
    if not isinstance(value, Decimal):
        return value
    precision, scale = definition["precision"], definition.get("scale", 0)
    exact = Context(prec=precision, traps=[Inexact, InvalidOperation])
    try:
        unscaled = int(exact.scaleb(exact.quantize(value, Decimal(1).scaleb(-scale)), scale))
    except DecimalException:
        raise ValueError(f"it takes {precision - scale} digits before the point and {scale} after it") from None
    size = definition["size"] if definition["type"] == "fixed" else unscaled.bit_length() // 8 + 1
    return unscaled.to_bytes(size, signed=True)


def _scalar(schema: Type, place: str) -> Check:
    usual, others, fits = _scalar_rule(schema)
    problem = f"does not fit {schema}"

    def check(value: Any) -> Any:
        plain = value
        if type(plain) is not usual:
            plain = _unless_member(plain)
            if not isinstance(plain, others) or (type(plain) is bool and usual is not bool):
                raise Misfit(place, value, problem)
            try:
                plain = str.__str__(plain) if usual is str else None if plain is None else usual(plain)
            except OverflowError:
                raise Misfit(place, value, problem) from None
        if fits is None or fits(plain):
            return plain
        raise Misfit(place, value, problem)

    return check


def _scalar_rule(schema: Type) -> tuple[type, Any, Callable[[Any], bool] | None]:
    """The type of its raw values, the types that convert to that, and which of those values it can hold."""
    match schema.kind:
        case "int" | "long":
            limit = 2**31 if schema.kind == "int" else 2**63
            return int, Integral, range(-limit, limit).__contains__
        case "float" | "double":
            return float, Real, _fits_four_bytes if schema.kind == "float" else None
        case "string" | "enum":
            return str, str, frozenset(schema.definition["symbols"]).__contains__ if schema.kind == "enum" else None
        case "bytes":
            return bytes, bytes | bytearray, None
        case "fixed":
            return bytes, bytes | bytearray, lambda data: len(data) == schema.definition["size"]
    usual = bool if schema.kind == "boolean" else type(None)
    return usual, usual, None


def _fits_four_bytes(number: float) -> bool:
    try:
        struct.pack("<f", number)
    except OverflowError:
        return False
    return True
