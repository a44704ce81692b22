"""Record batches: aiokafka's reader and writer of them, and what its reader lacks."""

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aiokafka import codec
from aiokafka.partitioner import murmur2 as murmur2
from aiokafka.record.default_records import DefaultRecordBatchBuilder as DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.record.util import decode_varint

from .protocol import NO_EPOCH
from .record import Headers

BATCH_FORMAT = 2

# After the first offset: the length of the rest, the leader's epoch and the format. Older formats have a checksum
# in the epoch's place.
_PREFIX = struct.Struct(">8xiib")
_BYTES_BEFORE_THE_REST = 12
_HEADER_BYTES = 61
_LOG_APPEND_TIME = 1
_UNPACKERS: tuple[Callable[[bytes], Any], ...] = (
    bytes,
    codec.gzip_decode,
    codec.snappy_decode,
    codec.lz4_decode,
    codec.zstd_decode,
)


class Message(NamedTuple):
    """What `read_slowly` gives in place of aiokafka's records."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers
    fault: ValueError | None


def read_batches(data: bytes) -> list[Any]:
    """The whole ones. Each can be read once."""
    return list(iter(MemoryRecords(data).next_batch, None))


def first_epoch(data: bytes) -> tuple[int, bytes]:
    """The leader epoch of the first batch, and the data up to the first batch of another."""
    epoch = None
    for start, _, each in _spans(data):
        if epoch is None:
            epoch = each
        elif each != epoch:
            return epoch, data[:start]
    return NO_EPOCH if epoch is None else epoch, data


def bodies(data: bytes) -> Iterator[bytes]:
    """For each batch, its records as they are packed."""
    return (data[start + _HEADER_BYTES : end] for start, end, _ in _spans(data))


def read_slowly(batch: Any, body: bytes) -> Iterator[Message]:
    """aiokafka cannot get past a header whose name is not UTF-8, though brokers accept one."""
    fields = _Fields(_UNPACKERS[batch.compression_type](body))
    while fields.at < len(fields.data):
        fields.number()  # The record's length.
        fields.at += 1  # Its attributes, of which none is in use.
        timestamp, offset = batch.first_timestamp + fields.number(), batch.base_offset + fields.number()
        if batch.timestamp_type == _LOG_APPEND_TIME:
            timestamp = batch.max_timestamp
        key, value, headers, fault = fields.sized(), fields.sized(), [], None
        for _ in range(fields.number()):
            raw = fields.sized() or b""
            name = raw.decode(errors="backslashreplace")
            if name.encode() != raw:
                fault = ValueError(f"a header's name is not UTF-8: {name}")
            headers.append((name, fields.sized()))
        yield Message(offset, timestamp, key, value, headers, fault)


class _Fields:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = bytearray(data), 0

    def number(self) -> int:
        number, self.at = decode_varint(self.data, self.at)
        return number

    def sized(self) -> bytes | None:
        if (size := self.number()) < 0:
            return None
        self.at += size
        return bytes(self.data[self.at - size : self.at])


def _spans(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each batch's start, end and epoch. The last may be cut short."""
    start, last, unpack = 0, len(data) - _PREFIX.size, _PREFIX.unpack_from
    while start <= last:
        length, epoch, version = unpack(data, start)
        end = start + _BYTES_BEFORE_THE_REST + max(0, length)
        yield start, end, epoch if version >= BATCH_FORMAT else NO_EPOCH
        start = end
