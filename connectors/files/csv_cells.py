"""How a value becomes a cell."""

import re
from datetime import date, time
from decimal import Decimal
from enum import Enum
from uuid import UUID

from ..payloads import built_in, bytes_as_text, dumps, iso_text

# Spreadsheets skip white space before the sign, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]([0-9]+([.,][0-9]+)*|[.,][0-9]+)([eE][-+]?[0-9]+)?")


def as_text(cell: str) -> str:
    """With an apostrophe before it if a spreadsheet would run it."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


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
        return iso_text(value) or ""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes_as_text(value)
    if (plain := built_in(value)) is not value:
        return cell_of(plain)
    return dumps(value).decode()
