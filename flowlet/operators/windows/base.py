"""What the window operators have in common."""

from collections.abc import Callable
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.agg.reduce import private_copy
from flowlet.core.batch import Batch
from flowlet.core.results import WindowResult
from flowlet.state.timers import NEVER

from ..base import Context, Operator
from ..late import divert_late


class WindowOperator(Operator):
    """What is fired at time T comes under the watermark T - 1, whichever watermark happened to fire it."""

    def __init__(self, context: Context, aggregator: Aggregation) -> None:
        super().__init__(context)
        self._aggregator = aggregator

    def next_due(self) -> int:
        """No watermark before this one fires anything."""
        raise NotImplementedError

    def owes_output(self) -> bool:
        return self.next_due() < NEVER

    def _emit_on_time(self, results: list[WindowResult[Any, Any]]) -> None:
        """They are in the order of their ends."""
        times = [result.end_ms - 1 for result in results]
        self.outputs.emit(Batch(results, times, None, times if self.context.watermarks_wanted else None))

    def _watermarks_of(self, batch: Batch) -> list[int]:
        return batch.watermarks or [self.watermark] * len(batch)

    def _divert(self, late: Batch) -> None:
        divert_late(self.context, late, self._watermarks_of(late))


def repeatable_result(aggregator: Aggregation) -> Callable[[Any], Any]:
    """`result`, for an accumulator whose records will be shown again, although a later step may change its own."""
    if not aggregator.shows_records:
        return aggregator.result
    return lambda accumulator: private_copy(aggregator.result(accumulator))
