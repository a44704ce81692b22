"""What the window operators have in common, and when a window shows its result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from flowlet.agg.aggregation import Aggregation
from flowlet.agg.reduce import private_copy
from flowlet.core.batch import Batch
from flowlet.core.results import WindowResult
from flowlet.triggers import Every, OnWatermark, Repeating, Trigger, trigger_definition

from ..base import Context, Operator
from ..late import divert_late

Accumulation = Literal["accumulating", "discarding", "retracting"]
ACCUMULATION_CHOICES = get_args(Accumulation)


@dataclass(frozen=True)
class Firing:
    trigger: Trigger
    lateness_ms: int
    accumulation: Accumulation

    @property
    def at_the_end(self) -> bool:
        return isinstance(self.trigger, OnWatermark)

    @property
    def early(self) -> Repeating | None:
        return self.trigger.early if isinstance(self.trigger, OnWatermark) else self.trigger

    @property
    def late(self) -> Repeating | None:
        return self.trigger.late if isinstance(self.trigger, OnWatermark) else self.trigger

    @property
    def once(self) -> bool:
        """Whether each window has one result, which makes the three accumulations the same."""
        return self.early is None and not self.lateness_ms

    @property
    def needs_event_time(self) -> bool:
        return any(isinstance(part, Every) and part.time == "event" for part in (self.early, self.late))

    def definition(self) -> dict[str, Any]:
        if self.once:
            return {}
        return {
            "trigger": trigger_definition(self.trigger),
            "lateness_ms": self.lateness_ms,
            "accumulation": self.accumulation,
        }


class WindowOperator(Operator):
    """What is fired at time T comes under the watermark T - 1, whichever watermark happened to fire it."""

    def __init__(self, context: Context, aggregator: Aggregation) -> None:
        super().__init__(context)
        self._aggregator = aggregator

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
