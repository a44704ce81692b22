"""What a directory keeps about its remote: which one it is, and the transactions that it may not have yet."""

from collections.abc import Iterator
from uuid import uuid4

import msgspec

from flowlet.store import addresses
from flowlet.store.addresses import Span
from flowlet.store.base import Changes
from flowlet.store.image import StoreImage

from . import layout

# A frame is encoded in one call, which keeps the GIL.
_FRAME_BYTES = 512 << 10
_ALL = addresses.span_of(addresses.BACKLOG)


def next_transaction(last: bytes | None = None) -> bytes:
    """The address for a transaction. Its random end tells apart two copies of a directory that have each gone on."""
    number = 0 if last is None else int.from_bytes(last[len(addresses.BACKLOG) : -8]) + 1
    return addresses.BACKLOG + number.to_bytes(8) + uuid4().bytes[-8:]


def transactions_in(image: StoreImage) -> list[bytes]:
    return [address for address, _ in image.scan(_ALL)]


def describe(changes: Changes) -> bytes:
    """Only the addresses, since the store has the values."""
    return msgspec.msgpack.encode((changes.cleared, list(changes.values)))


def frames_after(image: StoreImage, transaction: bytes) -> Iterator[tuple[bytes, int]]:
    """The changes that lead from that transaction to the image, each frame with the number of its entries.

    Each address that was written gets the value that it has now. That may come too early, before a later clearing
    of its span. But if it has a value now, then it was written after that clearing too, and so it comes again.
    """
    cleared: list[Span] = []
    values: dict[bytes, bytes | None] = {}
    size = 0
    for _, description in image.scan(Span(addresses.after(transaction), _ALL.stop)):
        spans, written = msgspec.msgpack.decode(description, type=tuple[list[Span], list[bytes]])
        cleared += spans
        for address in written:
            if address not in values:
                value = values[address] = image.get_sealed(address)
                size += len(address) + len(value or b"")
                if size >= _FRAME_BYTES:
                    yield layout.encode_changes(cleared, values), len(values)
                    cleared, values, size = [], {}, 0
    if cleared or values:
        yield layout.encode_changes(cleared, values), len(values)
