"""Windows of a number of records."""

from bisect import bisect_right
from functools import reduce
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.errors import StateError
from flowlet.state.table import StateTable
from flowlet.windows import ALL_TIME, Count

from ..base import Context
from .panes import Panes
from .queues import Queue, queues_for

QUEUES = "count queues"


class CountPanes(Panes):
    """A pane's end is the number of its last record, counted from a time that only the end of input reaches."""

    _bounded = False

    def __init__(self, context: Context, assigner: Count, **options: Any) -> None:
        super().__init__(context, **options)
        self._size = assigner.size
        self._every = assigner.every
        self._seen = context.state.table("seen", StateTable)

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        state = self.context.state
        # Asking for the table would list it in the manifest, where it says that slices are stored.
        sliced = (QUEUES, StateTable.kind) in state.scope.catalog.tables
        if sliced and not (self._aggregator.can_merge or state.table(QUEUES, StateTable).empty):
            step = self.context.step
            raise StateError(
                f"the checkpoint holds partial results for step {step!r}, whose aggregator no longer has merge. "
                f"Bring that method back, or give them up with drop_state=[{step!r}]"
            )
        super().recover(memo, unfinished)

    def _take(self, key: Any, record: Any, time: int) -> bool:
        seen, every = self._seen.peek(key, 0), self._every
        for last in range(seen - seen % every + every, seen + self._size + 1, every):
            if not self._add(key, 0, ALL_TIME[1] + last, record, time):
                return True
        seen += 1
        self._seen.put(key, seen)
        if seen % every == 0:
            super()._expire(key, ALL_TIME[1] + seen, time)
            if self._size <= every:
                self._seen.delete(key)
        return True

    def _expire(self, key: Any, end: int, result_time: int) -> None:
        """At the end of input, a key's first pane shows its last records, unless a full one has just done that."""
        if self._seen.peek(key, 0) % self._every:
            super()._expire(key, end, result_time)
        else:
            self._disarm(key, end, self._panes.peek((end, key)))
            self._panes.delete((end, key))
        self._seen.delete(key)


class SlidingCounts(CountPanes):
    """Count windows that overlap and fire once. A record is added to one slice, however many windows it is in.

    A key holds `(queue, filling)`. The second is empty, or has the accumulator of the slice that is not yet full.
    The window under way has an empty pane, by which the end of input finds it. A pane that does have records was
    stored by CountPanes, and they come before all that is in the queue.
    """

    def __init__(self, context: Context, assigner: Count, **options: Any) -> None:
        super().__init__(context, assigner, **options)
        self._queues = queues_for(self._aggregator)(self._aggregator)
        self._queued = context.state.table(QUEUES, StateTable)
        # The records are cut where a window ends, and where one starts.
        self._cuts = (0, -self._size % self._every)

    def _take(self, key: Any, record: Any, time: int) -> bool:
        aggregator, seen = self._aggregator, self._seen.peek(key, 0) + 1
        queue, filling = self._queued.get(key) or (self._queues.empty(), ())
        try:
            part = aggregator.add_at(filling[0] if filling else aggregator.create(), record, time)
            if queue[1] and not filling:
                # A record that does not go with the others must fail now, and not take its windows with it.
                aggregator.merge(aggregator.merge(aggregator.create(), queue[1][-1]), part)
        except Exception as error:
            self.guard.reject(record, error)
            return True
        self._seen.put(key, seen)
        filling = (part,)
        if seen % self._every in self._cuts:
            filling = ()
            try:
                queue = self._queues.push(queue, seen, part)
            except Exception as error:
                self.guard.reject((key, part), error)
        end = ALL_TIME[1] + seen + -seen % self._every
        if seen % self._every == 0:
            self._fire(key, end, queue, filling, time)
            queue = self._slid(key, queue, seen + self._every - self._size)
        elif self._panes.peek((end, key)) is None:
            self._open(key, end)
            self._panes.put((end, key), (0, aggregator.create(), 0, None, ()))
        self._queued.put(key, (queue, filling))
        return True

    def _expire(self, key: Any, end: int, result_time: int) -> None:
        if self._seen.peek(key, 0) % self._every:
            queue, filling = self._queued.peek(key) or (self._queues.empty(), ())
            self._fire(key, end, queue, filling, result_time)
        else:
            self._panes.delete((end, key))
        self._seen.delete(key)
        self._queued.delete(key)

    def _fire(self, key: Any, end: int, queue: Queue, filling: tuple[Any, ...], time: int) -> None:
        pane = self._panes.peek((end, key))
        if pane is not None:
            self._panes.delete((end, key))
        try:
            total = self._queues.total(queue)
            if pane is not None and (pane[2] or filling):
                total = reduce(self._aggregator.merge, (total, *filling), pane[1])
        except Exception as error:
            self.guard.reject((key, queue[1]), error)
        else:
            self._show(key, end, (0, total, 1, None, ()), "on_time", time)

    def _slid(self, key: Any, queue: Queue, start: int) -> Queue:
        """Without the slices up to record number `start`."""
        try:
            leaving = bisect_right(queue[0], start)
            return self._queues.evict(queue, leaving) if leaving < len(queue[0]) else self._queues.empty()
        except Exception as error:
            self.guard.reject((key, queue[1]), error)
            return self._queues.empty()
