"""Avro in the Confluent wire format: a zero byte, the schema's id in four bytes, and the value."""

import struct
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from io import BytesIO
from typing import Any, Literal

from flowlet import ConnectorError, FlowError

from ..arguments import needs_extra, require_text
from ..decoding import MOST_LEVELS, too_deep
from ..outages import Health
from ..payloads import Pick, reader_of
from .record import KafkaRecord
from .remote import RemoteDecoder, RemoteEncoder

with needs_extra("avro", "Avro"):
    import fastavro  # noqa: F401  Even if the modules below are loaded already.

    from .avro_branches import branch_of, in_branch
    from .avro_reading import reader_for
    from .avro_schemas import Schema, as_text, parse, parse_option
    from .avro_writing import writer_for
    from .schema_registry import Reference, SchemaRegistry, Session

__all__ = ["AvroDecoder", "AvroEncoder", "SchemaRegistry", "branch_of", "in_branch"]

_HEADER = struct.Struct(">bi")
# An id that is unknown now may be a replica's lag, or be imported later.
_UNKNOWN_FOR_SECONDS = 10.0
_SLOW_SECONDS = 5.0


class AvroDecoder(RemoteDecoder[Any]):
    """For `KafkaSource(decode=...)`. Reads each message by its writer's schema, into `reader_schema` if given.

    `registry` can be a plain URL. A schema is a dict, a list, JSON text or a primitive type's name. `reader_schema`
    cannot have references. The writer's logical types count, so a reader's default stays a number, text or bytes.

    A message follows the source's `on_error` if it is damaged, does not fit `reader_schema`, or names a schema that
    is not Avro or that the registry says it lacks. Such an id is asked for again after ten seconds. If the registry
    refuses the login, lacks a referenced schema, or is unreachable at the start, the job fails and skips nothing.

    Schemas are parsed as leniently as the registry does. A default that does not fit its type counts as none, and an
    invalid logical type as its underlying type. A union's default is of the first branch that it fits. A reference
    gives all types that its schema defines, and of two versions of one name the first counts.

    A recursive schema is read more slowly, and only to a depth of about 190, or about 130 through a union with several
    branches besides null. From fastavro 1.14 on, a duration is a timedelta with 30 days to the month, so a copy turns
    45 days into a month and 15 days. With older releases it is its twelve bytes.
    """

    def __init__(self, registry: str | SchemaRegistry, *, reader_schema: Schema | None = None) -> None:
        self._registry = registry if isinstance(registry, SchemaRegistry) else SchemaRegistry(registry)
        self._reader = None if reader_schema is None else parse_option(reader_schema, "AvroDecoder's reader_schema")
        self._readers: dict[bytes, Callable[[BytesIO], Any]] = {}
        self._unusable: dict[bytes, tuple[str, float]] = {}
        """By header, why its messages cannot be decoded, and until when that is believed."""

    def _describe(self) -> Mapping[str, object]:
        return {"format": "Avro", "registry": self._registry._describe()}

    async def _open(self) -> None:
        async with self._registry._session() as session:
            await session.check()

    def _missing(self, values: Iterable[bytes | None]) -> set[bytes]:
        headers = {value[:5] for value in values if value}.difference(self._readers)
        if headers:
            now = time.monotonic()
            self._unusable = {header: entry for header, entry in self._unusable.items() if entry[1] > now}
        return {header for header in headers if _schema_id(header) is not None and header not in self._unusable}

    async def _fetch(self, missing: set[bytes], health: Health) -> None:
        async def attempt(header: bytes) -> str | None:
            with health.unless_done_in(_SLOW_SECONDS, f"{session.name} does not answer"):
                return await self._learn(session, header)

        async with self._registry._session() as session:
            for header in sorted(missing):
                problem = await health.persist(session.name, partial(attempt, header))
                if problem is not None:
                    self._unusable[header] = problem, time.monotonic() + _UNKNOWN_FOR_SECONDS

    async def _learn(self, session: Session, header: bytes) -> str | None:
        _, schema_id = _HEADER.unpack(header)
        found = await session.by_id(schema_id)
        if found is None:
            return f"{session.name} has no schema with the id {schema_id}"
        if found.type != "AVRO":
            return f"its schema {schema_id} is {found.type}, not Avro"
        referenced = await session.referenced(found.references)
        try:
            self._readers[header] = reader_for(parse(found.text, referenced), self._reader)
        except Exception as error:
            return f"its schema {schema_id} is not valid Avro: {error}"
        return None

    def _decode(self, data: bytes) -> Any:
        read = self._readers.get(data[:5])
        if read is None:
            raise ConnectorError(self._why_not(data[:5]))
        stream = BytesIO(data)
        stream.seek(5)
        value = read(stream)
        if left := len(data) - stream.tell():
            raise ConnectorError(f"{left} bytes follow its value, so it was not written with the schema that it names")
        return value

    def _why_not(self, header: bytes) -> str:
        if header in self._unusable:
            return self._unusable[header][0]
        if (schema_id := _schema_id(header)) is not None:  # Another source has just let the entry expire.
            return f"the schema registry has no usable schema with the id {schema_id}"
        return f"it starts with {header!r}, and not with the magic byte 0 and a schema id, as Confluent's Avro does"


