"""A message with what Pulsar knows about it."""

from dataclasses import dataclass
from typing import Any, Generic

from ..typevars import V_co


@dataclass(slots=True)
class PulsarRecord(Generic[V_co]):
    """What `PulsarSource(records=True)` yields. A tombstone's value is None."""

    value: V_co
    key: str | None
    properties: dict[str, str]
    topic: str
    partition: int
    """-1 in a topic without partitions."""
    message_id: tuple[int, int, int]
    """Ledger, entry, and index in the producer's batch (-1 outside one)."""
    timestamp_ms: int
    tombstone: bool

    def __reduce__(self) -> tuple[Any, ...]:
        # Checkpoints store these fields by position, so their order is fixed for good.
        place = (self.topic, self.partition, self.message_id)
        return PulsarRecord, (self.value, self.key, self.properties, *place, self.timestamp_ms, self.tombstone)


PulsarRecord.__module__ = "flowlet.connectors.pulsar"
