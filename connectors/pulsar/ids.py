"""Message ids, and the entries of the broker's log that they name."""

from typing import Any

from _pulsar import MessageId

BEGINNING = MessageId.earliest

Entry = tuple[int, int]
"""A ledger and a place in it. It holds a message, a producer's batch, a chunk or a marker."""

_BATCH_SIZE_FIELD = b"\x30"


def entry_of(identity: Any) -> Entry:
    return identity.ledger_id(), identity.entry_id()


def id_of(entry: Entry, partition: int = -1, batch_index: int = -1) -> Any:
    return MessageId(partition, *entry, batch_index)


def ends_its_entry(identity: Any) -> bool:
    """The client shows the size of a batch only as the last field of a serialized id."""
    count, field = identity.batch_index() + 1, _BATCH_SIZE_FIELD
    if count == 0:
        return True
    while count >= 0x80:
        count, field = count >> 7, field + bytes([count & 0x7F | 0x80])
    return bool(identity.serialize().endswith(field + bytes([count])))


def in_chunks(identity: Any) -> bool:
    """Such an id prints as that of its first chunk and that of its last."""
    return ";" in str(identity)


def spell(identity: Any) -> str:
    return f"{identity.ledger_id()}:{identity.entry_id()}:{identity.batch_index()}"
