"""Has fastavro read and write the bytes, by a schema with the same layout and nothing that it could object to."""

from collections.abc import Callable
from io import BytesIO
from typing import Any

from fastavro import _read_py, parse_schema, schemaless_reader, schemaless_writer

from .avro_schemas import Type

# fastavro rounds a decimal to its schema's precision, which not every writer keeps to.
_ANY_PRECISION = 2**31 - 1


def is_boxed(union: Type) -> bool:
    """In raw form its values are `{index as text: value}`, which tells any two branches apart and takes no bytes."""
    kinds = [branch.kind for branch in union.parts if branch.kind != "null"]
    return len(kinds) > 1 or "union" in kinds


def logical_definition(schema: Type) -> dict[str, Any]:
    """What fastavro's readers of logical types are given."""
    unrounded = {"precision": _ANY_PRECISION} if schema.definition["logicalType"] == "decimal" else {}
    return {**schema.definition, **unrounded}


class Wire:
    """In `raw` form there are no logical types, and unions are boxed. Otherwise only records have none."""

    def __init__(self, schema: Type, *, raw: bool) -> None:
        self._raw = raw
        self._names: dict[object, str] = {}
        self._after_parsing: dict[str, dict[str, Any]] = {}
        """By name, what fastavro's parser would refuse."""
        # fastavro would parse anything but a record again for each message.
        self._wrapped = schema.kind != "record"
        named: dict[str, Any] = {}
        layout = self._layout(schema)
        self._parsed = parse_schema(self._box("root", "0", layout) if self._wrapped else layout, named)
        for name, properties in self._after_parsing.items():
            named[name].update(properties)
        # The compiled reader would end the process on a deeply nested message. The one in Python raises.
        self._read: Any = _read_py.schemaless_reader if schema.is_recursive() else schemaless_reader

    def read(self, stream: BytesIO) -> Any:
        value = self._read(stream, self._parsed, None)
        return value["0"] if self._wrapped else value

    def write(self, stream: BytesIO, value: Any) -> None:
        schemaless_writer(stream, self._parsed, {"0": value} if self._wrapped else value)

    def chooser(self, union: Type, index: int) -> Callable[[Any], Any]:
        """Turns a raw value into one that is written as that branch."""
        branch, key = union.parts[index], str(index)
        if is_boxed(union):
            box = self._names[union, index]
            return lambda value: (box, {key: value})
        name = self._names.get(branch, branch.kind)
        return lambda value: (name, value)

    def _layout(self, schema: Type) -> Any:
        if schema in self._names:
            return self._names[schema]
        if schema.kind == "union":
            branches = list(map(self._layout, schema.parts))
            if self._raw and is_boxed(schema):
                return [self._box((schema, index), str(index), each) for index, each in enumerate(branches)]
            return branches
        layout: dict[str, Any] = {"type": schema.kind}
        logical = logical_definition(schema) if schema.logical and not self._raw else {}
        match schema.kind:
            case "record":
                layout["name"] = self._name(schema)
                layout["fields"] = [{"name": each["name"], "type": self._layout(part)} for each, part in schema.fields]
                return layout
            case "enum":
                self._after_parsing[self._name(schema)] = {**logical, "symbols": schema.definition["symbols"]}
                return {**layout, "name": self._names[schema], "symbols": []}
            case "fixed":
                self._after_parsing[self._name(schema)] = logical
                return {**layout, "name": self._names[schema], "size": schema.definition["size"]}
            case "array" | "map":
                layout["items" if schema.kind == "array" else "values"] = self._layout(schema.parts[0])
            case _ if not logical:
                return schema.kind
        return logical | layout

    def _box(self, owner: object, field: str, layout: Any) -> dict[str, Any]:
        return {"type": "record", "name": self._name(owner), "fields": [{"name": field, "type": layout}]}

    def _name(self, owner: object) -> str:
        return self._names.setdefault(owner, f"wire.T{len(self._names)}")
