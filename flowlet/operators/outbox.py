"""A transactional sink's output, from the moment it is encoded until it is confirmed as published."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.sink import TransactionalSink
from flowlet.state import codec

from .base import Context, Operator

# At the first size, output that waits for a checkpoint asks for one. At the second, the sink stops taking more.
FORCES_CHECKPOINT_BYTES = 8 << 20
LIMIT_BYTES = 32 << 20


@dataclass(slots=True)
class EncodedBatch:
    """One encoded batch, and the blob that stores it once a checkpoint has."""

    data: bytes
    records: int
    blob: int | None = None


@dataclass
class PendingTransaction:
    """The output of one checkpoint, or of several while the target is behind."""

    checkpoint: int
    marker: str
    parcels: list[EncodedBatch] = field(default_factory=list)
    released: bool = False
    may_grow: bool = False
    """False for one that was recovered, which the target may already have."""


class Outbox:
    """Shared by the subtasks of a sink. The committer takes shipments from its front."""

    def __init__(self) -> None:
        self.shipments: deque[PendingTransaction] = deque()
        self.stagers: list[StageOutput] = []
        self.bytes = 0
        self.on_staged: Callable[[], None] = lambda: None

    @property
    def staged_bytes(self) -> int:
        return sum(stager.staged_bytes for stager in self.stagers)

    def resize(self, change: int) -> None:
        self.bytes += change
        for stager in self.stagers:
            if stager.accepting != (self.bytes < LIMIT_BYTES):
                stager.accepting = not stager.accepting
                stager.context.host.wake()


class StageOutput(Operator):
    """Encodes records as they arrive, so a record that the target would refuse is never stored."""

    def __init__(self, context: Context, sink: TransactionalSink[Any]) -> None:
        super().__init__(context)
        self.outbox: Outbox = context.shared
        self.outbox.stagers.append(self)
        self.staged_bytes = 0
        self._staged: list[EncodedBatch] = []
        self._encode = sink.encode

    def process(self, batch: Batch, port: int) -> None:
        _, encoded = self.guard.apply(self._encode, Batch(batch.values))
        if encoded:
            data = codec.encode(encoded, self.context.step, "output")
            self._staged.append(EncodedBatch(data, len(encoded)))
            self.staged_bytes += len(data)
            self.outbox.resize(len(data))
            self.outbox.on_staged()

    def take_staged(self) -> list[EncodedBatch]:
        staged, self._staged, self.staged_bytes = self._staged, [], 0
        return staged
