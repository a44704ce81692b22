"""The unit that moves between steps: parallel lists, with no wrapper object per record."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import compress
from operator import iadd
from typing import Any, NamedTuple, Self

from .results import ErrorInfo


class Origin(NamedTuple):
    """The split that a batch was read from. The next three fields are set only on a batch with no records."""

    split: str
    watermark: int | None = None
    finished: bool = False
    failures: Sequence[tuple[Any, ErrorInfo]] = ()
    # If its values are pairs of an id and a record: when they were accepted, and until when the ids are remembered.
    ids_ms: tuple[int, int] | None = None


class Batch:
    """Records and their columns. Branches share the lists, so nothing changes a list once it is in a batch.

    `watermarks[i]` is the watermark as it stood just before record i, and never falls along the batch.
    Without that column every record has the receiver's present watermark. No timestamp is outside `bounds`,
    where those are known.
    """

    __slots__ = ("__weakref__", "bounds", "keys", "origin", "timestamps", "values", "watermarks")

    ROWS_PER_CREDIT = 1

    def __init__(
        self,
        values: list[Any],
        timestamps: list[int] | None = None,
        keys: list[Any] | None = None,
        watermarks: list[int] | None = None,
        origin: Origin | None = None,
        bounds: tuple[int, int] | None = None,
    ) -> None:
        self.values = values
        self.timestamps = timestamps
        self.keys = keys
        self.watermarks = watermarks
        self.origin = origin
        self.bounds = bounds

    def __len__(self) -> int:
        return len(self.values)

    @property
    def weight(self) -> int:
        """The credit that it takes. Even without records it takes some, or a source of failures would have no bound."""
        return len(self.values) or (self.origin is not None and len(self.origin.failures)) or 1

    @property
    def columns(self) -> tuple[Any, ...]:
        return self.values, self.timestamps, self.keys, self.watermarks

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """With the columns that all of them have."""
        if len(batches) == 1:
            return batches[0]
        columns = zip(*[batch.columns for batch in batches])
        return Batch(*[None if None in parts else reduce(iadd, parts, []) for parts in columns])  # type: ignore[arg-type]

    def to_stored(self) -> tuple[Any, ...]:
        """Built-in values, since a stored pickle may name no private class."""
        return *self.columns, self.origin and tuple(self.origin)

    @classmethod
    def from_stored(cls, stored: tuple[Any, ...]) -> Self:
        values, timestamps, keys, watermarks, origin = stored
        return cls(values, timestamps, keys, watermarks, origin and Origin(*origin))

    def rows(self) -> "Batch":
        """Itself. A Frame makes them."""
        return self

    def with_values(self, values: Any) -> Self:
        return type(self)(values, self.timestamps, self.keys, self.watermarks, None, self.bounds)

    def with_keys(self, keys: Any) -> Self:
        return type(self)(self.values, self.timestamps, keys, self.watermarks, None, self.bounds)

    def with_watermarks(self, watermarks: Any) -> Self:
        return type(self)(self.values, self.timestamps, self.keys, watermarks, None, self.bounds)

    def with_origin(self, origin: Origin) -> Self:
        return type(self)(self.values, self.timestamps, self.keys, self.watermarks, origin, self.bounds)

    def clamped(self, low: int, high: int) -> Self:
        """With its watermarks within bounds. They are sorted, so only their ends can be outside them."""
        watermarks = self.watermarks
        if watermarks is None or (watermarks[0] >= low and watermarks[-1] <= high):
            return self
        if high <= low:
            return self.with_watermarks([low] * len(watermarks))
        first, last = bisect_left(watermarks, low), bisect_right(watermarks, high)
        return self.with_watermarks([low] * first + watermarks[first:last] + [high] * (len(watermarks) - last))

    def part(self, start: int, stop: int | None = None) -> Self:
        return self._reshape(lambda column: column[start:stop])

    def select(self, mask: Sequence[object]) -> Self:
        return self._reshape(lambda column: list(compress(column, mask)))

    def pick(self, indices: Sequence[int]) -> Self:
        return self._reshape(lambda column: [column[index] for index in indices])

    def without(self, indices: Collection[int]) -> Self:
        if not indices:
            return self
        mask = [True] * len(self.values)
        for index in indices:
            mask[index] = False
        return self.select(mask)

    def _reshape(self, change: Callable[[Any], Any]) -> Self:
        timestamps, keys, watermarks = self.timestamps, self.keys, self.watermarks
        return type(self)(
            change(self.values),
            None if timestamps is None else change(timestamps),
            None if keys is None else change(keys),
            None if watermarks is None else change(watermarks),
            self.origin,
            self.bounds,
        )
