"""Turns a record into a message for one partition, and refuses what the broker would refuse."""

import struct
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from flowlet import ConnectorError

from ..arguments import epoch_ms, require_function
from ..payloads import Pick, dumps, key_bytes, reader_of, to_bytes
from .record import PulsarRecord

# What a batch takes beside its messages and its producer's name, and a message beside its value, key and properties.
BATCH_FRAMING_BYTES = 256
_MESSAGE_FRAMING_BYTES = 48
_PROPERTY_FRAMING_BYTES = 16


class Origin(NamedTuple):
    """The run of the sink that encoded a message. Messages hold it as a plain tuple, which a batch pickles once."""

    run: str
    found: dict[str, int]
    """The broker's last sequence id for each partition when the run began."""
    batch_bytes: int
    batch_messages: int


Message = tuple[tuple[Any, ...], int, int, bytes | None, str | None, int | None, dict[str, str] | None]
"""Origin, partition, size, value, key, timestamp and properties. Checkpoints store it, so its shape is fixed for good.

It holds all that decides a message's batch, so that a later run cuts the same batches whatever has changed.
"""


class Encoder:
    def __init__(
        self, key: Pick | None, encode: Callable[[Any], object] | None, properties: Pick | None, timestamp: Pick | None
    ) -> None:
        if encode is not None:
            require_function(encode, "PulsarSink's encode")
        self._key = reader_of(key, "PulsarSink's key")
        self._properties = reader_of(properties, "PulsarSink's properties")
        self._timestamp = reader_of(timestamp, "PulsarSink's timestamp_ms")
        self._encode = encode
        self._unkeyed = 0
        self.origin: tuple[Any, ...] = ()
        self.partitions = self.most_bytes = self.run_length = 1

    def encode(self, record: Any) -> Message:
        key: Any
        properties: Any
        content, key, properties, timestamp, tombstone = record, None, None, None, record is None
        if type(record) is PulsarRecord:
            content, key, properties, timestamp = record.value, record.key, record.properties, record.timestamp_ms
            tombstone = record.tombstone and content is None

        if self._encode is not None and record is not None:
            value = to_bytes(self._encode(record), "what encode returned")
        elif tombstone:
            value = None
        else:
            value = bytes(content) if isinstance(content, bytes) else dumps(content)
        size = _MESSAGE_FRAMING_BYTES + (len(value) if value else 0)

        if self._key is not None:
            key = self._key(record)
        if key is None:
            # A run of them goes to one partition, which fills its batches.
            self._unkeyed += 1
            spread = self._unkeyed // self.run_length
        else:
            key = key if type(key) is str else _text(key)
            size += len(key.encode())
            spread = _java_hash(key) if self.partitions > 1 else 0

        if self._timestamp is not None:
            timestamp = self._timestamp(record)
        if self._properties is not None:
            properties = self._properties(record)
        if properties:
            size += _size_of(properties)
        if size > self.most_bytes:
            raise ConnectorError(
                f"the message takes {size:,} bytes, and Pulsar has room for {self.most_bytes:,}: "
                "make it smaller, or raise the broker's maxMessageSize"
            )
        properties = {str.__str__(name): str.__str__(text) for name, text in properties.items()} if properties else None
        timestamp = None if timestamp is None else _milliseconds(timestamp)
        return self.origin, spread % self.partitions, size, value, key, timestamp, properties


def _text(key: object) -> str:
    try:
        return (key_bytes(key) or b"").decode()
    except UnicodeDecodeError:
        raise ConnectorError("a Pulsar key is text, and these bytes are not UTF-8: use their hex()") from None


def _java_hash(key: str) -> int:
    """Java's `String.hashCode` without its sign, by which the Java client picks a partition."""
    return _hash_short(key) if len(key) <= 128 else _hash(key)


def _hash(key: str) -> int:
    code = 0
    for (unit,) in struct.iter_unpack("<H", key.encode("utf-16-le")):
        code = (31 * code + unit) & 0x7FFFFFFF
    return code


_hash_short = lru_cache(maxsize=1 << 14)(_hash)


def _size_of(properties: object) -> int:
    if not isinstance(properties, Mapping) or not all(isinstance(s, str) for pair in properties.items() for s in pair):
        raise ConnectorError("properties must be a dict whose names and values are text")
    return sum(len(name.encode()) + len(text.encode()) + _PROPERTY_FRAMING_BYTES for name, text in properties.items())


def _milliseconds(timestamp: object) -> int:
    if isinstance(timestamp, datetime) and timestamp.utcoffset() is not None:
        timestamp = epoch_ms(timestamp)
    if type(timestamp) is not int or not 0 < timestamp < 2**63:  # Pulsar reads 0 as "none".
        raise ConnectorError(f"timestamp_ms must be epoch milliseconds above 0 or an aware datetime, not {timestamp!r}")
    return timestamp
