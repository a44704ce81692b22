"""What the aggregators share that count how often they have seen each of something."""

from typing import Any

from flowlet.core.typevars import R, T

from .base import Deferred, OfValues, never_added

Tally = dict[Any, int]


class Tallying(OfValues[T, Tally, R]):
    """Counts can be subtracted exactly, so it can retract a record and undo a merge."""

    _defers_changes = True

    def create(self) -> Tally:
        return {}

    def merge(self, accumulator: Tally, other: Tally, /) -> Tally:
        if not accumulator:
            accumulator.update(other)
            return accumulator
        for value, times in other.items():
            accumulator[value] = accumulator.get(value, 0) + times
        return accumulator

    def retract(self, accumulator: Tally, record: T, /) -> Tally:
        self._plan_retract(accumulator, record)()
        return accumulator

    def _unmerge(self, accumulator: Tally, other: Tally) -> Tally:
        for value, times in other.items():
            if left := accumulator[value] - times:
                accumulator[value] = left
            else:
                del accumulator[value]
        return accumulator

    def _plan_add(self, accumulator: Tally, record: T, time: int) -> Deferred:
        return self._plan_merge(accumulator, self.add({}, record))

    def _plan_merge(self, accumulator: Tally, other: Tally) -> Deferred:
        return Deferred(self.merge, accumulator, other)

    def _plan_retract(self, accumulator: Tally, record: T, time: int | None = None) -> Deferred:
        own = self.add({}, record)
        if not own.keys() <= accumulator.keys():
            raise never_added(self)
        return Deferred(self._unmerge, accumulator, own)
