"""How records and their parts become bytes, which is the same in every sink."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import orjson

import flowlet
from flowlet import ConnectorError

from .arguments import require_function

Pick = str | int | Callable[[Any], Any]


def as_json(value: object) -> object:
    """For `orjson.dumps`, which calls it with what it does not know."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, set | frozenset):
        return list(value)
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, bytes):  # Dead letters hold undecodable input as bytes.
        return value.decode(errors="backslashreplace")
    raise TypeError


def reader_of(pick: Pick | None, what: str) -> Callable[[Any], Any] | None:
    if isinstance(pick, str | int):
        return flowlet.field(pick)
    if pick is not None:
        require_function(pick, what)
    return pick


def to_bytes(value: object, what: str) -> bytes | None:
    if value is None or isinstance(value, bytes | bytearray | memoryview):
        return None if value is None else bytes(value)
    if isinstance(value, str):
        return value.encode()
    raise ConnectorError(f"{what} must be bytes, text or None, not {type(value).__name__}")


def key_bytes(key: object) -> bytes | None:
    if isinstance(key, bytes | bytearray | memoryview | str):
        return to_bytes(key, "a key")
    return str(key).encode() if isinstance(key, UUID) else orjson.dumps(key, as_json, orjson.OPT_SORT_KEYS)
