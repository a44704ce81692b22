"""A field's default as a value. One that does not fit its type counts as none, since the registry accepts those."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from typing import Any

from .avro_branches import marker_for
from .avro_schemas import Type

_AS_IN_JSON = {"null": type(None), "boolean": bool, "int": int, "long": int, "string": str}


def has_default(field: Mapping[str, Any], schema: Type) -> bool:
    try:
        default_of(field, schema)
    except (KeyError, ValueError, RecursionError):
        return False
    return True


def default_of(field: Mapping[str, Any], schema: Type) -> Any:
    """A new object each time."""
    return _value(field["default"], schema)


def _value(given: Any, schema: Type) -> Any:
    match schema.kind, given:
        case "union", _:
            for branch in schema.parts:
                with suppress(KeyError, ValueError):
                    value, mark = _value(given, branch), marker_for(branch, schema)
                    return value if mark is None else mark(value)
        case "record", dict():
            return {
                field["name"]: _value(given[field["name"]], part) if field["name"] in given else default_of(field, part)
                for field, part in schema.fields
            }
        case "map", dict():
            return {key: _value(each, schema.parts[0]) for key, each in given.items()}
        case "array", list():
            return [_value(each, schema.parts[0]) for each in given]
        case "float" | "double", int() | float() | str():  # NaN can only be given as text.
            return float(given)
        case "bytes" | "fixed", str():
            return given.encode("latin-1")
        case "enum", str() if given in schema.definition["symbols"]:
            return given
        case "int", str() if schema.logical == "int-date":  # Such text is written as a date in a record too.
            date.fromisoformat(given)
            return given
        case kind, _ if isinstance(given, _AS_IN_JSON.get(kind, ())):
            return given
    raise ValueError(f"{given!r} is not a {schema}")
