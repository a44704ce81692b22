"""Aggregates a window's records in the worker that has them, so that only partial results cross to the others."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.core.batch import Batch
from flowlet.core.times import END_OF_TIME

from ..base import Context, Operator
from ..fold import inputs_of
from .slicing import Slicing

# They are encoded at a checkpoint's cut, which more would make long.
_MOST_HELD = 16_384


@dataclass
class _Held:
    changed: dict[Any, Any] = field(default_factory=dict)
    saved: dict[Any, Any] = field(default_factory=dict)

    def load(self, keys: Iterable[Any]) -> None:
        """All are in memory."""


class OnePartialEach(Operator):
    """Turns each record into an accumulator of its own, which is most often far smaller."""

    def __init__(self, context: Context, aggregator: Aggregation, window: str) -> None:
        super().__init__(context)
        self._aggregator = aggregator
        self.guard = replace(context.guard, step=window)

    def process(self, batch: Batch, port: int) -> None:
        batch, inputs = inputs_of(self._aggregator, batch, self.guard)
        add, create = self._aggregator.add_input, self._aggregator.create
        batch, partials = self.guard.apply(lambda item: add(create(), item), batch, inputs)
        self.outputs.emit(batch.with_values(partials))


class PartialsBySlice(OnePartialEach):
    """Holds one accumulator for each key and slice, and emits it with a time in that slice.

    It does so before it passes on a watermark that could make the slice late, and before each checkpoint, so it has
    no state. A record that is behind its watermark already goes on alone, with its own time and watermark.
    """

    def __init__(self, context: Context, aggregator: Aggregation, window: str, slicing: Slicing) -> None:
        super().__init__(context, aggregator, window)
        self._slicing = slicing
        self._slices: defaultdict[int, _Held] = defaultdict(_Held)

    def process(self, batch: Batch, port: int) -> None:
        if behind := self._slicing.fold(self._aggregator, self._slices.__getitem__, batch, self.watermark, self.guard):
            self._emit_due(behind.watermarks[-1] if behind.watermarks else self.watermark)
            super().process(behind, port)
        if sum([len(each.changed) for each in self._slices.values()]) > _MOST_HELD:
            self.flush()

    def advance(self, watermark: int, limit: int) -> bool:
        self._emit_due(watermark)
        return super().advance(watermark, limit)

    def flush(self) -> None:
        self._emit_due(END_OF_TIME)

    def _emit_due(self, watermark: int) -> None:
        for end in sorted(end for end in self._slices if self._slicing.first_end(end - 1) <= watermark):
            held, time = self._slices.pop(end).changed, end - 1
            self.outputs.emit(Batch(list(held.values()), [time] * len(held), list(held), bounds=(time, time)))