class AvroEncoder(RemoteEncoder):
    """For `KafkaSink(encode=...)` or `key=`. Writes dicts and typed records.

    The start registers `schema`, or with `register=False` only looks it up. Without a schema it takes the subject's
    latest. `subject` is `TOPIC-value` or `TOPIC-key` by default. `references` maps the names that the schema uses
    to their `(subject, version)`. `value` is a field or function that gives what to write; None is a tombstone.

    After the start it does not need the registry. A record with a field that the schema lacks is refused. A logical
    type drops what it has no room for: microseconds in timestamp-millis, the time in a date, and the zone in a local
    timestamp or a time. In a schema that is a dict, give a default of "NaN" or "Infinity" as text, since JSON would
    turn the float into null.

    The branch of a union is chosen like this:

    - A pair `(name, value)` goes to that branch.
    - A value that was read, or made by `in_branch`, goes to its branch, also under an alias or in another namespace.
      If the union lacks it, or the value no longer has its fields, it counts as any other value, but is refused where
      that would be a guess: between two enums, two fixed types, or two records with the same fields.
    - A typed record or an enum member goes to the branch with its class's name, if it fits.
    - Any other value goes to the first branch that fits. A map comes before a record, and a branch of the value's own
      type before one that would convert it, so an int goes to long before double, and text to string before date.
    """

    def __init__(
        self,
        registry: str | SchemaRegistry,
        schema: Schema | None = None,
        *,
        subject: str | None = None,
        register: bool = True,
        references: Mapping[str, tuple[str, int]] | None = None,
        value: Pick | None = None,
    ) -> None:
        self._registry = registry if isinstance(registry, SchemaRegistry) else SchemaRegistry(registry)
        if subject is not None:
            require_text(subject, "AvroEncoder's subject", "a name", lambda text: text.strip("."))
        try:
            self._references = [Reference(name, where, int(at)) for name, (where, at) in (references or {}).items()]
        except (TypeError, ValueError, AttributeError):
            raise FlowError("AvroEncoder's references must map each name to a pair (subject, version)") from None
        if schema is None and references:
            raise FlowError("AvroEncoder's references are those of its schema: pass one, or neither")
        if schema is not None and not references:
            parse_option(schema, "AvroEncoder's schema")
        self._text = None if schema is None else as_text(schema)
        self._subject = subject
        self._register = register
        self._value = reader_of(value, "AvroEncoder's value") or _content

    def _describe(self) -> Mapping[str, object]:
        return {"format": "Avro", "registry": self._registry._describe(), "subject": self._subject}

    async def _open(self, topic: str | None, part: Literal["key", "value"]) -> Callable[[Any], bytes | None]:
        if self._subject is None and topic is None:
            raise FlowError("AvroEncoder needs subject=, because a function picks the sink's topic")
        subject = self._subject or f"{topic}-{part}"
        text, references, schema_id = self._text, self._references, None
        async with self._registry._session() as session:
            if text is None:
                latest = await session.latest(subject)
                if latest.type != "AVRO":
                    raise ConnectorError(f"the latest schema of {subject!r} is {latest.type}, not Avro")
                text, references, schema_id = latest.text, latest.references, latest.id
            schema = parse_option(text, f"the schema for {subject!r}", await session.referenced(references, subject))
            if schema_id is None:
                schema_id = await session.id_of(subject, text, references, register=self._register)
        return partial(self._encode, _HEADER.pack(0, schema_id), writer_for(schema), schema.is_recursive())

    def _encode(self, header: bytes, write: Callable[..., object], recursive: bool, record: Any) -> bytes | None:
        value = None if record is None else self._value(record)
        if value is None:
            return None
        if recursive and too_deep([value]):
            raise ConnectorError(f"the record is nested more than {MOST_LEVELS} levels deep, which is the limit")
        stream = BytesIO()
        stream.write(header)
        try:
            write(stream, value)
        except Exception as error:
            raise ConnectorError(f"the record does not fit its Avro schema: {' '.join(str(error).split())}") from error
        return stream.getvalue()


def _schema_id(header: bytes) -> int | None:
    magic, schema_id = _HEADER.unpack(header) if len(header) == _HEADER.size else (None, 0)
    return schema_id if magic == 0 and schema_id >= 0 else None


def _content(record: Any) -> Any:
    return record.value if type(record) is KafkaRecord else record
