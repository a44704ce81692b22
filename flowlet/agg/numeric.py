"""Aggregators whose accumulator is a plain value, which the garbage collector need not visit."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast, final, overload

from flowlet.core.selectors import Field
from flowlet.core.typevars import T, V

from .base import Aggregator, OfValues
from .ranked import RetractableMax, RetractableMin


@final
class Count(Aggregator[Any, int, int]):
    """How many records there are."""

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

    def _fold(self, changed: dict[Any, Any], saved: dict[Any, Any], keys: Iterator[Any], inputs: Iterator[Any]) -> None:
        if not saved:
            Counter.update(cast("Counter[Any]", changed), keys)  # The same loop, in C.
            return
        recent, older = changed.get, saved.get
        for key in keys:
            changed[key] = (recent(key) or older(key, 0)) + 1


@final
class Sum(OfValues[T, Any, V]):
    """The sum of the records, or of `fn` of each."""

    if TYPE_CHECKING:

        @overload
        def __init__(self, fn: Callable[[T], V]) -> None: ...
        @overload
        def __init__(self: "Sum[T, Any]", fn: Field | None = None) -> None: ...
        def __init__(self, fn: Any = None) -> None: ...

    def create(self) -> Any:
        return 0

    def _add_value(self, accumulator: Any, value: Any) -> Any:
        return accumulator + value

    def result(self, accumulator: Any, /) -> Any:
        return accumulator

    def merge(self, accumulator: Any, other: Any, /) -> Any:
        return accumulator + other

    def retract(self, accumulator: Any, record: T, /) -> Any:
        return accumulator - self._value_of(record)

    def _fold(self, changed: dict[Any, Any], saved: dict[Any, Any], keys: Iterator[Any], inputs: Iterator[Any]) -> None:
        recent, older = changed.get, saved.get
        for key, value in zip(keys, inputs):
            total = recent(key)
            changed[key] = (older(key, 0) if total is None else total) + value


class _Extreme(OfValues[T, Any, V]):
    def create(self) -> Any:
        return None

    def result(self, accumulator: Any, /) -> Any:
        return accumulator

    def merge(self, accumulator: Any, other: Any, /) -> Any:
        return accumulator if other is None else self._add_value(accumulator, other)

    def _first(self, value: Any) -> Any:
        if value is None:
            raise TypeError(f"agg.{type(self).__name__} cannot compare None: filter such records out first")
        return value


@final
class Min(_Extreme[T, V]):
    """The least record, or value of `fn`."""

    if TYPE_CHECKING:

        @overload
        def __init__(self, fn: Callable[[T], V]) -> None: ...
        @overload
        def __init__(self: "Min[T, Any]", fn: Field | None = None) -> None: ...
        def __init__(self, fn: Any = None) -> None: ...

    def _add_value(self, accumulator: Any, value: Any) -> Any:
        if accumulator is None:
            return self._first(value)
        return value if value < accumulator else accumulator

    def _retractable(self) -> Aggregator[T, Any, V]:
        return RetractableMin(self._fn)


@final
class Max(_Extreme[T, V]):
    """The largest record, or value of `fn`."""

    if TYPE_CHECKING:

        @overload
        def __init__(self, fn: Callable[[T], V]) -> None: ...
        @overload
        def __init__(self: "Max[T, Any]", fn: Field | None = None) -> None: ...
        def __init__(self, fn: Any = None) -> None: ...

    def _add_value(self, accumulator: Any, value: Any) -> Any:
        if accumulator is None:
            return self._first(value)
        return value if value > accumulator else accumulator

    def _retractable(self) -> Aggregator[T, Any, V]:
        return RetractableMax(self._fn)


@final
class Mean(OfValues[T, tuple[Any, int], float]):
    """The mean of the records, or of `fn` of each."""

    def create(self) -> tuple[Any, int]:
        return 0, 0

    def _add_value(self, accumulator: tuple[Any, int], value: Any) -> tuple[Any, int]:
        return accumulator[0] + value, accumulator[1] + 1

    def result(self, accumulator: tuple[Any, int], /) -> float:
        mean: float = accumulator[0] / accumulator[1]
        return mean

    def merge(self, accumulator: tuple[Any, int], other: tuple[Any, int], /) -> tuple[Any, int]:
        return accumulator[0] + other[0], accumulator[1] + other[1]

    def retract(self, accumulator: tuple[Any, int], record: T, /) -> tuple[Any, int]:
        return accumulator[0] - self._value_of(record), accumulator[1] - 1
