"""The aggregator behind `reduce`."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from flowlet.core.flat import IMMUTABLE, copier_of
from flowlet.core.results import Row
from flowlet.core.typevars import T

from .base import Aggregator


def private_copy(value: Any) -> Any:
    """A value that shares nothing mutable with this one. Flat ones, the usual case, skip the slow `deepcopy`."""
    kind: Any = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is list or kind is tuple:
        return kind([private_copy(item) for item in value])
    if kind is dict:
        if IMMUTABLE.issuperset(map(type, value.values())):
            return value.copy()
        return {key: private_copy(item) for key, item in value.items()}
    if kind is Row:
        return Row(value.key, private_copy(value.value))
    if (copier := copier_of(kind)) and copier.is_flat(value):
        return copier.copy(value)
    return deepcopy(value)


class Reduce(Aggregator[T, tuple[T, ...], T]):
    """The accumulator is empty or holds one value. `fn` may change and return either of its arguments."""

    STORED_NAME = "reduce"

    _shows_records = True

    def __init__(self, fn: Callable[[T, T], T], *, shared_records: bool = False) -> None:
        self._fn = fn
        # Whether one record is added to several accumulators.
        self._shared_records = shared_records

    def create(self) -> tuple[T, ...]:
        return ()

    def add(self, accumulator: tuple[T, ...], record: T, /) -> tuple[T, ...]:
        if self._shared_records:
            record = private_copy(record)
        return (self._fn(accumulator[0], record) if accumulator else record,)

    def result(self, accumulator: tuple[T, ...], /) -> T:
        return accumulator[0]

    def merge(self, accumulator: tuple[T, ...], other: tuple[T, ...], /) -> tuple[T, ...]:
        return self.add(accumulator, private_copy(other[0])) if other else accumulator

    def _definition(self) -> dict[str, Any]:
        return {"aggregator": self.STORED_NAME}
