"""The link between two operators of one task."""

from flowlet.core.batch import Batch
from flowlet.operators.base import Operator

from .task import Task


class Chained:
    """Passes records to the next operator of a chain by a plain call."""

    def __init__(self, operator: Operator, task: Task) -> None:
        self._operator = operator
        self._task = task
        # Records in flight may be from a plan that had frames in other places.
        self._takes_frames = operator.context.takes_frames
        self._counters = operator.context.counters
        self._stopwatch = operator.context.clock.stopwatch

    def receive(self, batch: Batch) -> None:
        task, counters = self._task, self._counters
        counters.records_in += len(batch)
        before, started = task.chained_seconds, self._stopwatch()
        self._operator.process(batch if self._takes_frames else batch.rows(), 0)
        after = before + self._stopwatch() - started
        counters.hold(after - task.chained_seconds)
        task.chained_seconds = after

    def advance(self, watermark: int) -> None:
        if watermark > self._operator.watermark:
            self._operator.advance(watermark, 0)
