"""Reads a PostgreSQL table's definition, and says what each column takes and how that travels."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from flowlet import ConnectorError

from . import values
from .table import Column, Table

Query = Callable[..., Awaitable[Sequence[Any]]]

_TABLE = """
SELECT c.oid, n.nspname, c.relname, has_any_column_privilege(c.oid, 'INSERT') AS allowed,
    EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgtype & 7 = 7 AND tgenabled <> 'D') AS triggered
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = to_regclass($1) AND c.relkind IN ('r', 'p', 'v', 'f')
"""
_COLUMNS = """
SELECT attname, atttypid, atttypmod, format_type(atttypid, atttypmod) AS shown, attnotnull,
    atthasdef OR attidentity <> '' AS has_default, attgenerated <> '' OR attidentity = 'a' AS generated,
    coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation), true) AS deterministic
FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
_UNIQUE = """
SELECT array(SELECT attname::text FROM pg_attribute WHERE attrelid = $1 AND attnum = ANY (indkey[0:indnkeyatts - 1]))
FROM pg_index
WHERE indrelid = $1 AND indisunique AND indisvalid AND indimmediate AND indpred IS NULL AND indexprs IS NULL
"""
_TYPE = """
SELECT CASE WHEN typnamespace = 'pg_catalog'::regnamespace THEN typname END AS builtin,
    typbasetype, typtypmod, typnotnull, typdefault IS NOT NULL AS has_default,
    CASE WHEN typcategory = 'A' AND typdelim = ',' THEN typelem END AS element,
    CASE WHEN typtype = 'e' THEN array(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = $1 ORDER BY enumsortorder)
    END AS labels,
    format_type($1, -1) AS "cast", format_type($1, $2) AS rounding
FROM pg_type WHERE oid = $1
"""

# A type's modifier includes the four bytes of a value's header.
_HEADER = 4
# How each is converted, and as what it travels. Any other type travels as text, which the server parses.
_BUILTIN: dict[str, tuple[values.Convert, str]] = {
    "int2": (values.integer(16), "int8"),
    "int4": (values.integer(32), "int8"),
    "int8": (values.integer(64), "int8"),
    "float4": (values.float4, "float8"),
    "float8": (values.float8, "float8"),
    "bool": (values.boolean, "bool"),
    "bytea": (values.binary, "bytea"),
    "timestamptz": (values.instant, "timestamptz"),
    "timestamp": (values.local_datetime, "timestamp"),
    "date": (values.day, "date"),
    "time": (values.time_of_day, "time"),
    "interval": (values.duration, "text"),
    "name": (values.text_of_bytes(63), "text"),
    "char": (values.text_of_bytes(1), "text"),
    "uuid": (values.uuid, "text"),
    "json": (values.json, "text"),
    "jsonb": (values.jsonb, "text"),
}
_EXACT = {"int2", "int4", "int8", "bool", "bytea", "date", "uuid", "text", "varchar"}
_EXACT_UNLESS_ROUNDED = {"timestamptz", "timestamp", "time"}


class Transport(NamedTuple):
    wire: str
    cast: str
    """The type without its modifier, since a cast would cut short what an assignment refuses."""
    rounding: str
    """The type with its modifier, which makes a key equal to the one that was stored."""


class _Type(NamedTuple):
    convert: values.Convert
    transport: Transport
    exact: bool
    not_null: bool = False
    has_default: bool = False


async def read_table(query: Query, quoted_name: str) -> tuple[Table, dict[str, Transport]] | None:
    found = await query(_TABLE, quoted_name)
    if not found:
        return None
    [table] = found
    if not table["allowed"]:
        raise ConnectorError(f"PostgreSQL does not allow this user to insert into {quoted_name}: GRANT it")
    columns, transports = {}, {}
    for each in await query(_COLUMNS, table["oid"]):
        name, kind = each["attname"], await _read_type(query, each["atttypid"], each["atttypmod"])
        transports[name] = kind.transport
        columns[name] = Column(
            name,
            each["shown"],
            kind.convert,
            # A trigger before the insert may fill in what is missing.
            nullable=table["triggered"] or not (each["attnotnull"] or kind.not_null),
            has_default=each["has_default"] or kind.has_default,
            generated=each["generated"],
            exact=kind.exact and each["deterministic"],
        )
    unique = [frozenset(names) for (names,) in await query(_UNIQUE, table["oid"])]
    return Table(table["nspname"], table["relname"], columns, unique), transports


async def _read_type(query: Query, oid: int, modifier: int) -> _Type:
    [kind] = await query(_TYPE, oid, modifier)
    if kind["typbasetype"]:
        base = await _read_type(query, kind["typbasetype"], kind["typtypmod"])
        return base._replace(not_null=base.not_null or kind["typnotnull"], has_default=kind["has_default"])
    name, size = kind["builtin"], modifier - _HEADER
    convert, wire = _BUILTIN.get(name, (values.text, "text"))
    if kind["element"]:
        convert = _array_of((await _read_type(query, kind["element"], modifier)).convert)
    elif kind["labels"] is not None:
        convert = values.one_of(kind["labels"])
    elif name in ("varchar", "bpchar") and size >= 0:
        convert = values.text_up_to(size)
    elif name == "numeric":
        # The scale is a signed number of eleven bits.
        convert = values.numeric(size >> 16, ((size & 0x7FF) ^ 1024) - 1024) if size >= 0 else values.numeric(None, 0)
    exact = name in _EXACT or kind["labels"] is not None or (name in _EXACT_UNLESS_ROUNDED and modifier < 0)
    return _Type(convert, Transport(wire, kind["cast"], kind["rounding"]), exact)


def _array_of(convert: values.Convert) -> values.Convert:
    """It travels as text, because `unnest` would flatten an array of arrays."""
    nests = convert not in (values.json, values.jsonb)

    def element(value: Any) -> str:
        if value is None:
            return "NULL"
        if nests and isinstance(value, list | tuple):
            return literal(value)
        converted = convert(value)
        text = "\\x" + converted.hex() if isinstance(converted, bytes) else str(converted)
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'

    def literal(value: Any) -> str:
        if not isinstance(value, list | tuple):
            raise TypeError("a list")
        return "{" + ",".join(map(element, value)) + "}"

    return literal
