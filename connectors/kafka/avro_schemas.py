"""Parses Avro schemas, with those that they refer to, as leniently as the registry does.

fastavro's parser refuses much that a registry holds, and finds a referenced type only by its reference's name.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from flowlet import FlowError

from ..decoding import loads

Schema = str | Mapping[str, Any] | list[Any]

_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
_NAMED = ("record", "error", "enum", "fixed")
_PART = {"array": "items", "map": "values"}
_DURATION_BYTES = 12


@dataclass(eq=False, repr=False)
class Type:
    """A named type is one object wherever it is used, so types can form circles."""

    kind: str
    name: str
    """The full name, or else the kind. That is also what a union calls its branch."""
    definition: Mapping[str, Any] = field(default_factory=dict)
    parts: list["Type"] = field(default_factory=list)
    """The types of the fields, of the branches, or of the items."""
    logical: str | None = None
    """As fastavro calls it, such as `int-date`. None if it is invalid, as the specification asks."""

    def __repr__(self) -> str:
        return f"[{', '.join(map(repr, self.parts))}]" if self.kind == "union" else self.logical or self.name

    @property
    def fields(self) -> list[tuple[Mapping[str, Any], "Type"]]:
        return list(zip(self.definition.get("fields", ()), self.parts))

    def reachable(self) -> set["Type"]:
        """Its parts, theirs, and so on."""
        found: set[Type] = set()
        waiting = [self]
        while waiting:
            new = set(waiting.pop().parts) - found
            found |= new
            waiting += new
        return found

    def is_recursive(self) -> bool:
        """Whether its values can be of any depth."""
        return any(each in each.reachable() for each in self.reachable() if each.kind == "record")

    def closeness(self, name: str) -> int:
        """How well it answers to a name: best in full, then by an alias, then in another namespace. Or 0."""
        short, aliases = _short(name), aliases_of(self.definition) if self.kind in _NAMED else []
        matches = [short in aliases, short == _short(self.name), name in aliases, name == self.name]
        return max((rank for rank, match in enumerate(matches, 1) if match), default=0)


def aliases_of(definition: Mapping[str, Any]) -> list[str]:
    aliases = definition.get("aliases")
    return aliases if isinstance(aliases, list) else []


def as_text(schema: Schema) -> str:
    """A primitive type may be given by its bare name. A registry may go by the exact text, so that must not change."""
    return schema if isinstance(schema, str) and not schema.isalpha() else orjson.dumps(schema).decode()


def parse(text: str, referenced: Sequence[str] = ()) -> Type:
    root = loads(text)
    # What has been through fastavro's `parse_schema` brings along the types that it uses.
    brought = root.get("__named_schemas", {}).values() if isinstance(root, dict) else ()
    return _Parser([root, *map(loads, referenced), *brought]).type_of(root, "")


def parse_option(schema: Schema, what: str, referenced: Sequence[str] = ()) -> Type:
    try:
        return parse(as_text(schema), referenced)
    except Exception as error:  # A malformed schema can cause any.
        raise FlowError(f"{what} is not a valid Avro schema: {type(error).__name__}: {error}") from error


class _Parser:
    def __init__(self, schemas: list[Any]) -> None:
        """Of two schemas that define a name, the earlier counts."""
        self._definitions: dict[str, Any] = {}
        self._named: dict[str, Type] = {}
        for schema in schemas:
            own: dict[str, Any] = {}
            for name, definition in _definitions_in(schema, ""):
                if own.setdefault(name, definition) != definition:
                    raise ValueError(f"{name} is defined in two ways")
            self._definitions = own | self._definitions

    def type_of(self, schema: Any, namespace: str) -> Type:
        if isinstance(schema, list):
            return Type("union", "union", parts=[self.type_of(each, namespace) for each in schema])
        definition = schema if isinstance(schema, dict) else {"type": schema}
        kind = definition["type"]
        if not isinstance(kind, str):
            raise ValueError(f"{kind!r} is not the name of a type")
        if kind in _PRIMITIVES or (kind in _PART and definition is schema):
            parts = [self.type_of(schema[_PART[kind]], namespace)] if kind in _PART else []
            return Type(kind, kind, definition, parts, _logical(definition))
        if kind in _NAMED and definition is schema:
            return self._by_name(_full_name(schema, namespace))
        # A name that its namespace lacks may be that of a type without one.
        name = _qualified(kind, namespace)
        return self._by_name(kind if name not in self._definitions and kind in self._definitions else name)

    def _by_name(self, name: str) -> Type:
        if name not in self._named:
            if (definition := self._definitions.get(name)) is None:
                raise ValueError(f"the type {name} is neither defined nor referenced")
            kind = "record" if definition["type"] == "error" else definition["type"]
            _check(name, kind, definition)
            self._named[name] = named = Type(kind, name, {**definition, "name": name}, logical=_logical(definition))
            if kind == "record":
                named.parts += (self.type_of(each["type"], _namespace(name)) for each in definition.get("fields", ()))
        return self._named[name]


def _definitions_in(schema: Any, namespace: str) -> Iterator[tuple[str, Any]]:
    parts = schema if isinstance(schema, list) else []
    if isinstance(schema, dict):
        if schema["type"] in _NAMED:
            yield (name := _full_name(schema, namespace)), schema
            parts, namespace = [each["type"] for each in schema.get("fields", ())], _namespace(name)
        else:
            parts = [schema[part] for kind, part in _PART.items() if schema["type"] == kind]
    for part in parts:
        yield from _definitions_in(part, namespace)


def _check(name: str, kind: str, definition: Mapping[str, Any]) -> None:
    if kind == "fixed":
        if type(definition["size"]) is not int or definition["size"] < 0:
            raise ValueError(f"the size of {name} must be a whole number")
        return
    names = definition["symbols"] if kind == "enum" else [each["name"] for each in definition.get("fields", ())]
    if not isinstance(names, list) or not all(isinstance(each, str) for each in names) or len(set(names)) < len(names):
        raise ValueError(f"the fields or symbols of {name} must be a list of different names")


def _full_name(definition: Mapping[str, Any], namespace: str) -> str:
    own = definition.get("namespace")
    return _qualified(definition["name"], namespace if own is None else own)


def _qualified(name: str, namespace: str) -> str:
    return (name if "." in name else f"{namespace}.{name}").removeprefix(".")


def _namespace(name: str) -> str:
    return name.rpartition(".")[0]


def _short(name: str) -> str:
    return name.rpartition(".")[2]


def _logical(definition: Mapping[str, Any]) -> str | None:
    kind, name = definition["type"], definition.get("logicalType")
    if name == "decimal":
        precision, scale = definition.get("precision"), definition.get("scale", 0)
        most = (8 * definition["size"] - 1) * math.log10(2) if kind == "fixed" else math.inf
        valid = type(precision) is type(scale) is int and 0 <= scale <= precision and 0 < precision <= most
    else:
        valid = isinstance(name, str) and (name != "duration" or definition.get("size") == _DURATION_BYTES)
    return f"{kind}-{name}" if valid else None
