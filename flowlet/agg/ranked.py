"""Aggregators that keep records sorted by a score."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from decimal import Decimal
from typing import Any, final

from flowlet.core.options import require_count
from flowlet.core.selectors import Field, Path
from flowlet.core.typevars import R, T

from .base import Aggregator, Deferred, InTimeOrder, inserted, never_added, removed
from .nan import is_below, without_nan

# Entries of `(score, minus the time, item)`, with the best last. Of equal scores the earlier record is the better.
Ranking = list[tuple[Any, int, Any]]


def _score(entry: tuple[Any, int, Any]) -> Any:
    return without_nan(entry[0])


def _rank(entry: tuple[Any, int, Any]) -> tuple[Any, int]:
    return without_nan(entry[0]), entry[1]


def _index_of(ranking: Ranking, score: Any, time: int) -> int:
    highest = ranking[-1][0] if ranking else score
    if type(score) is type(highest) is Decimal:
        is_plain = not (score.is_nan() or highest.is_nan())  # A signalling NaN refuses to be compared.
    else:
        is_plain = type(score) is type(highest) in (int, float, str) and score == score and highest == highest
    if is_plain:
        return bisect_left(ranking, (score, -time))  # Shorter than an entry, so no item is compared.
    return bisect_left(ranking, (without_nan(score), -time), key=_rank)


class _Ranked(InTimeOrder[T, Ranking, R]):
    """Passes over a record whose score is None."""

    _defers_changes = True

    def create(self) -> Ranking:
        return []

    def _add_at(self, accumulator: Ranking, record: T, time: int) -> Ranking:
        score = self._value_of(record)
        if score is None or self._is_too_low(accumulator, score):
            return accumulator
        return self._insert(accumulator, *self._place(accumulator, record, time, score))

    def merge(self, accumulator: Ranking, other: Ranking, /) -> Ranking:
        return sorted(other + accumulator, key=_rank)

    def _plan_add(self, accumulator: Ranking, record: T, time: int) -> Ranking | Deferred:
        score = self._value_of(record)
        if score is None or self._is_too_low(accumulator, score):
            return accumulator
        return Deferred(self._insert, accumulator, *self._place(accumulator, record, time, score))

    def _is_too_low(self, accumulator: Ranking, score: Any) -> bool:
        return False

    def _place(self, accumulator: Ranking, record: T, time: int, score: Any) -> tuple[int, Any]:
        return _index_of(accumulator, score, time), (score, -time, self._item_of(record))

    def _insert(self, accumulator: Ranking, index: int, entry: Any) -> Ranking:
        return inserted(accumulator, index, entry)

    def _item_of(self, record: T) -> Any:
        return record


class _Retractable(_Ranked[T, R]):
    """Keeps every record, since any may become the best when others are retracted."""

    _grows_with_records = True

    def retract(self, accumulator: Ranking, record: T, /) -> Ranking:
        plan = self._plan_retract(accumulator, record)
        return plan() if isinstance(plan, Deferred) else plan

    def _plan_retract(self, accumulator: Ranking, record: T, time: int | None = None) -> Ranking | Deferred:
        score = self._value_of(record)
        if score is None:
            return accumulator
        if time is not None:
            index = _index_of(accumulator, score, time)
            if index == len(accumulator) or accumulator[index][1] != -time:
                raise never_added(self)
            return Deferred(removed, accumulator, index)
        score, item = without_nan(score), without_nan(self._item_of(record))
        for index in range(bisect_right(accumulator, score, key=_score) - 1, -1, -1):
            if _score(accumulator[index]) != score:
                break
            if without_nan(accumulator[index][2]) == item:
                return Deferred(removed, accumulator, index)
        raise never_added(self)


@final
class TopK(_Ranked[T, list[T]]):
    """The `k` records with the largest `by`, largest first. Of equal ones, the earlier comes first.

    It passes over a record whose `by` is None, and NaN is above every number.
    """

    def __init__(self, k: int, by: Field | Callable[[T], Any] | None = None) -> None:
        super().__init__(by)
        self._k = require_count(k, "agg.TopK's k")

    def result(self, accumulator: Ranking, /) -> list[T]:
        return _best(accumulator, self._k)

    def merge(self, accumulator: Ranking, other: Ranking, /) -> Ranking:
        return super().merge(accumulator, other)[-self._k :]

    def _is_too_low(self, accumulator: Ranking, score: Any) -> bool:
        """As most are."""
        return len(accumulator) == self._k and is_below(score, accumulator[0][0])

    def _insert(self, accumulator: Ranking, index: int, entry: Any) -> Ranking:
        accumulator.insert(index, entry)
        del accumulator[: -self._k]
        return accumulator

    def _retractable(self) -> Aggregator[T, Any, list[T]]:
        return RetractableTopK(self._k, self._fn)

    def _selector_paths(self) -> list[Path]:
        return [(), *super()._selector_paths()]

    def _definition(self) -> dict[str, Any]:
        return {**super()._definition(), "k": self._k}


class RetractableTopK(_Retractable[T, list[T]]):
    def __init__(self, k: int, by: Field | Callable[[T], Any] | None) -> None:
        super().__init__(by)
        self._k = k

    def result(self, accumulator: Ranking, /) -> list[T]:
        return _best(accumulator, self._k)


class _OfScores(_Retractable[T, Any]):
    def _item_of(self, record: T) -> None:
        return None


class RetractableMin(_OfScores[T]):
    def result(self, accumulator: Ranking, /) -> Any:
        return accumulator[0][0] if accumulator else None


class RetractableMax(_OfScores[T]):
    def result(self, accumulator: Ranking, /) -> Any:
        return accumulator[-1][0] if accumulator else None


def _best(ranking: Ranking, k: int) -> list[Any]:
    return [entry[2] for entry in reversed(ranking[-k:])]
