"""One key's slices in a sliding window, kept so that the window's total costs the same however many there are.

A queue is `(ends, parts, total, front)`: the slices' ends in order, an accumulator for each, and two values whose
meaning depends on the kind of queue. Each method may change the lists in place.

A long queue may begin with slices that have left it, whose end is `GONE`. They count in every index.

Only `TwoStacks` makes a front. A step whose aggregator has changed may find one in another kind of queue, and since
its slices cannot be told apart any more, leaves the queue to `TwoStacks` until they have left.
"""

from bisect import bisect_right
from functools import reduce
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.core.times import START_OF_TIME

Queue = tuple[list[int], list[Any], Any, int] | list[Any]

GONE = START_OF_TIME
_MOST_MOVED_PER_SLICE = 64


class Queues:
    """Merges all the slices for each window. That suits a result which is as large as they are."""

    # Part of the stored format, whatever the class is called.
    stored_name = "Queues"

    def __init__(self, aggregator: Aggregation) -> None:
        self._create = aggregator.create
        self._merge = aggregator.merge
        self._unmerge = aggregator.unmerge
        self._stacks: Queues = self if isinstance(self, TwoStacks) else TwoStacks(aggregator)

    def empty(self) -> Queue:
        return [], [], self._create(), 0

    def push(self, queue: Queue, end: int, part: Any) -> Queue:
        if queue[3]:
            return self._stacks.push(queue, end, part)
        _insert(queue, bisect_right(queue[0], end), end, part)
        return queue

    def total(self, queue: Queue) -> Any:
        return self._stacks.total(queue) if queue[3] else reduce(self._merge, queue[1], self._create())

    def evict(self, queue: Queue, count: int) -> Queue:
        """Drops the oldest slices, but not all."""
        if queue[3]:
            return self._evict_from_front(queue, count)
        del queue[0][:count], queue[1][:count]
        return queue

    def adopt(self, ends: list[int], parts: list[Any], front: int) -> Queue:
        """A queue of the slices that one of any kind held, and of which none is gone."""
        needs_total = front or type(self) is not Queues
        return ends, parts, reduce(self._merge, parts[front:] if needs_total else (), self._create()), front

    def _evict_from_front(self, queue: Queue, count: int) -> Queue:
        ends, parts, _, front = queue
        if count < front:
            return self._stacks.evict(queue, count)
        return self.adopt(ends[count:], parts[count:], 0)


class RunningTotal(Queues):
    """Takes each slice out of the total as it leaves.

    Its queue becomes a list. A new tuple for each key and window would bring on the collector's full passes.
    """

    stored_name = "RunningTotal"

    def push(self, queue: Queue, end: int, part: Any) -> Queue:
        ends, parts, total, front = queue
        if front:
            return self._stacks.push(queue, end, part)
        total = self._merge(total, part)
        if ends and end < ends[-1]:
            _insert(queue, bisect_right(ends, end), end, part)
        else:
            ends.append(end)
            parts.append(part)
        return _with_total(queue, total)

    def total(self, queue: Queue) -> Any:
        return self._stacks.total(queue) if queue[3] else queue[2]

    def evict(self, queue: Queue, count: int) -> Queue:
        ends, parts, total, front = queue
        if front:
            return self._evict_from_front(queue, count)
        if count == 1 and len(ends) <= _MOST_MOVED_PER_SLICE:  # Nearly always.
            total = self._unmerge(total, parts[0])
            del ends[0], parts[0]
            return _with_total(queue, total)
        gone = bisect_right(ends, GONE)
        for part in parts[gone:count]:
            total = self._unmerge(total, part)
        _drop(ends, parts, gone, count)
        return _with_total(queue, total)


class TwoStacks(Queues):
    """Needs only `merge`, about four times for each slice.

    Each of the first `front` parts includes those after it in the front, and `total` is that of all the others.
    When the front is used up, the others become the front.
    """

    stored_name = "TwoStacks"

    def push(self, queue: Queue, end: int, part: Any) -> Queue:
        ends, parts, total, front = queue
        index = bisect_right(ends, end)
        if index >= front:
            total = self._merge(total, part)
        else:
            own = self._merge(self._merge(self._create(), part), parts[index])
            gone = bisect_right(ends, GONE)
            parts[gone:index] = [self._merge(older, part) for older in parts[gone:index]]
            part, front = own, front + 1
        _insert(queue, index, end, part)
        return ends, parts, total, front

    def total(self, queue: Queue) -> Any:
        ends, parts, total, front = queue
        gone = bisect_right(ends, GONE)
        return self._merge(self._merge(self._create(), parts[gone]), total) if front > gone else total

    def evict(self, queue: Queue, count: int) -> Queue:
        ends, parts, total, front = queue
        if count <= front:
            return ends, parts, total, front - _drop(ends, parts, bisect_right(ends, GONE), count)
        del ends[:count], parts[:count]
        for index in range(len(parts) - 2, -1, -1):
            parts[index] = self._merge(parts[index], parts[index + 1])
        return ends, parts, self._create(), len(parts)


def _with_total(queue: Queue, total: Any) -> Queue:
    changed = list(queue) if isinstance(queue, tuple) else queue
    changed[2] = total
    return changed


def _insert(queue: Queue, index: int, end: int, part: Any) -> None:
    queue[0].insert(index, end)
    queue[1].insert(index, part)


def _drop(ends: list[int], parts: list[Any], gone: int, count: int) -> int:
    """Returns how many places that frees. Closing the gap moves all the other slices, so it waits until it is wide."""
    if len(ends) <= _MOST_MOVED_PER_SLICE * count:
        del ends[:count], parts[:count]
        return count
    for index in range(gone, count):
        ends[index], parts[index] = GONE, None
    return 0


def queues_for(aggregator: Aggregation) -> type[Queues]:
    if aggregator.can_unmerge:
        return RunningTotal
    return Queues if aggregator.grows_with_records else TwoStacks
