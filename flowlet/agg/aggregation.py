"""An aggregator as operators drive it."""

from collections.abc import Callable
from copy import copy
from typing import Any

from .base import Aggregator, OfValues
from .fields import require_aggregator


class Aggregation:
    """Has bound methods, so it costs a hot loop nothing.

    Users subclass Aggregator, so what only the engine needs has private names there, which cannot clash with theirs.
    """

    def __init__(self, aggregator: Aggregator[Any, Any, Any], *, retracting: bool = False) -> None:
        require_aggregator(aggregator, "aggregate")
        self.definition = aggregator._definition()
        own = aggregator._retractable() if retracting else aggregator
        self.create, self.result, self.merge, self.unmerge = own.create, own.result, own.merge, own._unmerge
        self.add_at, self.retract_at, self.add_input, self.fold = own._add_at, own._retract_at, own._adder(), own._fold
        self.can_merge, self.can_unmerge, self.can_retract = own._can_merge(), own._can_unmerge(), own._can_retract()
        self.orders_by_time, self.shows_records = own._orders_by_time, own._shows_records
        self.grows_with_records, self.is_outdated = own._grows_with_records, own._is_outdated
        self.merges_either_way = own._merges_either_way
        self.input = own._input if isinstance(own, OfValues) else None


class Merging(Aggregator[Any, Any, Any]):
    """Takes another aggregator's accumulators as its records."""

    def __init__(self, other: Aggregation) -> None:
        self._other = other

    def create(self) -> Any:
        return self._other.create()

    def add(self, accumulator: Any, partial: Any, /) -> Any:
        return self._other.merge(accumulator, partial)

    def result(self, accumulator: Any, /) -> Any:
        return self._other.result(accumulator)

    def _adder(self) -> Callable[[Any, Any], Any]:
        return self._other.merge


def of_partials(aggregator: Aggregation) -> Aggregation:
    """The same in all but its input, which is accumulators."""
    changed, merging = copy(aggregator), Aggregation(Merging(aggregator))
    changed.add_at, changed.add_input, changed.fold = merging.add_at, merging.add_input, merging.fold
    changed.input, changed.orders_by_time = None, False
    return changed
