"""Aggregators whose accumulator is a plain value, which the garbage collector need not visit.

As in SQL, those that read a value pass over None, and give None if there is nothing else.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast, final, overload

from flowlet.core.selectors import Field, Path
from flowlet.core.typevars import T, V

from .base import Aggregator, OfValues, Table
from .exact import RetractableMean, RetractableSum
from .nan import is_below
from .ranked import RetractableMax, RetractableMin
from .reductions import Reduction


@final
class Count(Aggregator[Any, int, int]):
    """How many records there are."""

    _merges_either_way = True

    def create(self) -> int:
        return 0

    def add(self, accumulator: int, record: Any, /) -> int:
        return accumulator + 1

    def result(self, accumulator: int, /) -> int:
        return accumulator

    def merge(self, accumulator: int, other: int, /) -> int:
        return accumulator + other

    def retract(self, accumulator: int, record: Any, /) -> int:
        return accumulator - 1

    def _unmerge(self, accumulator: int, other: int) -> int:
        return accumulator - other

    def _selector_paths(self) -> list[Path]:
        return []

    def _as_reduction(self) -> Reduction:
        return Reduction("count")

    def _fold_partials(self, changed: Table, saved: Table, keys: Iterator[Any], partials: Iterator[int]) -> None:
        recent, older = changed.get, saved.get
        for key, count in zip(keys, partials):
            changed[key] = (recent(key) or older(key, 0)) + count

    def _fold(self, changed: Table, saved: Table, keys: Iterator[Any], inputs: Iterator[Any]) -> None:
        if not saved:
            Counter.update(cast("Counter[Any]", changed), keys)  # The same loop, in C.
            return
        recent, older = changed.get, saved.get
        for key in keys:
            changed[key] = (recent(key) or older(key, 0)) + 1


@final
class Sum(OfValues[T, Any, V]):
    """The sum of the records, or of `fn` of each. It passes over None, and is None if there is nothing else.

    A NaN makes the sum NaN. Floats are added as they come, so the rounding depends on their order.
    """

    _reduces_by = "sum"

    if TYPE_CHECKING:

        @overload
        def __init__(self, fn: Callable[[T], V]) -> None: ...
        @overload
        def __init__(self: "Sum[T, Any]", fn: Field | None = None) -> None: ...
        def __init__(self, fn: Any = None) -> None: ...

    def create(self) -> Any:
        return None

    def _add_value(self, accumulator: Any, value: Any) -> Any:
        if value is None:
            return accumulator
        return (0 if accumulator is None else accumulator) + value

    def result(self, accumulator: Any, /) -> Any:
        return accumulator

    def merge(self, accumulator: Any, other: Any, /) -> Any:
        return self._add_value(accumulator, other)

    def retract(self, accumulator: Any, record: T, /) -> Any:
        value = self._value_of(record)
        return accumulator if value is None else (0 if accumulator is None else accumulator) - value

    def _retractable(self) -> Aggregator[T, Any, V]:
        return RetractableSum(self._fn)

    def _fold(self, changed: Table, saved: Table, keys: Iterator[Any], inputs: Iterator[Any]) -> None:
        recent, older = changed.get, saved.get
        while True:
            try:
                for key, value in zip(keys, inputs):
                    total = recent(key)
                    changed[key] = (older(key, 0) if total is None else total) + value
                return
            except TypeError:  # Costs nothing until one of the two is None.
                total = older(key) if total is None else total
                if total is not None and value is not None:
                    raise
                changed[key] = self._add_value(total, value)

    _fold_partials = _fold  # type: ignore[assignment]


class _Extreme(OfValues[T, Any, V]):
    def create(self) -> Any:
        return None

    def result(self, accumulator: Any, /) -> Any:
        return accumulator

    def merge(self, accumulator: Any, other: Any, /) -> Any:
        return self._add_value(accumulator, other)


@final
class Min(_Extreme[T, V]):
    """The least record, or value of `fn`. It passes over None, and NaN is above every number.

    That holds within a tuple or list too. Of equal values, such as 0.0 and -0.0, it may give either.
    """

    _reduces_by = "min"

    if TYPE_CHECKING:

        @overload
        def __init__(self, fn: Callable[[T], V]) -> None: ...
        @overload
        def __init__(self: "Min[T, Any]", fn: Field | None = None) -> None: ...
        def __init__(self, fn: Any = None) -> None: ...

    def _add_value(self, accumulator: Any, value: Any) -> Any:
        if accumulator is None or value is None:
            return accumulator if value is None else value
        return value if is_below(value, accumulator) else accumulator

    def _retractable(self) -> Aggregator[T, Any, V]:
        return RetractableMin(self._fn)


@final
class Max(_Extreme[T, V]):
    """The largest record, or value of `fn`. It passes over None, and NaN is above every number.

    That holds within a tuple or list too. Of equal values, such as 0.0 and -0.0, it may give either.
    """

    _reduces_by = "max"

    if TYPE_CHECKING:

        @overload
        def __init__(self, fn: Callable[[T], V]) -> None: ...
        @overload
        def __init__(self: "Max[T, Any]", fn: Field | None = None) -> None: ...
        def __init__(self, fn: Any = None) -> None: ...

    def _add_value(self, accumulator: Any, value: Any) -> Any:
        if accumulator is None or value is None:
            return accumulator if value is None else value
        return value if is_below(accumulator, value) else accumulator

    def _retractable(self) -> Aggregator[T, Any, V]:
        return RetractableMax(self._fn)


@final
class Mean(OfValues[T, tuple[Any, int], float]):
    """The mean of the records, or of `fn` of each. It passes over None, and is None if there is nothing else."""

    _reduces_by = "mean"

    def create(self) -> tuple[Any, int]:
        return 0, 0

    def _add_value(self, accumulator: tuple[Any, int], value: Any) -> tuple[Any, int]:
        return accumulator if value is None else (accumulator[0] + value, accumulator[1] + 1)

    def result(self, accumulator: tuple[Any, int], /) -> float:
        return cast(float, accumulator[0] / accumulator[1] if accumulator[1] else None)

    def merge(self, accumulator: tuple[Any, int], other: tuple[Any, int], /) -> tuple[Any, int]:
        return accumulator[0] + other[0], accumulator[1] + other[1]

    def retract(self, accumulator: tuple[Any, int], record: T, /) -> tuple[Any, int]:
        value = self._value_of(record)
        return accumulator if value is None else (accumulator[0] - value, accumulator[1] - 1)

    def _retractable(self) -> Aggregator[T, Any, float]:
        return RetractableMean(self._fn)
