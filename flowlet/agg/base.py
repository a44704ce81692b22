"""The contract of an aggregator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic

from flowlet.core.selectors import Field, Path, Selector
from flowlet.core.typevars import A, R, T

from .reductions import Kind, Reduction

Table = dict[Any, Any]


class Deferred(partial[Any]):
    """A change in place that is known to succeed. Calling it makes the change and returns the accumulator."""


class Aggregator(ABC, Generic[T, A, R]):
    """Folds records of type T into an accumulator of type A, which must pickle, and shows it as an R.

    Stored state belongs to the class's name, and for a built-in also to the field that it reads and to `k`. A renamed
    class is accepted if its module keeps the old name as an alias. A sliding window that has stored slices refuses an
    aggregator without `merge`, and one in time also refuses the reverse change.

    A step's `migrate` gets each whole accumulator of the old aggregator, and returns one of the new. A window may keep
    several for a key, and some may be empty. The built-in accumulators are:

    - Count: the count. Mean: `(sum, count)`. CountDistinct: `{value: how often}`.
    - Sum, Min, Max and `reduce`: the value so far. First and Last: `(time in ms, value)`. `migrate` is not called for
      these while they are empty.
    - Collect: a list of `(time in ms, value)`. TopK: a list of `(score, minus the time in ms, record)`, best last.
    - Quantile and ApproxCountDistinct: private. Make one with the aggregator's `create` and `add`.
    - Fields: a tuple of its parts' accumulators, sorted by their names. `migrate` may also return a dict by name, and
      the parts that it leaves out start empty.

    What was shown before the change keeps its form: records in flight, results that a window retracts, and the rows of
    closed windows in a window's table. The steps that are built on a converted table get all its rows again, but its
    own `changes()` shows nothing of the conversion.
    """

    # Whether `_add_at` differs from `add`.
    _orders_by_time = False
    # Whether an accumulator grows with its records, so that many partial sums of it would cost too much memory.
    _grows_with_records = False
    # Whether a result holds objects of the user's that stay in the accumulator.
    _shows_records = False
    # Whether it changes accumulators in place through `Deferred`.
    _defers_changes = False
    # Whether two sessions give the same result whichever of them is merged into the other.
    _merges_either_way = False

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

    # For the steps that use it

    def _can_merge(self) -> bool:
        return type(self).merge is not Aggregator.merge

    def _can_retract(self) -> bool:
        return type(self).retract is not Aggregator.retract

    def _can_unmerge(self) -> bool:
        return type(self)._unmerge is not Aggregator._unmerge

    def _retractable(self) -> "Aggregator[T, Any, R]":
        """One with the same results that keeps enough to retract, if there is one. Ask it `_can_retract`."""
        return self

    def _is_outdated(self, accumulator: A) -> bool:
        """Whether an earlier release stored it in a form that has a result, but must be made anew to change."""
        return False

    def _definition(self) -> dict[str, Any]:
        """What must stay the same for stored accumulators to keep their meaning."""
        return {"aggregator": type(self).__name__}

    def _description(self) -> dict[str, Any]:
        """Its definition, and the arguments that may change under stored state. It is only shown."""
        return self._definition()

    def _selector_paths(self) -> list[Path]:
        """The fields that it reads. An empty path is the whole record."""
        return [()]

    def _as_reduction(self) -> Reduction | None:
        """How a frame's columns give its accumulators, if they can."""
        return None

    def _add_at(self, accumulator: A, record: T, time: int) -> A:
        return self.add(accumulator, record)

    def _retract_at(self, accumulator: A, record: T, time: int) -> A:
        """For a caller that adds each record at a later time than the last, by which it is then found at once."""
        plan = self._plan_retract(accumulator, record, time)
        retracted: A = plan() if isinstance(plan, Deferred) else plan
        return retracted

    def _unmerge(self, accumulator: A, other: A) -> A:
        """Undoes a merge exactly, which a sum of floats cannot."""
        raise NotImplementedError

    def _fold(self, changed: Table, saved: Table, keys: Iterator[Any], inputs: Iterator[Any]) -> None:
        """Adds a batch to a state table. After an error it is called again, with what is left of both iterators."""
        self._fold_with(self._adder(), changed, saved, keys, inputs)

    def _fold_partials(self, changed: Table, saved: Table, keys: Iterator[Any], partials: Iterator[A]) -> None:
        """The same with accumulators."""
        self._fold_with(self.merge, changed, saved, keys, partials)

    def _fold_with(
        self, add: Callable[[A, Any], A], changed: Table, saved: Table, keys: Iterator[Any], inputs: Iterator[Any]
    ) -> None:
        for key, item in zip(keys, inputs):
            if key in changed:
                accumulator = changed[key]
            elif key in saved:
                accumulator = changed[key] = saved[key]
            else:
                accumulator = self.create()
            changed[key] = add(accumulator, item)

    def _adder(self) -> Callable[[A, Any], A]:
        """Adds one of the inputs that `fold.inputs_of` makes of a batch."""
        if self._orders_by_time:
            return lambda accumulator, timed: self._add_at(accumulator, timed[0], timed[1])
        return self.add

    # For Fields, which changes nothing in place until every part has agreed. Each gives an A or a Deferred.

    def _plan_add(self, accumulator: A, record: T, time: int) -> Any:
        return self._add_at(accumulator, record, time)

    def _plan_merge(self, accumulator: A, other: A) -> Any:
        return self.merge(accumulator, other)

    def _plan_retract(self, accumulator: A, record: T, time: int | None = None) -> Any:
        return self.retract(accumulator, record)


class Selecting(Aggregator[T, A, R]):
    """A built-in that looks at one value of each record: a field, a function of it, or the record itself."""

    _merges_either_way = True

    def __init__(self, fn: Field | Callable[[T], Any] | None = None) -> None:
        self._fn = fn
        self._input = None if fn is None else Selector(fn, f"agg.{type(self).__name__}")

    def _value_of(self, record: T) -> Any:
        return record if self._input is None else self._input.get(record)

    def _selector_paths(self) -> list[Path]:
        return [() if self._input is None else self._input.path]

    def _definition(self) -> dict[str, Any]:
        return {**super()._definition(), "of": None if self._input is None else self._input.definition}


class OfValues(Selecting[T, A, R]):
    """Needs nothing of a record but that value, so a batch's values can be read in one go."""

    _reduces_by: Kind | None = None

    def _as_reduction(self) -> Reduction | None:
        [path] = self._selector_paths()
        return Reduction(self._reduces_by, path) if self._reduces_by and path else None

    def add(self, accumulator: A, record: T, /) -> A:
        return self._add_value(accumulator, self._value_of(record))

    @abstractmethod
    def _add_value(self, accumulator: A, value: Any) -> A: ...

    def _adder(self) -> Callable[[A, Any], A]:
        return self._add_value


class InTimeOrder(Selecting[T, A, R]):
    """Goes by event time, and then by arrival, so that slices and merges cannot change its result."""

    _orders_by_time = True
    _shows_records = True

    def add(self, accumulator: A, record: T, /) -> A:
        return self._add_at(accumulator, record, 0)


def inserted(entries: list[Any], index: int, entry: Any) -> list[Any]:
    entries.insert(index, entry)
    return entries


def removed(entries: list[Any], index: int) -> list[Any]:
    del entries[index]
    return entries


def never_added(aggregator: object) -> ValueError:
    return ValueError(f"agg.{type(aggregator).__name__} cannot retract a record that it does not hold")
