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
        self._encode = sink.encode

    def process(self, batch: Batch, port: int) -> None:
        _, encoded = self.guard.apply(self._encode, Batch(batch.values))
        if encoded:
            data = codec.encode(encoded, self.context.step, "output")
            self._outbox.stage(self.context.subtask, EncodedBatch(data, len(encoded)))

    def on_barrier(self) -> None:
        self._outbox.cut(self.context.subtask)

    def _follow_outbox(self) -> None:
        if self.accepting == self._outbox.full:
            self.accepting = not self._outbox.full
            self.context.host.wake()
