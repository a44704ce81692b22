"""The objects of a remote, and their bytes. docs/internals/format.md describes them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from zlib import crc32

import msgspec

from flowlet.checkpoint.manifest import require_known_format
from flowlet.core.errors import StateError
from flowlet.store.addresses import Span
from flowlet.store.draft import SealedChanges

LOG, PARTS, BASES = "log", "parts", "bases"
# Every segment is longer, so a listing tells the two apart.
CLAIM = b"flowlet claim\n"
PART_BYTES = 8 << 20

_KEY = re.compile(rf"(?:{LOG}|{PARTS}|{BASES})/(\d{{20}})")


class Parts(msgspec.Struct, frozen=True):
    """The objects `name-0`, `name-1` and so on. They count only once a segment names them."""

    name: str
    count: int = 0
    size: int = 0

    @property
    def number(self) -> int:
        """The place in the log at which they were written."""
        return number_in(self.name)

    @property
    def keys(self) -> list[str]:
        return [f"{self.name}-{index}" for index in range(self.count)]


class Base(Parts, frozen=True):
    """A copy of the store's file, which needs every segment after its number. Without parts it is an empty store."""

    # That of the log at its number.
    weight: int = 0


class Header(msgspec.Struct, frozen=True):
    """What a segment says of the store that it leads to."""

    format: int
    # Random. It changes when another store is uploaded in this one's place.
    log_id: str
    flow: str
    checkpoint: int
    # The address, in hex, under which its owner's directory lists the last transaction that it covers.
    transaction: str
    base: Base
    # Of all segments so far: how many bytes of a base could be restored in the time that their replay takes.
    # It only decides when a new base is made.
    weight: int = 0
    # The changes that go before those in the segment itself, if they are too many for one object.
    parts: Parts | None = None


class _Format(msgspec.Struct):
    format: int


@dataclass
class Listing:
    """The log's entries by number."""

    claims: set[int]
    # Their sizes.
    segments: dict[int, int]

    @classmethod
    def of(cls, sizes: dict[str, int]) -> "Listing":
        numbers = {key: number for key in sizes if key == entry_key(number := number_in(key))}
        segments = {number: sizes[key] for key, number in numbers.items() if sizes[key] != len(CLAIM)}
        return cls(set(numbers.values()) - segments.keys(), segments)

    @property
    def last(self) -> int:
        return max([0, *self.claims, *self.segments])


def entry_key(number: int, folder: str = LOG) -> str:
    return f"{folder}/{number:020}"


def number_in(key: str) -> int:
    """0 for an object that is not flowlet's."""
    return int(match[1]) if (match := _KEY.match(key)) else 0


def seal(key: str, pieces: list[bytes]) -> bytes:
    """The checksum covers the key too, so an object in the wrong place counts as damaged."""
    checksum = crc32(key.encode())
    for piece in pieces:
        checksum = crc32(piece, checksum)
    return b"".join([checksum.to_bytes(4), *pieces])


def unseal(remote: str, key: str, stored: memoryview) -> memoryview:
    if stored[:4] != crc32(stored[4:], crc32(key.encode())).to_bytes(4):
        raise damaged(remote, f"its object {key} fails its checksum")
    return stored[4:]


def framed(frames: list[bytes]) -> list[bytes]:
    return [piece for frame in frames for piece in (len(frame).to_bytes(8), frame)]


def frames_in(body: memoryview) -> Iterator[memoryview]:
    while body:
        end = 8 + int.from_bytes(body[:8])
        yield body[8:end]
        body = body[end:]


def encode_header(header: Header) -> bytes:
    return msgspec.json.encode(header)


def decode_header(remote: str, frame: memoryview) -> Header:
    require_known_format(msgspec.json.decode(frame, type=_Format).format, remote)
    return msgspec.json.decode(frame, type=Header)


def encode_changes(cleared: list[Span], values: dict[bytes, bytes | None]) -> bytes:
    """The values have their checksums."""
    deleted = [address for address, value in values.items() if value is None]
    return msgspec.msgpack.encode((cleared, deleted, [entry for entry in values.items() if entry[1] is not None]))


def decode_changes(frame: memoryview) -> SealedChanges:
    return msgspec.msgpack.decode(frame, type=SealedChanges)


def missing(remote: str, key: str) -> StateError:
    return damaged(remote, f"its object {key} is missing")


def damaged(remote: str, how: str) -> StateError:
    return StateError(
        f"{remote} is damaged: {how}. Restore that from a backup or from the bucket's old versions, and see that no "
        "lifecycle rule expires objects there. Or start on a new prefix, from a savepoint or from the job's last "
        "directory after `flowlet state detach`"
    )
