"""Sliding windows that fire once. A record is added to one slice, however many windows it is in."""

from bisect import bisect_right
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.core.batch import Batch
from flowlet.state.timers import NEVER
from flowlet.windows import Sliding

from ..base import Context
from ..key_by import keys_of
from .base import repeatable_result
from .queues import Queue, queues_for
from .sliced import SlicedWindows
from .slicing import SlidingSlices

Entries = list[tuple[Any, Any]]


class SlidingWindows(SlicedWindows):
    """When a window is due, its new slices join each key's queue.

    The window's tables are scanned one after another. A key is taken out of all the others when it is met, and fires
    at once. Its queue then moves on to the next window's table, since a table cannot change while it is scanned.
    So a checkpoint can fall anywhere in a firing, and has only the keys to write that have fired.
    """

    def __init__(self, context: Context, assigner: Sliding, aggregator: Aggregation) -> None:
        super().__init__(context, aggregator, SlidingSlices(assigner))
        self._size = assigner.size_ms
        self._every = assigner.every_ms
        self._queues = queues_for(aggregator)(aggregator)
        self._result = repeatable_result(aggregator)
        # By window end: each key's queue, and each key's `{slice end: accumulator}` of what missed earlier windows.
        self._queued = context.state.slices("queues")
        self._stragglers = context.state.slices("stragglers")

    def next_due(self) -> int:
        firsts = [each.times[0] for each in (self._slices, self._stragglers, self._queued) if each.times]
        return self._slicing.first_end(min(firsts) - 1) if firsts else NEVER

    def _fire_some(self, limit: int) -> int:
        end = self.next_due()
        places = (self._queued, end), (self._stragglers, end), (self._slices, self._slicing.slice_of(end - 1)[0])
        due = {each.at(time): (each, time) for each, time in (*places, (self._slices, end)) if time in each.tables}
        scanned = next((table for table in due if table.scan_position), None) or next(iter(due))
        entries, complete = scanned.scan(limit)
        keys = [key for key, _ in entries]
        queues: dict[Any, Queue] = {}
        for table, (each, time) in due.items():
            found = entries if table is scanned else table.take_out(keys)
            if each is self._queued:
                queues.update(found)
            elif each is self._slices:
                self._enqueue(queues, found, time)
            else:
                for key, parts in found:
                    for slice_end, part in parts.items():
                        self._enqueue(queues, [(key, part)], slice_end)
        self._fire(list(queues.items()), end)
        if not complete:
            return limit
        each, time = due[scanned]
        each.drop(time)
        return len(entries)

    def _take_behind(self, behind: Batch) -> None:
        assert behind.timestamps is not None
        aggregator, late = self._aggregator, []
        columns = zip(behind.values, keys_of(behind), behind.timestamps, self._watermarks_of(behind))
        for index, (record, key, time, watermark) in enumerate(columns):
            next_end = self._slicing.first_end(watermark)
            if time < next_end - self._size:
                late.append(index)
                continue
            table, end = self._stragglers.at(next_end), self._slicing.slice_of(time)[1]
            parts = table.get(key, {})
            try:
                parts[end] = aggregator.add_at(parts[end] if end in parts else aggregator.create(), record, time)
                table.put(key, parts)
            except Exception as error:
                self.guard.reject(record, error)
        self._divert(behind.pick(late))

    def _enqueue(self, queues: dict[Any, Queue], entries: Entries, end: int) -> None:
        push, empty, queue_of = self._queues.push, self._queues.empty, queues.get
        for key, part in entries:
            try:
                queues[key] = push(queue_of(key) or empty(), end, part)
            except Exception as error:
                self.guard.reject((key, part), error)

    def _fire(self, entries: list[tuple[Any, Queue]], end: int) -> None:
        result, total, evict = self._result, self._queues.total, self._queues.evict
        self._show(entries, lambda queue: result(total(queue)), end - self._size, end, None)
        next_start = end + self._every - self._size
        staying = {}
        for key, queue in entries:
            if queue[0][-1] > next_start:
                try:
                    leaving = bisect_right(queue[0], next_start)
                    staying[key] = evict(queue, leaving) if leaving else queue
                except Exception as error:
                    self.guard.reject((key, queue[1]), error)
        if staying:
            self._queued.at(end + self._every).changed.update(staying)
