"""Parses Avro schemas, with those that they refer to."""

from collections.abc import Callable, Mapping
from typing import Any

import orjson
from fastavro import _read_py, schemaless_reader
from fastavro.repository import AbstractSchemaRepository, SchemaRepositoryError
from fastavro.schema import load_schema

from flowlet import FlowError

Schema = str | Mapping[str, Any] | list[Any]

# No Avro type can have this name.
_ROOT = "$root"


class _Texts(AbstractSchemaRepository):
    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def load(self, name: str) -> Any:
        if name not in self._texts:
            raise SchemaRepositoryError(name)
        return orjson.loads(self._texts[name])


def as_text(schema: Schema) -> str:
    """A primitive type may be given by its bare name."""
    return schema if isinstance(schema, str) and not schema.isalpha() else orjson.dumps(schema).decode()


def parse(text: str, referenced: Mapping[str, str]) -> Any:
    parsed: Any = load_schema(_ROOT, repo=_Texts({**referenced, _ROOT: text}))
    return "bytes" if parsed == {"type": "bytes"} else parsed


def parse_option(schema: Schema, what: str, referenced: Mapping[str, str] | None = None) -> Any:
    try:
        return parse(as_text(schema), referenced or {})
    except Exception as error:  # fastavro raises whatever a malformed schema happens to cause.
        raise FlowError(f"{what} is not a valid Avro schema: {type(error).__name__}: {error}") from error


def reader_for(schema: Any) -> Callable[..., Any]:
    """The compiled reader would end the process on a deeply nested message. The one in Python raises."""
    return _read_py.schemaless_reader if refers_to_itself(schema) else schemaless_reader


def refers_to_itself(schema: Any, enclosing: tuple[str, ...] = ()) -> bool:
    if isinstance(schema, list):
        return any(refers_to_itself(each, enclosing) for each in schema)
    if not isinstance(schema, dict):
        return schema in enclosing
    if "fields" in schema:
        return refers_to_itself([field["type"] for field in schema["fields"]], (*enclosing, schema["name"]))
    return refers_to_itself([schema.get(part) for part in ("type", "items", "values")], enclosing)
