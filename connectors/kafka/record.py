"""A message with everything that Kafka knows about it."""

from dataclasses import dataclass
from typing import Any, Generic

from ..typevars import V_co

Headers = list[tuple[str, bytes | None]]


@dataclass(slots=True)
class KafkaRecord(Generic[V_co]):
    """What `KafkaSource(records=True)` yields. A tombstone's value is None."""

    value: V_co
    key: bytes | None
    headers: Headers
    topic: str
    partition: int
    offset: int
    timestamp_ms: int | None
    tombstone: bool

    def __reduce__(self) -> tuple[Any, ...]:
        # Checkpoints store these fields by position, so their order is fixed for good.
        place = (self.topic, self.partition, self.offset)
        return KafkaRecord, (self.value, self.key, self.headers, *place, self.timestamp_ms, self.tombstone)


KafkaRecord.__module__ = "flowlet.connectors.kafka"
