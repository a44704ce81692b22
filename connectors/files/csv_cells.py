"""How a record becomes the cells of a row."""

import dataclasses
import re
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import orjson

from flowlet import ConnectorError

from ..payloads import as_json

# Spreadsheets skip white space before the sign, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]([0-9]+([.,][0-9]+)*|[.,][0-9]+)([eE][-+]?[0-9]+)?")


def as_text(cell: str) -> str:
    """With an apostrophe before it if a spreadsheet would run it."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def fields_of(record: Any) -> Mapping[Any, Any]:
    if isinstance(record, dict | Mapping):
        return record
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return dict(zip(record._fields, record))
    if dataclasses.is_dataclass(record):
        names = (field.name for field in dataclasses.fields(record))
        return {name: getattr(record, name) for name in names if not name.startswith("_")}
    raise ConnectorError(f"a CSV row is made of a dict, a dataclass or a named tuple, not a {type(record).__name__}")


def cell_of(value: object) -> str:
    if type(value) is str:
        return value
    if type(value) is int or type(value) is float:
        return repr(value)
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Enum):
        return cell_of(value.value)
    if isinstance(value, str | int | float | Decimal | UUID):
        return str(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return str(as_json(value))
    return orjson.dumps(value, as_json, orjson.OPT_NON_STR_KEYS).decode()
