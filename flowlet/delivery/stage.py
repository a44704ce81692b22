"""The operator of a transactional sink."""

from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.sink import TransactionalSink
from flowlet.operators.base import Context, Operator
from flowlet.state import codec

from .outbox import EncodedBatch, Outbox


class StageOutput(Operator):
    """Encodes records as they arrive, so a record that the target would refuse is never stored."""

    def __init__(self, context: Context, sink: TransactionalSink[Any]) -> None:
        super().__init__(context)
        self._outbox: Outbox = context.shared
        self._outbox.on_resized.append(self._follow_outbox)
        self._sink = sink

    def process(self, batch: Batch, port: int) -> None:
        batch = type(batch)(batch.values)
        if self.context.takes_frames:
            for item, records in self.guard.halving(self._encode_batch, batch):
                self._stage([item], records)
        elif encoded := self.guard.apply(self._sink.encode, batch)[1]:
            self._stage(encoded, len(encoded))

    def _encode_batch(self, batch: Batch) -> tuple[Any, int]:
        return self._sink.encode_batch(batch.values), len(batch)

    def _stage(self, items: list[Any], records: int) -> None:
        self._outbox.stage(
            self.context.subtask, EncodedBatch(codec.encode(items, self.context.step, "output"), records)
        )

    def on_barrier(self) -> None:
        self._outbox.cut(self.context.subtask)

    def _follow_outbox(self) -> None:
        if self.accepting == self._outbox.full:
            self.accepting = not self._outbox.full
            self.context.host.wake()
