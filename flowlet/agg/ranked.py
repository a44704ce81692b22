"""Aggregators that keep records sorted by a score."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import itemgetter
from typing import Any, final

from flowlet.core.errors import brief
from flowlet.core.options import require_count
from flowlet.core.selectors import Field
from flowlet.core.typevars import R, T

from .base import Aggregator, Deferred, InTimeOrder, inserted, never_added, removed

# Entries of `(score, minus the time, item)`, with the best last. Of equal scores the earlier record is the better.
Ranking = list[tuple[Any, int, Any]]

_RANK = itemgetter(0, 1)


class _Ranked(InTimeOrder[T, Ranking, R]):
    """Keeps every record, since any may become the best when others are retracted."""

    _defers_changes = True

    def create(self) -> Ranking:
        return []

    def _add_at(self, accumulator: Ranking, record: T, time: int) -> Ranking:
        return self._insert(accumulator, *self._place(accumulator, record, time, self._value_of(record)))

    def merge(self, accumulator: Ranking, other: Ranking, /) -> Ranking:
        return sorted(other + accumulator, key=_RANK)

    def _plan_add(self, accumulator: Ranking, record: T, time: int) -> Deferred:
        return Deferred(self._insert, accumulator, *self._place(accumulator, record, time, self._value_of(record)))

    def _place(self, accumulator: Ranking, record: T, time: int, score: Any) -> tuple[int, Any]:
        if score is None or score != score:
            raise TypeError(f"{brief(score)} cannot be compared: filter such records out first")
        return bisect_left(accumulator, (score, -time), key=_RANK), (score, -time, self._item_of(record))

    def _insert(self, accumulator: Ranking, index: int, entry: Any) -> Ranking:
        return inserted(accumulator, index, entry)

    def _item_of(self, record: T) -> Any:
        return record


class _Retractable(_Ranked[T, R]):
    _grows_with_records = True

    def retract(self, accumulator: Ranking, record: T, /) -> Ranking:
        self._plan_retract(accumulator, record)()
        return accumulator

    def _plan_retract(self, accumulator: Ranking, record: T, time: int | None = None) -> Deferred:
        score, item = self._value_of(record), self._item_of(record)
        if time is not None:
            index = bisect_left(accumulator, (score, -time), key=_RANK)
            if index == len(accumulator) or accumulator[index][1] != -time:
                raise never_added(self)
            return Deferred(removed, accumulator, index)
        for index in range(bisect_right(accumulator, score, key=itemgetter(0)) - 1, -1, -1):
            if accumulator[index][0] != score:
                break
            if accumulator[index][2] == item:
                return Deferred(removed, accumulator, index)
        raise never_added(self)


@final
class TopK(_Ranked[T, list[T]]):
    """The `k` records with the largest `by`, largest first. Of equal ones, the earlier comes first."""

    def __init__(self, k: int, by: Field | Callable[[T], Any] | None = None) -> None:
        super().__init__(by)
        self._k = require_count(k, "agg.TopK's k")

    def result(self, accumulator: Ranking, /) -> list[T]:
        return _best(accumulator, self._k)

    def merge(self, accumulator: Ranking, other: Ranking, /) -> Ranking:
        return super().merge(accumulator, other)[-self._k :]

    def _add_at(self, accumulator: Ranking, record: T, time: int) -> Ranking:
        score = self._value_of(record)
        if len(accumulator) == self._k and score is not None and score < accumulator[0][0]:  # As most are.
            return accumulator
        return self._insert(accumulator, *self._place(accumulator, record, time, score))

    def _insert(self, accumulator: Ranking, index: int, entry: Any) -> Ranking:
        accumulator.insert(index, entry)
        del accumulator[: -self._k]
        return accumulator

    def _retractable(self) -> Aggregator[T, Any, list[T]]:
        return RetractableTopK(self._k, self._fn)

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
