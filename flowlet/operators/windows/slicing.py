"""How time is cut into slices, and a batch's records are sorted into them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import gt

from flowlet.agg.aggregation import Aggregation
from flowlet.core.batch import Batch
from flowlet.core.frame import Frame
from flowlet.windows import Calendar, Sliding, Tumbling, window_finder

from ..fold import Accumulators, fold, fold_inputs, fold_scattered, inputs_of, merge_partials
from ..guard import Guard
from ..key_by import keys_of

# Up to this many slices, a pass over the batch for each is quicker than sorting its records out one by one.
_FEW_SLICES = 4
_NOT = bytes.maketrans(b"\0\1", b"\1\0")
# A smaller frame is quicker as rows.
FEWEST_ROWS = 500


class Slicing:
    def slice_of(self, time: int) -> tuple[int, int]:
        raise NotImplementedError

    def first_end(self, time: int) -> int:
        """The end of the first window that holds this time."""
        raise NotImplementedError

    def fold(
        self, aggregator: Aggregation, at: Callable[[int], Accumulators], batch: Batch, watermark: int, guard: Guard
    ) -> Batch | None:
        """Adds each record to the accumulators `at` its slice's end. Returns those whose first window has closed."""
        if isinstance(batch, Frame) and len(batch) >= FEWEST_ROWS:
            return self._fold_frame(aggregator, at, batch, watermark, guard)
        batch = batch.rows()
        assert batch.timestamps is not None
        earliest, latest = batch.bounds or (min(batch.timestamps), max(batch.timestamps))
        behind = None
        if self.first_end(earliest) <= (batch.watermarks[-1] if batch.watermarks else watermark):
            columns = zip(batch.timestamps, batch.watermarks or [watermark] * len(batch))
            indices = [
                i for i, (time, reached) in enumerate(columns) if time < reached and self.first_end(time) <= reached
            ]
            behind, batch = batch.pick(indices), batch.without(indices)
        if not batch.timestamps:
            return behind
        start, first_end = self.slice_of(earliest)
        batch, inputs = inputs_of(aggregator, batch, guard)
        if latest - start >= _FEW_SLICES * (first_end - start):
            fold_scattered(aggregator, at, batch, inputs, guard, self._indices_by_slice(batch.timestamps or []))
            return behind
        for end, mask in self._masks(batch.timestamps or [], first_end, latest):
            if 1 in mask if mask is not None else inputs:
                fold_inputs(aggregator, at(end), batch, inputs, guard, mask)
        return behind

    def _fold_frame(
        self, aggregator: Aggregation, at: Callable[[int], Accumulators], frame: Frame, watermark: int, guard: Guard
    ) -> Batch | None:
        from flowlet.frames.partials import NeedsRows, SlicedFrame

        sliced = SlicedFrame(frame, self)
        behind = sliced.take_out_behind(watermark)
        try:
            partials = sliced.partials(aggregator.reduction)
        except NeedsRows:
            return self.fold(aggregator, at, frame.rows(), watermark, guard)
        for end, keys, accumulators in partials:
            if refused := merge_partials(aggregator, table := at(end), keys, accumulators):
                rows = sliced.rows_in(end).rows()
                fold(aggregator, table, rows.select([key in refused for key in keys_of(rows)]), guard)
        return None if behind is None else behind.rows()

    def _masks(self, times: list[int], end: int, latest: int) -> Iterator[tuple[int, bytes | None]]:
        """Which records belong to each slice, from the one with this end on. None stands for all."""
        not_yet: bytes | None = None
        while end <= latest:
            later = bytes([time >= end for time in times])
            yield end, later.translate(_NOT) if not_yet is None else bytes(map(gt, not_yet, later))
            not_yet, end = later, self.slice_of(end)[1]
        yield end, not_yet

    def _indices_by_slice(self, times: list[int]) -> dict[int, list[int]]:
        by_end: dict[int, list[int]] = defaultdict(list)
        start = end = 0
        for index, time in enumerate(times):
            if not start <= time < end:
                start, end = self.slice_of(time)
            by_end[end].append(index)
        return by_end


class TumblingSlices(Slicing):
    """Each window is one slice."""

    def __init__(self, assigner: Tumbling | Calendar) -> None:
        self._windows_of = window_finder(assigner)

    def slice_of(self, time: int) -> tuple[int, int]:
        return self._windows_of(time)[0]

    def first_end(self, time: int) -> int:
        return self.slice_of(time)[1]


class SlidingSlices(Slicing):
    """Time is cut at each window's start and end."""

    def __init__(self, assigner: Sliding) -> None:
        self._size, self._every = assigner.size_ms, assigner.every_ms

    def slice_of(self, time: int) -> tuple[int, int]:
        every = self._every
        since_start, since_end = time % every, (time - self._size) % every
        return time - min(since_start, since_end), time + every - max(since_start, since_end)

    def first_end(self, time: int) -> int:
        return time - (time - self._size) % self._every + self._every
