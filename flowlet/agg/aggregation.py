"""An aggregator as operators drive it."""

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
        self.given, self.definition = aggregator, aggregator._definition()
        own = aggregator._retractable() if retracting else aggregator
        self.create, self.result, self.merge, self.unmerge = own.create, own.result, own.merge, own._unmerge
        self.add_at, self.retract_at, self.add_input, self.fold = own._add_at, own._retract_at, own._adder(), own._fold
        self.can_merge, self.can_unmerge, self.can_retract = own._can_merge(), own._can_unmerge(), own._can_retract()
        self.orders_by_time, self.shows_records = own._orders_by_time, own._shows_records
        self.grows_with_records, self.is_outdated = own._grows_with_records, own._is_outdated
        # Whether nothing that it does later can change a result, because its accumulators are never changed in place.
        self.leaves_results_alone = own._as_reduction() is not None
        self.merges_either_way = own._merges_either_way
        self.input = own._input if isinstance(own, OfValues) else None
        self.paths, self.reduction, self.fold_partials = own._selector_paths(), own._as_reduction(), own._fold_partials

    def describe(self) -> dict[str, Any]:
        return self.given._description()


def of_partials(aggregator: Aggregation) -> Aggregation:
    """The same in all but its input, which is accumulators."""
    changed, merge = copy(aggregator), aggregator.merge
    changed.add_at = lambda accumulator, partial, time: merge(accumulator, partial)  # type: ignore[assignment]
    changed.add_input, changed.fold = merge, aggregator.fold_partials  # type: ignore[assignment]
    changed.input, changed.reduction, changed.orders_by_time = None, None, False
    return changed
