"""Several aggregators at once."""

from typing import Any, final

from flowlet.core.errors import FlowError, brief
from flowlet.core.options import is_async
from flowlet.core.selectors import Path
from flowlet.core.typevars import T

from .base import Aggregator, Deferred
from .reductions import Reduction

Parts = tuple[Any, ...]


def require_aggregator(candidate: object, what: str) -> None:
    if not isinstance(candidate, Aggregator):
        raise FlowError(f"{what} needs an aggregator, such as agg.Count() or agg.Sum('price'), not {brief(candidate)}")
    for method in (candidate.create, candidate.add, candidate.result):
        if is_async(method):
            raise FlowError(f"{what} cannot await {brief(method)}: make an aggregator's methods plain `def`s")


@final
class Fields(Aggregator[T, Parts, dict[str, Any]]):
    """`Fields(n=agg.Count(), top=agg.Max("price"))` gives `{"n": ..., "top": ...}`.

    A record that fails in one part changes none of the built-in parts. Parts may be added, removed and reordered
    between runs, also in a nested Fields. A new part starts empty, and the start is refused if its `result` fails on
    that.
    """

    def __init__(self, /, **fields: Aggregator[T, Any, Any]) -> None:
        if not fields:
            raise FlowError("agg.Fields needs at least one name=aggregator")
        for name, aggregator in fields.items():
            require_aggregator(aggregator, f"agg.Fields' {name}")
        # Accumulators lie in the order of their names, so arguments can be reordered under stored state.
        self._fields = dict(sorted(fields.items()))
        self._parts = list(self._fields.values())
        self._shown = [(name, list(self._fields).index(name)) for name in fields]
        self._orders_by_time = any(part._orders_by_time for part in self._parts)
        self._grows_with_records = any(part._grows_with_records for part in self._parts)
        self._shows_records = any(part._shows_records for part in self._parts)
        self._defers_changes = any(part._defers_changes for part in self._parts)
        self._merges_either_way = all(part._merges_either_way for part in self._parts)

    def create(self) -> Parts:
        return tuple([part.create() for part in self._parts])

    def add(self, accumulator: Parts, record: T, /) -> Parts:
        if self._defers_changes:
            return self._add_at(accumulator, record, 0)
        return tuple([part.add(own, record) for part, own in zip(self._parts, accumulator)])

    def result(self, accumulator: Parts, /) -> dict[str, Any]:
        return {name: self._parts[index].result(accumulator[index]) for name, index in self._shown}

    def merge(self, accumulator: Parts, other: Parts, /) -> Parts:
        return _carried_out(self._plan_merge(accumulator, other))

    def retract(self, accumulator: Parts, record: T, /) -> Parts:
        return _carried_out(self._plan_retract(accumulator, record))

    def _add_at(self, accumulator: Parts, record: T, time: int) -> Parts:
        return _carried_out(self._plan_add(accumulator, record, time))

    def _unmerge(self, accumulator: Parts, other: Parts) -> Parts:
        return tuple([part._unmerge(own, less) for part, own, less in zip(self._parts, accumulator, other)])

    def _plan_add(self, accumulator: Parts, record: T, time: int) -> Parts | Deferred:
        return self._plan([part._plan_add(own, record, time) for part, own in zip(self._parts, accumulator)])

    def _plan_merge(self, accumulator: Parts, other: Parts) -> Parts | Deferred:
        return self._plan([part._plan_merge(own, more) for part, own, more in zip(self._parts, accumulator, other)])

    def _plan_retract(self, accumulator: Parts, record: T, time: int | None = None) -> Parts | Deferred:
        return self._plan([part._plan_retract(own, record, time) for part, own in zip(self._parts, accumulator)])

    def _plan(self, plans: list[Any]) -> Parts | Deferred:
        return Deferred(_all_carried_out, plans) if self._defers_changes else tuple(plans)

    def _can_merge(self) -> bool:
        return all(part._can_merge() for part in self._parts)

    def _can_retract(self) -> bool:
        return all(part._can_retract() for part in self._parts)

    def _can_unmerge(self) -> bool:
        return all(part._can_unmerge() for part in self._parts)

    def _retractable(self) -> "Fields[T]":
        return Fields(**{name: self._fields[name]._retractable() for name, _ in self._shown})

    def _is_outdated(self, accumulator: Parts) -> bool:
        return any(part._is_outdated(own) for part, own in zip(self._parts, accumulator))

    def _selector_paths(self) -> list[Path]:
        return [path for part in self._parts for path in part._selector_paths()]

    def _as_reduction(self) -> Reduction | None:
        parts = tuple(filter(None, (part._as_reduction() for part in self._parts)))
        return Reduction("fields", parts=parts) if len(parts) == len(self._parts) else None

    def _definition(self) -> dict[str, Any]:
        return {"aggregator": "Fields", "of": {name: part._definition() for name, part in self._fields.items()}}

    def _description(self) -> dict[str, Any]:
        return {"aggregator": "Fields", "of": {name: part._description() for name, part in self._fields.items()}}


def _carried_out(plan: Parts | Deferred) -> Parts:
    return plan() if isinstance(plan, Deferred) else plan


def _all_carried_out(plans: list[Any]) -> Parts:
    return tuple([plan() if type(plan) is Deferred else plan for plan in plans])
