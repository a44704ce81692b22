"""The contract of an aggregator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from flowlet.core.selectors import Field, Selector

T = TypeVar("T")
A = TypeVar("A")
R = TypeVar("R")


class Aggregator(ABC, Generic[T, A, R]):
    """Folds records of type T into an accumulator of type A, which must pickle, and shows it as an R."""

    @abstractmethod
    def create(self) -> A:
        """A new accumulator with nothing in it."""

    @abstractmethod
    def add(self, accumulator: A, record: T, /) -> A:
        """Returns the accumulator with the record added. It may be the same object, changed in place."""

    @abstractmethod
    def result(self, accumulator: A, /) -> R:
        """The value to emit. It must share nothing mutable with the accumulator."""

    def merge(self, accumulator: A, other: A, /) -> A:
        """Returns both as one. It may change `accumulator` in place, but neither changes nor keeps `other`."""
        raise NotImplementedError(f"{type(self).__name__} has no merge")

    def retract(self, accumulator: A, record: T, /) -> A:
        """Returns the accumulator without a record that was added before."""
        raise NotImplementedError(f"{type(self).__name__} has no retract")

    def _definition(self) -> dict[str, Any]:
        """What must stay the same for stored accumulators to keep their meaning."""
        return {"aggregator": type(self).__name__}

    def _fold(self, changed: dict[Any, Any], saved: dict[Any, Any], keys: Iterator[Any], inputs: Iterator[Any]) -> None:
        """Adds a batch to a state table. After an error it is called again, with what is left of both iterators."""
        self._fold_with(self.add, changed, saved, keys, inputs)

    def _fold_with(
        self,
        add: Callable[[A, Any], A],
        changed: dict[Any, Any],
        saved: dict[Any, Any],
        keys: Iterator[Any],
        inputs: Iterator[Any],
    ) -> None:
        for key, item in zip(keys, inputs):
            if key in changed:
                accumulator = changed[key]
            elif key in saved:
                accumulator = changed[key] = saved[key]
            else:
                accumulator = self.create()
            changed[key] = add(accumulator, item)


class OfValues(Aggregator[T, A, R]):
    """A built-in that looks at one value of each record: a field, a function of it, or the record itself."""

    def __init__(self, fn: Field | Callable[[T], Any] | None = None) -> None:
        # If set, `_fold` is given this part of each record instead of the record.
        self._input = None if fn is None else Selector(fn, f"agg.{type(self).__name__}")

    def add(self, accumulator: A, record: T, /) -> A:
        return self._add_value(accumulator, self._value_of(record))

    @abstractmethod
    def _add_value(self, accumulator: A, value: Any) -> A: ...

    def _value_of(self, record: T) -> Any:
        return record if self._input is None else self._input.get(record)

    def _definition(self) -> dict[str, Any]:
        return {**super()._definition(), "of": None if self._input is None else self._input.definition}

    def _fold(self, changed: dict[Any, Any], saved: dict[Any, Any], keys: Iterator[Any], inputs: Iterator[Any]) -> None:
        self._fold_with(self._add_value, changed, saved, keys, inputs)
