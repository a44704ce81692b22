"""Aggregators that keep values in the order of their event time."""

from bisect import bisect_left
from collections.abc import Callable
from operator import itemgetter
from typing import TYPE_CHECKING, Any, final, overload

from flowlet.core.selectors import Field
from flowlet.core.typevars import T, V

from .base import Aggregator, Deferred, InTimeOrder, inserted, never_added, removed
from .nan import without_nan

# A time and a value.
Timed = tuple[int, Any]


class _Listing(InTimeOrder[T, list[Timed], V]):
    _grows_with_records = True
    _defers_changes = True

    def create(self) -> list[Timed]:
        return []

    def _add_at(self, accumulator: list[Timed], record: T, time: int) -> list[Timed]:
        accumulator.append((time, self._value_of(record)))
        return accumulator

    def merge(self, accumulator: list[Timed], other: list[Timed], /) -> list[Timed]:
        accumulator += other
        return accumulator

    def retract(self, accumulator: list[Timed], record: T, /) -> list[Timed]:
        self._plan_retract(accumulator, record)()
        return accumulator

    def _plan_add(self, accumulator: list[Timed], record: T, time: int) -> Deferred:
        return Deferred(inserted, accumulator, len(accumulator), (time, self._value_of(record)))

    def _plan_merge(self, accumulator: list[Timed], other: list[Timed]) -> Deferred:
        return Deferred(self.merge, accumulator, other)

    def _plan_retract(self, accumulator: list[Timed], record: T, time: int | None = None) -> Deferred:
        if time is not None:
            return Deferred(removed, accumulator, bisect_left(accumulator, time, key=itemgetter(0)))
        value = self._value_of(record)
        for index, (_, kept) in enumerate(accumulator):
            if kept is value or without_nan(kept) == without_nan(value):
                return Deferred(removed, accumulator, index)
        raise never_added(self)

    def _values(self, accumulator: list[Timed]) -> list[Any]:
        return [value for _, value in sorted(accumulator, key=itemgetter(0))]


@final
class Collect(_Listing[T, list[V]]):
    """A list of the records, or of `fn` of each."""

    if TYPE_CHECKING:

        @overload
        def __init__(self: "Collect[T, T]", fn: None = None) -> None: ...
        @overload
        def __init__(self, fn: Callable[[T], V]) -> None: ...
        @overload
        def __init__(self: "Collect[T, Any]", fn: Field) -> None: ...
        def __init__(self, fn: Any = None) -> None: ...

    def result(self, accumulator: list[Timed], /) -> list[V]:
        return self._values(accumulator)


class RetractableFirst(_Listing[T, Any]):
    def result(self, accumulator: list[Timed], /) -> Any:
        return accumulator[0][1] if accumulator else None


class RetractableLast(_Listing[T, Any]):
    def result(self, accumulator: list[Timed], /) -> Any:
        return accumulator[-1][1] if accumulator else None


class _One(InTimeOrder[T, Timed | None, V]):
    def create(self) -> Timed | None:
        return None

    def _add_at(self, accumulator: Timed | None, record: T, time: int) -> Timed | None:
        return self.merge(accumulator, (time, self._value_of(record)))

    def result(self, accumulator: Timed | None, /) -> Any:
        return None if accumulator is None else accumulator[1]


@final
class First(_One[T, V]):
    """The earliest record, or `fn` of it."""

    if TYPE_CHECKING:

        @overload
        def __init__(self: "First[T, T]", fn: None = None) -> None: ...
        @overload
        def __init__(self, fn: Callable[[T], V]) -> None: ...
        @overload
        def __init__(self: "First[T, Any]", fn: Field) -> None: ...
        def __init__(self, fn: Any = None) -> None: ...

    def merge(self, accumulator: Timed | None, other: Timed | None, /) -> Timed | None:
        return other if accumulator is None or (other is not None and other[0] < accumulator[0]) else accumulator

    def _retractable(self) -> Aggregator[T, Any, V]:
        return RetractableFirst(self._fn)


@final
class Last(_One[T, V]):
    """The latest record, or `fn` of it."""

    if TYPE_CHECKING:

        @overload
        def __init__(self: "Last[T, T]", fn: None = None) -> None: ...
        @overload
        def __init__(self, fn: Callable[[T], V]) -> None: ...
        @overload
        def __init__(self: "Last[T, Any]", fn: Field) -> None: ...
        def __init__(self, fn: Any = None) -> None: ...

    def merge(self, accumulator: Timed | None, other: Timed | None, /) -> Timed | None:
        return other if accumulator is None or (other is not None and other[0] >= accumulator[0]) else accumulator

    def _retractable(self) -> Aggregator[T, Any, V]:
        return RetractableLast(self._fn)
