"""Several aggregators at once."""

from typing import Any, TypeVar, final

from flowlet.core.errors import FlowError, brief
from flowlet.core.options import is_async

from .base import Aggregator

T = TypeVar("T")


def require_aggregator(candidate: object, what: str) -> None:
    if not isinstance(candidate, Aggregator):
        raise FlowError(f"{what} needs an aggregator, such as agg.Count() or agg.Sum('price'), not {brief(candidate)}")
    for method in (candidate.create, candidate.add, candidate.result):
        if is_async(method):
            raise FlowError(f"{what} cannot await {brief(method)}: make an aggregator's methods plain `def`s")


@final
class Fields(Aggregator[T, tuple[Any, ...], dict[str, Any]]):
    """`Fields(n=agg.Count(), top=agg.Max("price"))` gives `{"n": ..., "top": ...}`."""

    def __init__(self, /, **fields: Aggregator[T, Any, Any]) -> None:
        if not fields:
            raise FlowError("agg.Fields needs at least one name=aggregator")
        for name, aggregator in fields.items():
            require_aggregator(aggregator, f"agg.Fields' {name}")
        # Accumulators lie in the order of their names, so arguments can be reordered under stored state.
        self._fields = dict(sorted(fields.items()))
        self._parts = list(self._fields.values())
        self._shown = [(name, list(self._fields).index(name)) for name in fields]

    def create(self) -> tuple[Any, ...]:
        return tuple([part.create() for part in self._parts])

    def add(self, accumulator: tuple[Any, ...], record: T, /) -> tuple[Any, ...]:
        return tuple([part.add(own, record) for part, own in zip(self._parts, accumulator)])

    def result(self, accumulator: tuple[Any, ...], /) -> dict[str, Any]:
        return {name: self._parts[index].result(accumulator[index]) for name, index in self._shown}

    def merge(self, accumulator: tuple[Any, ...], other: tuple[Any, ...], /) -> tuple[Any, ...]:
        return tuple([part.merge(own, more) for part, own, more in zip(self._parts, accumulator, other)])

    def retract(self, accumulator: tuple[Any, ...], record: T, /) -> tuple[Any, ...]:
        return tuple([part.retract(own, record) for part, own in zip(self._parts, accumulator)])

    def _definition(self) -> dict[str, Any]:
        return {
            "aggregator": "Fields",
            "of": {name: part._definition() for name, part in self._fields.items()},
        }
