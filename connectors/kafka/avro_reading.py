"""Reads a writer's values into a reader's schema, and marks the branches that look alike.

fastavro's own resolution takes a union's first branch that would do, even if a later one is the same type.
"""

from collections.abc import Callable
from functools import partial
from io import BytesIO
from typing import Any, NoReturn

from fastavro.read import LOGICAL_READERS, SchemaResolutionError

from .avro_branches import marker_for
from .avro_defaults import default_of, has_default
from .avro_schemas import Type, aliases_of
from .avro_wire import Wire, is_boxed, logical_definition

Convert = Callable[[Any], Any]

_PROMOTIONS: dict[tuple[str, str], Convert | None] = {
    ("int", "long"): None,
    ("int", "float"): float,
    ("int", "double"): float,
    ("long", "float"): float,
    ("long", "double"): float,
    ("float", "double"): None,
    ("string", "bytes"): str.encode,
    ("bytes", "string"): bytes.decode,
}


def reader_for(writer: Type, reader: Type | None) -> Callable[[BytesIO], Any]:
    read: Callable[[BytesIO], Any]
    if writer.kind == "bytes":  # Confluent's serializers leave out the length.
        read = BytesIO.read
    elif reader is not None or any(map(_needs_converter, (writer, *writer.reachable()))):
        read = Wire(writer, raw=True).read
    else:
        return Wire(writer, raw=False).read
    return _chained(read, _Resolver().converter(writer, reader or writer)) or read


def _needs_converter(schema: Type) -> bool:
    if schema.kind == "union":
        return any(marker_for(branch, schema) for branch in schema.parts)
    return schema.kind == "record" and schema.logical in LOGICAL_READERS  # The wire's records have other names.


class _Resolver:
    """Its converters take raw values, and None stands for one that changes nothing.

    Types that do not match fail only the messages that have a value of them.
    """

    def __init__(self) -> None:
        self._records: dict[tuple[Type, Type], Convert] = {}

    def converter(self, writer: Type, reader: Type) -> Convert | None:
        if writer.kind == "union":
            return self._from_union(writer, reader)
        if reader.kind == "union":
            branch = max(reader.parts, key=partial(_fit, writer), default=None)
            if branch is not None and any(_fit(writer, branch)):
                return _chained(self.converter(writer, branch), marker_for(branch, reader))
        if not any(_fit(writer, reader)):
            return partial(_fail, f"the writer's {writer} does not match the reader's {reader}")
        convert = self._of_one_kind(writer, reader) if writer.kind == reader.kind else None
        if (logical := LOGICAL_READERS.get(writer.logical or "")) is None:
            return convert or _PROMOTIONS.get((writer.kind, reader.kind))
        definitions = logical_definition(writer), dict(reader.definition)
        return _chained(convert, lambda value: logical(value, *definitions))

    def _from_union(self, writer: Type, reader: Type) -> Convert | None:
        converters = {
            str(index): _chained(self.converter(branch, branch), marker_for(branch, reader))
            if reader is writer
            else self.converter(branch, reader)
            for index, branch in enumerate(writer.parts)
        }

        def unbox(box: dict[str, Any]) -> Any:
            index, value = box.popitem()
            return value if (convert := converters[index]) is None else convert(value)

        if is_boxed(writer):
            return unbox
        if not any(converters.values()):
            return None
        by_null = {branch.kind == "null": convert for branch, convert in zip(writer.parts, converters.values())}
        return lambda value: value if (convert := by_null[value is None]) is None else convert(value)

    def _of_one_kind(self, writer: Type, reader: Type) -> Convert | None:
        if writer.kind == "record":
            return self._records.get((writer, reader)) or self._record(writer, reader)
        if writer.kind == "enum":
            return _enum(writer, reader)
        if not writer.parts or (convert := self.converter(writer.parts[0], reader.parts[0])) is None:
            return None
        if writer.kind == "array":
            return lambda items: list(map(convert, items))
        return lambda items: dict(zip(items, map(convert, items.values())))

    def _record(self, writer: Type, reader: Type) -> Convert:
        kept: list[tuple[str, str, Convert | None]] = []
        filled: list[tuple[str, Callable[[], Any]]] = []

        def convert(record: dict[str, Any]) -> dict[str, Any]:
            result = {new: record[old] if each is None else each(record[old]) for old, new, each in kept}
            for name, default in filled:
                result[name] = default()
            return result

        self._records[writer, reader] = convert  # Before its fields, which may lead back to it.
        written = [field["name"] for field, _ in writer.fields]
        wanted = {field["name"]: (field, part) for field, part in reader.fields}
        aliases = {old: new for new in wanted if new not in written for old in aliases_of(wanted[new][0])}
        for old, part in zip(written, writer.parts):
            if (new := old if old in wanted else aliases.get(old)) is not None and new in wanted:
                kept.append((old, new, self.converter(part, wanted.pop(new)[1])))
        for name, (field, part) in wanted.items():
            lacking = partial(_fail, f"the writer has no field {reader.name}.{name}, and it has no valid default")
            filled.append((name, partial(default_of, field, part) if has_default(field, part) else lacking))
        return convert


def _fit(writer: Type, reader: Type) -> tuple[int, bool]:
    """The better fit is the greater. With neither part, the reader cannot take the writer's values."""
    if writer.kind != reader.kind:
        return 0, (writer.kind, reader.kind) in _PROMOTIONS
    if writer.kind == "fixed" and writer.definition["size"] != reader.definition["size"]:
        return 0, False
    return reader.closeness(writer.name), False


def _enum(writer: Type, reader: Type) -> Convert | None:
    known, default = reader.definition["symbols"], reader.definition.get("default")
    if not (unknown := set(writer.definition["symbols"]).difference(known)):
        return None
    if default in known:
        return lambda symbol: default if symbol in unknown else symbol
    return lambda symbol: _fail(f"the reader's {reader} has no symbol {symbol!r}") if symbol in unknown else symbol


def _chained(first: Convert | None, second: Convert | None) -> Convert | None:
    if first is None or second is None:
        return first or second
    return lambda value: second(first(value))


def _fail(problem: str, value: object = None) -> NoReturn:
    raise SchemaResolutionError(problem)
