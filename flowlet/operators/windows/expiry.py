"""Finds keys in the order of a time, at a fraction of the cost of a timer for each."""

from collections import defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import Any

from flowlet.state.slices import Slices

from .base import NEVER

# `{bucket number: {key: time}}`
Filings = defaultdict[int, dict[Any, int]]


class Expiry:
    """Keys are stored in coarse buckets of time, and only the bucket that the watermark is in is sorted, in memory.

    Nothing is ever cancelled, and a restart begins that bucket again. So a key may come more often than it was filed.
    """

    def __init__(self, buckets: Slices, width: int) -> None:
        self.width = width
        self._buckets = buckets
        self._sorted_bucket: int | None = None
        self._keys_at: dict[int, list[Any]] = {}
        self._times: list[int] = []

    def recover(self) -> None:
        for table in self._buckets.tables.values():
            table.scan_position = None

    def file(self, filings: Filings) -> None:
        """A key's new time replaces the one it had in the same bucket."""
        for number, times in filings.items():
            self._buckets.at(number * self.width).changed.update(times)
            if number * self.width == self._sorted_bucket:
                self._sort_in(times.items())

    def next_due(self) -> int:
        starts = self._buckets.times
        if not starts:
            return NEVER
        return self._times[0] if starts[0] == self._sorted_bucket and self._times else starts[0]

    def take(self, limit: int) -> tuple[int, list[Any], int]:
        """Some of the keys at `next_due`, with that time and the work done. It may only have prepared them."""
        start = self._buckets.times[0]
        if start != self._sorted_bucket:
            entries, complete = self._buckets.tables[start].scan(limit)
            self._sort_in(entries)
            if complete:
                self._sorted_bucket = start
            return start, [], len(entries) + 1
        if not self._times:
            self._buckets.drop(start)
            self._sorted_bucket = None
            return start, [], 1
        time = self._times[0]
        keys = self._keys_at[time]
        if len(keys) > limit:
            taken = keys[-limit:]
            del keys[-limit:]
            return time, taken, limit
        del self._keys_at[heappop(self._times)]
        return time, keys, len(keys)

    def _sort_in(self, entries: Iterable[tuple[Any, int]]) -> None:
        keys_at = self._keys_at
        for key, time in entries:
            if time in keys_at:
                keys_at[time].append(key)
            else:
                keys_at[time] = [key]
                heappush(self._times, time)
