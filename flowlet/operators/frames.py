"""Steps that work on frames alone, and make them of the rows that they are given."""

from collections.abc import Callable, Iterator
from typing import Any

import polars as pl
from polars.exceptions import PanicException

from flowlet.core.batch import Batch
from flowlet.core.errors import FlowError, type_name
from flowlet.core.frame import Frame
from flowlet.frames.expressions import Expressions, require_storable
from flowlet.frames.records import frame_of

from .base import Context, Operator
from .guard import Misuse


class OnFrames(Operator):
    """A frame on which it fails is halved until the rows are found, so no row's fate depends on its neighbours."""

    def __init__(self, context: Context, record_type: type | None) -> None:
        super().__init__(context)
        self._record_type = record_type

    def _apply(self, frame: Frame) -> Frame:
        raise NotImplementedError

    def process(self, batch: Batch, port: int) -> None:
        for frame in [batch] if isinstance(batch, Frame) else self._frames_of(batch):
            for result in self.guard.halving(self._attempt, frame):
                self.outputs.emit(result)

    def _attempt(self, frame: Frame) -> Frame:
        try:
            return self._apply(frame)
        except PanicException as error:  # No Exception, though a value is its cause.
            raise ValueError(f"Polars failed: {error}") from None

    def _frames_of(self, batch: Batch) -> Iterator[Frame]:
        return self.guard.halving(self._frame_of, batch)

    def _frame_of(self, batch: Batch) -> Frame:
        times, watermarks = (each and pl.Series(each, dtype=pl.Int64) for each in (batch.timestamps, batch.watermarks))
        columns: Any = frame_of(batch.values, self._record_type), times, batch.keys, watermarks
        return Frame(*columns, bounds=batch.bounds)  # type: ignore[misc]


class Evaluate(OnFrames):
    def __init__(self, context: Context, record_type: type | None, expressions: Expressions) -> None:
        super().__init__(context, record_type)
        self._expressions = expressions
        self._checked: pl.Schema | None = None

    def _apply(self, frame: Frame) -> Frame:
        if (columns := frame.values.schema) != self._checked:
            try:
                self._expressions.check(columns)
            except FlowError as error:
                raise Misuse(str(error)) from None
            self._checked = columns
        return self._expressions.apply(frame)


class MapFrame(OnFrames):
    def __init__(self, context: Context, record_type: type | None, fn: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        super().__init__(context, record_type)
        self._fn = fn

    def _apply(self, frame: Frame) -> Frame:
        result = self._fn(frame.values.clone())  # Branches share the frame.
        if not isinstance(result, pl.DataFrame):
            raise Misuse(f"map_frame's function must return a Polars DataFrame, not {type_name(result)}")
        if len(result) != len(frame):
            raise Misuse(
                f"map_frame's function returned {len(result)} rows for {len(frame)}: "
                "return one for each, and use filter to drop some"
            )
        try:
            return frame.with_values(require_storable(result.clone()))
        except FlowError as error:
            raise Misuse(str(error)) from None
